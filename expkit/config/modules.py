"""Imports the Python modules that a config names."""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.util
import logging
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from expkit import registry
from expkit.config import gin_state
from expkit.config.statements import Import
from expkit.errors import ExpkitError, UsageError, suggest

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Module:
    """An imported module. `folder` is where it was found, or None if it is installed."""

    name: str
    folder: Path | None
    sha256: str


_loaded: dict[str, Module] = {}


@contextlib.contextmanager
def imported(imports: Sequence[Import]) -> Iterator[list[Module]]:
    """Imports each module from beside its gin file, the working directory or Python's own path.

    The folders stay on `sys.path` within the block, for modules that import their neighbours late.
    """
    original = sys.path[:]
    importlib.invalidate_caches()
    try:
        yield list({statement.module: _import(statement) for statement in imports}.values())
    finally:
        sys.path[:] = original


def completed(imported: Sequence[Module], used: Iterable[registry.Component]) -> list[Module]:
    """Adds the modules that define `used` although no `import` line names them, as when a notebook imported them."""
    found = {module.name: module for module in imported}
    for component in used:
        name = component.module
        if name in found or name.partition(".")[0] in ("expkit", "gin"):
            continue
        if module := _locate(name):
            found[name] = module
        else:
            log.warning(
                "%s is defined in a script or notebook, so this run's stored config will not work in another "
                "process. For that, move it to a file that the gin file imports.",
                component.selector,
            )
    return list(found.values())


def _locate(name: str) -> Module | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    if not file or name == "__main__":
        return None
    source = Path(file).absolute()
    if any(source.is_relative_to(sysconfig.get_path(place)) for place in ("purelib", "platlib", "stdlib")):
        return Module(name, None, "")
    folder = next((parent for parent in source.parents if _source(parent, name) == source), None)
    return Module(name, folder, _sha256(source)) if folder else None


def _sha256(source: Path) -> str:
    return hashlib.sha256(source.read_bytes()).hexdigest()


def _import(statement: Import) -> Module:
    package = statement.module.partition(".")[0]
    beside = statement.origin.file.parent if statement.origin.file else None
    # A stored config names the folder, which must win over a module of the same name in the working directory.
    folders = [folder for folder in (statement.folder, beside, Path.cwd()) if folder]
    folder = None if package == "expkit" else next((f for f in folders if _source(f, statement.module)), None)
    module = Module(statement.module, None, "")
    if folder and (source := _source(folder, statement.module)):
        module = Module(statement.module, folder, _sha256(source))
        sys.path.insert(0, str(folder))
        # One process may run several configs: so a module from another folder, or an older edit, is unloaded.
        if (earlier := _loaded.get(module.name, module)) != module:
            stale = module.name if earlier.folder == folder else package
            _unload([name for name in sys.modules if f"{name}.".startswith(f"{stale}.")])
            # Python trusts its bytecode if an edit keeps the size and falls within the same second.
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(str(source))).unlink()
    try:
        with gin_state.importing(module.name):
            file = getattr(importlib.import_module(module.name), "__file__", None)
    except Exception as error:
        raise UsageError(f"{statement.origin}: {_explain(error, module.name, folders)}") from error
    if folder and not (file and Path(file).resolve().is_relative_to(folder.resolve())):
        raise UsageError(
            f"{statement.origin}: '{module.name}' is the name of a module that Python has already loaded "
            f"({file or 'built in'}). Rename your file."
        )
    if folder:
        _loaded[module.name] = module
    return module


def _unload(names: Sequence[str]) -> None:
    registry.forget(names)
    for name in names:
        del sys.modules[name]


def _source(folder: Path, module: str) -> Path | None:
    stem = folder.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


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
