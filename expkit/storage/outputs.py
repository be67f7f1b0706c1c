"""Remembers the files that commands write outside run directories, so that they replace only their own."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from expkit.errors import UsageError
from expkit.storage import atomic, cache, file_index


def require_replaceable(path: Path) -> None:
    """Raises unless `path` is free, or is a file with the very bytes that expkit last wrote there."""
    if not os.path.lexists(path):
        return
    noted = cache.read("outputs", os.path.realpath(path))
    if not (noted and path.is_file() and noted == file_index.file_hash(path).encode()):
        raise UsageError(
            f"--output would replace {path}, which is not a prediction or an archive that expkit knows it wrote, or "
            "has been edited since. Choose another name, or delete it."
        )


def note_written(file: Path) -> None:
    cache.write("outputs", os.path.realpath(file), file_index.file_hash(file).encode())


@contextlib.contextmanager
def staged(file: Path) -> Iterator[Path]:
    """Does what `atomic.staged` does, to a file that is replaceable."""
    require_replaceable(file)
    with atomic.staged(file) as draft:
        yield draft
        require_replaceable(file)  # Predicting may have taken hours.
    if file.is_file():
        note_written(file)
