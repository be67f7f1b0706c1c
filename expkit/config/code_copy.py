"""Imports the user's modules from a run's copy of them, in place of the originals."""

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from expkit.config import gin_state
from expkit.config.code import Code


@contextlib.contextmanager
def in_use(code: Code, folder: Path) -> Iterator[None]:
    """Makes imports of these modules read `folder`. Afterwards the process has its own modules and components back."""
    packages = {name.partition(".")[0] for name in code.files}

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}

    finder = _Finder(code, folder)
    originals = take_out()
    sys.meta_path.insert(0, finder)
    try:
        with gin_state.registrations_withdrawn(originals):
            yield
    finally:
        sys.meta_path.remove(finder)
        take_out()
        sys.modules.update(originals)


class _Finder:
    def __init__(self, code: Code, folder: Path) -> None:
        self._code, self._folder = code, folder

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if file := self._code.files.get(name):
            copy = str(self._folder / file.relative_path)
            locations = [str(file.path.parent)] if file.is_package else None
            loader = _Loader(name, copy, file.path)
            return importlib.util.spec_from_file_location(
                name, copy, loader=loader, submodule_search_locations=locations
            )
        if any(known.startswith(f"{name}.") for known in self._code.files):  # A package without an __init__.py.
            original = importlib.machinery.PathFinder.find_spec(name, path)
            is_usable = original and original.submodule_search_locations and not original.origin
            return original if is_usable else importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, copy: str, original: Path) -> None:
        super().__init__(name, copy)
        self._original = original

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = str(self._original)  # So that it finds the data files that lie beside it.
        super().exec_module(module)

    def set_data(self, *arguments: Any, **options: Any) -> None:
        """Keeps bytecode out of the run directory."""
