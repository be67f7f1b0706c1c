"""A job's output/: which files it has, whether they are still those that the job wrote, and a hash of them."""

import hashlib
import os
from pathlib import Path
from typing import TypedDict

from expkit.runs.directory import CLUTTER
from expkit.storage import file_index

_IGNORED = {*CLUTTER, "__pycache__"}


class Output(TypedDict):
    """`digest` covers the files' names and bytes, and `stamp` their names, sizes and times."""

    digest: str
    stamp: str


def describe(folder: Path) -> Output:
    names, stamp = _listing(folder)
    return Output(digest=_digest(folder, names), stamp=stamp)


def digest(folder: Path, output: Output | None) -> str:
    """Reads the files only if their sizes or times differ from those of `output`, as they do in a copy."""
    names, stamp = _listing(folder)
    return output["digest"] if output and stamp == output["stamp"] else _digest(folder, names)


def is_intact(folder: Path, output: Output | None) -> bool:
    return bool(output and folder.is_dir() and digest(folder, output) == output["digest"])


def _listing(folder: Path) -> tuple[list[str], str]:
    found = []
    for parent, below, names in os.walk(folder):
        below[:] = [name for name in below if name not in _IGNORED]
        for name in (name for name in names if name not in _IGNORED):
            if os.path.isfile(path := f"{parent}/{name}"):  # noqa: PTH113
                status = os.stat(path)  # noqa: PTH116
                found.append((path[len(str(folder)) + 1 :], status.st_size, status.st_mtime_ns))
    found.sort()
    return [name for name, _, _ in found], hash_of(found)


def _digest(folder: Path, names: list[str]) -> str:
    return hash_of([names, file_index.checksum(folder, names)])


def hash_of(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]
