"""Tells a model.keras that is as expkit wrote it from one that someone has saved again, which must not be lost."""

import hashlib
import itertools
import logging
import zipfile
from pathlib import Path

log = logging.getLogger(__name__)

NAME = "model.keras"


def add(path: Path) -> None:
    """Stores a hash of the members as the zip file's comment, which Keras ignores and does not copy."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = _digest(archive)


def is_intact(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _digest(archive)
    except (OSError, zipfile.BadZipFile):
        return False


def keep_if_edited(path: Path) -> None:
    """Renames the file if its seal is missing or broken, so that a new export does not replace it."""
    if path.is_file() and not is_intact(path):
        names = (path.with_suffix(f".kept-{number}.keras") for number in itertools.count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        log.warning("%s may have been edited since it was exported, so it is kept as %s.", path, kept.name)


def _digest(archive: zipfile.ZipFile) -> bytes:
    members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
    return b"expkit " + hashlib.sha256(repr(members).encode()).hexdigest().encode()
