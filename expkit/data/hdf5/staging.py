"""Copies data to faster storage."""

import hashlib
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from expkit.errors import UsageError
from expkit.storage import atomic

log = logging.getLogger(__name__)


def state_of(folder: Path, names: Sequence[str]) -> str:
    """Returns a hash that changes when one of these files is moved, replaced or written to."""
    digest = hashlib.sha256(os.fsencode(folder.absolute()))
    for name in names:
        try:
            status = (folder / name).stat()
        except OSError as error:
            raise UsageError(f"{folder / name} cannot be read: {error.strerror}.") from None
        digest.update(repr((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()[:16]


def stage(folder: Path, names: Sequence[str], scratch: str) -> Path:
    """Copies the named files of `folder` to a folder under `scratch`, and returns that folder.

    Several processes may call it concurrently. They share the copies for as long as the originals are unchanged. The
    copies are never deleted. Environment variables in `scratch` are expanded.
    """
    expanded = os.path.expandvars(scratch)
    if "$" in expanded or "://" in expanded or not expanded:
        raise UsageError(f"The scratch folder {scratch!r} must be a local path whose variables are all set.")
    copy = Path(expanded).expanduser().absolute() / f"expkit-{folder.name}-{state_of(folder, names)}"
    try:
        copy.mkdir(mode=0o700, parents=True, exist_ok=True)  # Scratch storage is shared, and scans are confidential.
        if wanted := [name for name in names if not _is_complete(copy / name, folder / name)]:
            log.info("Copying %d file(s) from %s to %s.", len(wanted), folder, copy)
        for name in wanted:
            with atomic.staged(copy / name) as draft:
                shutil.copyfile(folder / name, draft)
    except OSError as error:
        raise UsageError(f"{folder} could not be copied to {copy}: {error.strerror or error}.") from None
    return copy


def _is_complete(copy: Path, original: Path) -> bool:
    return copy.exists() and copy.stat().st_size == original.stat().st_size
