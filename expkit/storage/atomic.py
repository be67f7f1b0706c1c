"""Atomic writes, which happen completely or not at all, even when the process is killed or the power fails."""

import contextlib
import ctypes
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from expkit.errors import RunError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yields a hidden path beside `target`. The file or folder made there replaces `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(target)
    try:
        yield draft
        flush(draft)
        if target.is_dir():
            _exchange(draft, target)
        else:
            draft.replace(target)
        _flush(target.parent)
    except OSError as error:
        if error.errno and not error.filename:  # A failed write names no file.
            error.filename = str(target)
        raise
    finally:
        _delete(draft)


def flush(path: Path) -> None:
    """Puts a file, or a folder with all that it holds, on the disk."""
    for own in (*path.rglob("*"), path):
        if not own.is_symlink() and (own.is_file() or own.is_dir()):
            _flush(own)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with staged(path) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise RunError(f"{path} is damaged: {error}") from None


def json_numbers(numbers: dict[str, float]) -> dict[str, float | None]:
    """Replaces NaN and infinity, which JSON lacks, with null."""
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}


def remove(path: Path) -> None:
    """Deletes a file or folder, after renaming it, so that no reader sees it half deleted."""
    _delete(path.rename(_draft(path)))


def recover(folder: Path, name: str = "*") -> None:
    """Cleans up after a killed writer of `name` in `folder`. No other process may be writing it."""
    for previous in folder.glob(f".{name}.previous"):
        target = previous.with_name(previous.name[1:].removesuffix(".previous"))
        if not target.exists():
            previous.rename(target)
    for leftover in (*folder.glob(f".{name}.*.draft"), *folder.glob(f".{name}.previous")):
        _delete(leftover)


def _draft(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.draft")


def _exchange(draft: Path, target: Path) -> None:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename and rename(_AT_FDCWD, bytes(draft), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
        return
    # NFS and Lustre cannot swap two folders. Between these renames the old one is intact, and `recover` puts it back.
    previous = target.with_name(f".{target.name}.previous")
    _delete(previous)
    target.rename(previous)
    draft.rename(target)
    previous.rename(draft)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
