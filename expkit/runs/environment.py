"""The packages and the hardware that a run has used. Bit-identical results depend on them."""

import functools
import importlib.metadata
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from expkit.config import code
from expkit.storage import cache

HARDWARE = ("processor", "accelerators", "replicas", "precision", "tensor_float_32", "onednn")


def versions_of(modules: Iterable[str]) -> dict[str, str]:
    """Returns the version of each installed distribution that supplies one of these modules."""
    index = installed()
    return dict(sorted(pair for name in {own.partition(".")[0] for own in modules} for pair in index.get(name, ())))


@functools.cache  # A process goes on running what it has imported.
def installed() -> Mapping[str, list[tuple[str, str]]]:
    """Returns the distributions behind each top-level module, with their versions."""
    folders = (path for path in map(Path, sys.path) if code.is_installed(path) and path.is_dir())
    key = [(str(folder), folder.stat().st_mtime_ns) for folder in folders]  # Any installation changes a time.
    if not (stored := cache.read("packages", key)):  # Reading them all takes half a second.
        found = importlib.metadata.packages_distributions()
        version = functools.cache(importlib.metadata.version)
        index = {module: [(name, version(name)) for name in names if name] for module, names in found.items()}
        cache.write("packages", key, stored := json.dumps(index).encode())
    return {module: [(name, own) for name, own in pairs] for module, pairs in json.loads(stored).items()}


def packages(attempts: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the versions that a run's attempts have recorded. The latest counts."""
    recorded = (item for attempt in attempts for item in (attempt.get("versions") or {}).items())
    return {name.lower().replace("_", "-"): version for name, version in recorded if version}


def hardware(attempts: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the `threads` and each of `HARDWARE` as a run's attempts have recorded them. The latest counts."""
    return {key: str(own[key]) for own in attempts for key in ("threads", *HARDWARE) if own.get(key) is not None}
