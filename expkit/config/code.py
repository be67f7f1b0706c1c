"""The user's own code: which files it consists of, and a hash of each that ignores comments and docstrings."""

import ast
import dataclasses
import functools
import hashlib
import importlib.machinery
import importlib.util
import json
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

MANIFEST = "modules.json"

NOT_THE_USERS = ("expkit", "__main__")

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))


@dataclasses.dataclass(frozen=True)
class File:
    """The source of one module, as it was read.

    Attributes:
        path: Where the user keeps it, even if `content` is from a run's copy.
    """

    name: str
    path: Path
    content: bytes = dataclasses.field(repr=False)

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"

    @property
    def relative_path(self) -> Path:
        """Its path below a folder on `sys.path`."""
        stem = Path(*self.name.split("."))
        return stem / "__init__.py" if self.is_package else stem.with_suffix(".py")

    @property
    def digest(self) -> str:
        return _analysed(self.content)[0]

    def imports(self) -> Iterator[str]:
        """Yields its parent packages, and every name that it imports anywhere and that could be a module."""
        package = self.name if self.is_package else self.name.rpartition(".")[0]
        yield from with_parents(package)
        for name in _analysed(self.content)[1]:
            try:
                yield from with_parents(importlib.util.resolve_name(name, package))
            except ImportError:  # A relative import that leads out of the package.
                continue


@dataclasses.dataclass(frozen=True)
class Code:
    """All of the user's code that a config depends on.

    Attributes:
        files: By module name.
        definitions: A hash for each component that is defined in a script or notebook, of which no copy can be kept.
        packages: A hash for each installed package that registers components.
    """

    files: Mapping[str, File] = dataclasses.field(default_factory=dict)
    definitions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    packages: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def digests(self) -> dict[str, str]:
        return {name: file.digest for name, file in sorted(self.files.items())} | dict(self.definitions)

    @property
    def name(self) -> str:
        """Names the files by their content."""
        return _hash(repr(sorted((name, file.digest) for name, file in self.files.items())).encode(), 16)

    def write(self, folder: Path) -> None:
        """Writes the files so that `folder` could be put on `sys.path`."""
        for file in self.files.values():
            (folder / file.relative_path).parent.mkdir(parents=True, exist_ok=True)
            (folder / file.relative_path).write_bytes(file.content)
        (folder / MANIFEST).write_text(
            json.dumps({name: str(file.path) for name, file in self.files.items()}, indent=2)
        )

    @classmethod
    def read(cls, folder: Path) -> "Code":
        empty = [File(name, Path(path), b"") for name, path in json.loads((folder / MANIFEST).read_bytes()).items()]
        return cls({f.name: dataclasses.replace(f, content=(folder / f.relative_path).read_bytes()) for f in empty})


def collect(names: Iterable[str], known: Mapping[str, File], folders: Sequence[str] | None = None) -> dict[str, File]:
    """Returns those of these modules that are the user's, and all of the user's that they import, directly or not.

    Nothing is imported. A module in `known` is taken from there, and any other is found in `folders`, by default
    those of `sys.path`.
    """
    found: dict[str, File] = {}
    waiting, seen = [parent for name in names for parent in with_parents(name)], set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if file := known.get(name) or locate(name, sys.path if folders is None else folders):
            found[name] = file
            waiting += file.imports()
    return found


def locate(name: str, search_path: Sequence[str]) -> File | None:
    """Reads the module that `import name` would load, unless it is installed or is not a Python file."""
    package = name.partition(".")[0]
    if package in NOT_THE_USERS or package in sys.builtin_module_names:
        return None
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    if loaded and loaded.origin and is_installed(Path(loaded.origin)):
        return None
    spec = importlib.machinery.PathFinder.find_spec(package, list(search_path)) or loaded
    if not spec and package not in sys.modules:
        spec = importlib.util.find_spec(package)  # An editable install has a finder of its own.
    places = (spec.submodule_search_locations or [spec.origin]) if spec else []
    sources = (source_in(Path(place).absolute().parent, name) for place in places if place)
    path = next((source for source in sources if source and not is_installed(source)), None)
    return File(name, path, path.read_bytes()) if path else None


def source_in(folder: Path, module: str) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


def is_installed(path: Path) -> bool:
    in_packages = bool({"site-packages", "dist-packages"} & set(path.parts))
    return in_packages or path.name in ("built-in", "frozen") or path.is_relative_to(_STANDARD_LIBRARY)


def syntax_tree(content: bytes) -> ast.Module | None:
    """Returns a new tree without docstrings, or None if the source is not valid."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The import itself gives them, with the file's name.
            tree = ast.parse(content)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [statement for statement in node.body if not _does_nothing(statement)]
    return tree


@functools.lru_cache(maxsize=4096)
def _analysed(content: bytes) -> tuple[str, tuple[str, ...]]:
    """Returns the hash of a module's syntax tree, and what its import statements name."""
    if not (tree := syntax_tree(content)):
        return _hash(content), ()
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (f"{node.module}." if node.module else "")
            names += [base + alias.name for alias in node.names]
    # As text, which changes less between versions of Python than `ast.dump` does.
    return _hash(ast.unparse(tree).encode(errors="backslashreplace")), tuple(names)


def _does_nothing(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or isinstance(statement, ast.Pass)


def with_parents(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _hash(content: bytes, length: int = 8) -> str:
    return hashlib.sha256(content).hexdigest()[:length]
