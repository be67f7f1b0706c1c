"""Locks between processes."""

import errno
from pathlib import Path
from typing import Any

import filelock

from expkit.errors import UsageError


def lock(path: Path) -> filelock.BaseFileLock:
    """Returns a lock that the operating system frees when its holder dies."""
    # Where `flock` is missing, filelock would use a marker file, which outlives a killed process.
    return _Lock(path, fallback_to_soft=False)


class _Lock(filelock.UnixFileLock):
    def acquire(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().acquire(*arguments, **options)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise UsageError(
                f"The file system of {Path(self.lock_file).parent} does not support flock ({error.strerror}), so two "
                "processes could write there at once. Use a folder on another one, and Experiment.mirror for a copy "
                "of the run on this one. Lustre supports flock with the mount option of that name."
            ) from None
