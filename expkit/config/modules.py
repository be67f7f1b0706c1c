"""Imports the Python modules that a config names, and finds all of the user's code behind them."""

import contextlib
import contextvars
import dataclasses
import hashlib
import importlib
import importlib.util
import logging
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from expkit import registry
from expkit.config import code, code_copy, gin_state, live_code, packages, reads
from expkit.config.code import Code, File
from expkit.config.statements import Import, StoredCode
from expkit.errors import ExpkitError, UsageError, suggest

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Module:
    """An imported module.

    Attributes:
        folder: Where it was found, or None if that was on Python's own path.
        files: It and the modules that it imports, directly or not, as far as they are the user's.
    """

    name: str
    folder: Path | None
    sha256: str
    files: Mapping[str, File] = dataclasses.field(default_factory=dict, compare=False, repr=False)


# The source from which each of the user's modules in `sys.modules` was loaded.
_loaded: dict[str, File] = {}
# The modules that an import has loaded without an import statement that names them, as through `importlib`.
_loaded_by: dict[str, set[str]] = {}
_copy: contextvars.ContextVar[Mapping[str, File]] = contextvars.ContextVar("copy")


@contextlib.contextmanager
def imported(imports: Sequence[Import], stored: StoredCode | None = None) -> Iterator[list[Module]]:
    """Imports each module from beside its gin file, the working directory or Python's own path.

    The folders stay on `sys.path` within the block, for modules that import their neighbours late.

    Args:
        stored: A run's copy of the code, which is imported instead if the originals differ from it.
    """
    original = sys.path[:]
    importlib.invalidate_caches()
    with contextlib.ExitStack() as stack:
        stack.enter_context(reads.unless_recording())
        stack.callback(sys.path.__setitem__, slice(None), original)
        if stored and (copy := _copy_if_needed(imports, stored)):
            stack.enter_context(code_copy.in_use(copy, stored.folder))
            stack.callback(_copy.reset, _copy.set({**_copy.get({}), **copy.files}))
        yield list({statement.module: _import(statement) for statement in imports}.values())


def _copy_if_needed(imports: Sequence[Import], stored: StoredCode) -> Code | None:
    try:
        copy = Code.read(stored.folder)
        if copy.name != stored.folder.name:
            raise ValueError("it has been edited")
    except (OSError, ValueError) as error:
        log.warning("The copy of the code in %s cannot be used (%s), so the originals are.", stored.folder, error)
        return None
    search_path = [*(str(folder) for statement in imports if (folder := _folder(statement))), *sys.path]
    present = {name: _copy.get({}).get(name) or code.locate(name, search_path) for name in copy.files}
    gone = [name for name, file in present.items() if not file]
    edited = [name for name, file in present.items() if file and file.digest != copy.files[name].digest]
    if stored.only_if_gone and not any(statement.module in gone for statement in imports):
        return None
    if edited:
        log.warning(
            "The code of %s has been edited since this config was stored, so the copy in %s is used. For the edited "
            "code, name your own gin file with --gin_file.",
            *(", ".join(edited), stored.folder),
        )
    elif gone:
        log.info("The code of %s is no longer where it was, so the copy in %s is used.", ", ".join(gone), stored.folder)
    if not (edited or gone):
        return None
    # In a project that was moved or copied, a module must find the files that lie beside it now.
    files = dict(copy.files)
    for name, file in present.items():
        if file and file.is_package == files[name].is_package:
            files[name] = dataclasses.replace(files[name], path=file.path)
    return Code(files)


def completed(imported: Sequence[Module], used: Iterable[registry.Component]) -> list[Module]:
    """Adds the modules that define `used` although no `import` line names them, as when a notebook imported them."""
    found = {module.name: module for module in imported}
    known = {name: file for module in imported for name, file in module.files.items()}
    for component in used:
        name = component.module
        if name in found or name.partition(".")[0] in ("expkit", "gin"):
            continue
        if module := _already_loaded(name, known):
            found[name] = module
        else:
            log.warning(
                "%s is defined in a script or notebook, so this run's stored config will not work in another "
                "process. For that, move it to a file that the gin file imports.",
                component.selector,
            )
    return list(found.values())


def code_of(modules: Sequence[Module], used: Collection[registry.Component]) -> Code:
    """Returns the user's code behind the result of `completed`."""
    files = {name: file for module in modules for name, file in module.files.items()}
    definitions, named = {}, {module.name for module in modules}
    for component in used:
        if component.module not in named and component.module.partition(".")[0] not in ("expkit", "gin"):
            definitions[component.selector], uses = live_code.describe(component.target)
            files |= _as_loaded(uses, files)
    imported = [*named, *(name for file in files.values() for name in file.imports())]
    return Code(files, definitions, packages.digests(imported, used))


