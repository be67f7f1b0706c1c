"""Installed packages that register components. They count as code, although a run keeps no copy of them."""

import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from expkit import registry
from expkit.config import code

_OWN = {"expkit", "gin", "keras", "__main__"}


def registering() -> set[str]:
    """Returns the top-level names of the modules, installed or not, that have registered a component."""
    return {component.module.partition(".")[0] for component in registry.components().values()} - _OWN


def digests(imported: Iterable[str], used: Iterable[registry.Component]) -> dict[str, str]:
    """Returns a hash of the files of each installed package that a config depends on, by the package's name.

    Args:
        imported: The modules that the config or the user's code imports.
        used: The config's components.
    """
    named = {name.partition(".")[0] for name in imported}
    registered = (component.module for component in registry.components().values())
    modules = {name for name in registered if name.partition(".")[0] in named} | {own.module for own in used}
    found = (_installed_package(name) for name in sorted(modules) if name.partition(".")[0] not in _OWN)
    return {package.__name__: _digest(package) for package in filter(None, found)}


def _installed_package(module: str) -> ModuleType | None:
    """Returns the outermost package around `module`. A namespace has no file, and is skipped."""
    for name in code.with_parents(module):
        if file := getattr(sys.modules.get(name), "__file__", None):
            return sys.modules[name] if code.is_installed(Path(file)) else None
    return None


@functools.cache  # A process goes on running the code that it has imported, even if the package is upgraded.
def _digest(package: ModuleType) -> str:
    file, digest = Path(str(package.__file__)), hashlib.sha256()
    for path in sorted(file.parent.rglob("*")) if file.stem == "__init__" else [file]:
        if path.is_file() and "__pycache__" not in path.parts:
            with path.open("rb") as content:
                digest.update(bytes(path.relative_to(file.parent)) + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:8]
