"""Imports the Python modules that a config names."""

import contextlib
import dataclasses
import hashlib
import importlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

from expkit.config.statements import Import
from expkit.errors import ExpkitError, UsageError, suggest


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


def _import(statement: Import) -> Module:
    package = statement.module.partition(".")[0]
    beside = statement.origin.file.parent if statement.origin.file else None
    # A stored config names the folder, which must win over a namesake in today's working directory.
    folders = [folder for folder in (statement.folder, beside, Path.cwd()) if folder]
    folder = None if package == "expkit" else next((f for f in folders if _source(f, statement.module)), None)
    module = Module(statement.module, None, "")
    if folder and (source := _source(folder, statement.module)):
        module = Module(statement.module, folder, hashlib.sha256(source.read_bytes()).hexdigest())
        sys.path.insert(0, str(folder))
        # One process may run several configs: a namesake from another folder, or an older edit, must not answer.
        if (earlier := _loaded.get(module.name, module)) != module:
            stale = module.name if earlier.folder == folder else package
            for name in [name for name in sys.modules if f"{name}.".startswith(f"{stale}.")]:
                del sys.modules[name]
    try:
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