def _already_loaded(name: str, known: Mapping[str, File]) -> Module | None:
    location = getattr(sys.modules.get(name), "__file__", None)
    if not location or name == "__main__":
        return None
    source = Path(location).absolute()
    if code.is_installed(source):
        return Module(name, None, "")
    folder = next((p for p in source.parents if name in known or code.source_in(p, name) == source), None)
    if not folder:
        return None
    file = known.get(name) or File(name, source, source.read_bytes())
    return _module(name, file.path.parents[len(file.relative_path.parts) - 1], _as_loaded([name], {**known}, file))


def _as_loaded(names: Iterable[str], known: Mapping[str, File], *others: File) -> dict[str, File]:
    """Returns the files of modules that the caller has imported, which must not have been edited since."""
    files = code.collect(names, {**{file.name: file for file in others}, **known})
    for name, file in files.items():
        if name not in known and live_code.differs_from(file):
            raise UsageError(
                f"{file.path} has been edited since this process imported it, so the run would record other code than "
                f"it ran. Reload it, or add `import {name}` to the gin file, and expkit does that itself."
            )
    return files


def _module(name: str, folder: Path | None, files: Mapping[str, File]) -> Module:
    digest = hashlib.sha256(files[name].content).hexdigest() if folder and name in files else ""
    return Module(name, folder, digest, files)


def _folders(statement: Import) -> list[Path]:
    beside = statement.origin.file.parent if statement.origin.file else None
    # A stored config names the folder, which must win over a module of the same name in the working directory.
    return [folder for folder in (statement.folder, beside, Path.cwd()) if folder]


def _folder(statement: Import) -> Path | None:
    return next((folder for folder in _folders(statement) if code.source_in(folder, statement.module)), None)


def _import(statement: Import) -> Module:
    name, folder, copy = statement.module, _folder(statement), _copy.get({})
    if folder:
        sys.path.insert(0, str(folder))
    files = code.collect([name, *_loaded_by.get(name, ())], copy)
    _unload([file for file in files.values() if file.name not in copy and _is_stale(file)])
    before = set(sys.modules)
    try:
        with gin_state.importing(name):
            location = getattr(importlib.import_module(name), "__file__", None)
    except Exception as error:
        raise UsageError(f"{statement.origin}: {_explain(error, name, _folders(statement))}") from error
    if name in copy:
        folder = statement.folder
    elif folder and not (location and Path(location).resolve().is_relative_to(folder.resolve())):
        raise UsageError(
            f"{statement.origin}: '{name}' is the name of a module that Python has already loaded "
            f"({location or 'built in'}). Rename your file."
        )
    if name not in before:
        _loaded_by[name] = {new for new in set(sys.modules) - before - set(files) if _is_the_users(new)}
        files = code.collect([name, *_loaded_by[name]], {**copy, **files})
    _loaded.update({name: file for name, file in files.items() if name not in copy})
    return _module(name, folder, files)


def _is_the_users(name: str) -> bool:
    location = getattr(getattr(sys.modules[name], "__spec__", None), "origin", None)
    return isinstance(location, str) and not code.is_installed(Path(location))


def _is_stale(file: File) -> bool:
    """One process may run several configs, so it may hold an older edit, or a module from another folder."""
    if reads.must_import_again(file.name):
        return file.name in sys.modules
    if file.name not in sys.modules:
        return False
    return _loaded[file.name] != file if file.name in _loaded else live_code.differs_from(file)


def _unload(stale: Collection[File]) -> None:
    """Forgets these modules and those that import them, so that the next import runs them again."""
    names = {file.name for file in stale}
    for file in stale:
        # Python trusts its bytecode if an edit keeps the size and falls within the same second.
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(str(file.path))).unlink()
        if file.name in _loaded and _loaded[file.name].path != file.path:
            package = file.name.partition(".")[0]
            names |= {name for name in sys.modules if name.partition(".")[0] == package}
    while importers := {
        name
        for name, file in _loaded.items()
        if name not in names and not names.isdisjoint([*file.imports(), *_loaded_by.get(name, ())])
    }:
        names |= importers
    registry.forget(names)
    for name in names:
        _loaded.pop(name, None)
        module = sys.modules.pop(name, None)
        parent, _, own = name.rpartition(".")
        if module and getattr(sys.modules.get(parent), own, None) is module:
            delattr(sys.modules[parent], own)


def _explain(error: Exception, module: str, folders: Sequence[Path]) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        nearby = [path.stem for folder in folders for path in folder.glob("*.py")]
        searched = ", ".join(dict.fromkeys(map(str, folders)))
        return f"there is no module '{module}' in {searched} or on Python's path.{suggest(module, nearby)}"
    if isinstance(error, ExpkitError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"importing {module} failed{where}: {type(error).__name__}: {error}"
