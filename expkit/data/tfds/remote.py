"""Copies a prepared data set from a URL to the disk cache, if TensorFlow cannot read it where it is."""

import shutil
from pathlib import Path
from typing import Any

import fsspec
import tensorflow as tf

from expkit.errors import Preempted, UsageError
from expkit.runtime import console, signals
from expkit.storage import atomic, cache, locks

_KEY = "The TFDS data_dir"
_STAMP = ("size", "ETag", "Last-Modified", "LastModified", "mtime", "generation")

# TFDS and `tf.data` open the files by name whenever they like, so a copy is held until the process ends.
_held: dict[Path, cache.Folder] = {}


def readable(url: str, name: str) -> Path | str:
    """Returns `url` if TensorFlow has its file system, or else a local data directory with a current copy of `name`.

    Args:
        name: A TFDS name. Without a version it takes the files of every version, and without a config every config.
    """
    if url.startswith("file://"):
        return Path(url.removeprefix("file://"))
    if url.partition("://")[0] in tf.io.gfile.get_registered_schemes():
        return url
    url, (path, _, version) = url.rstrip("/"), name.partition(":")
    try:
        files, base = fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(f"{_KEY}: {error}. The extras s3 and gcs add those file systems.") from None
    try:
        found = {Path(key).relative_to(base): key for key in files.find(f"{base}/{path}")}
        wanted = {own: key for own, key in found.items() if ".." not in own.parts and _has_version(own, version)}
        if not any(own.name == "dataset_info.json" for own in wanted):
            raise UsageError(
                f"{_KEY}: {url} has no prepared {name!r}. Prepare it in a local data_dir, and upload that."
            )
        entry = cache.Folder("tfds", url)
        root, _held[entry.path] = entry.path, entry
        with locks.lock(root / ".lock"):
            _copy(files, wanted, entry)
            copied = {file.parent for file in (root / path).rglob("dataset_info.json")}
            for gone in copied - {(root / own).parent for own in found}:
                atomic.remove(gone)
    except (UsageError, Preempted):
        raise
    except Exception as error:  # Each file system has errors of its own.
        raise UsageError(f"{_KEY}: {url} cannot be read: {type(error).__name__}: {error}") from None
    return root


def _has_version(file: Path, version: str) -> bool:
    return file.parent.match(version or "*") or file.parent.name == ".config"


def _copy(files: Any, wanted: dict[Path, str], entry: cache.Folder) -> None:
    """Fetches each file that is new or has changed. A kill loses at most one."""
    with console.progress("Copying the data set", 0, len(wanted)) as show:
        for done, (own, key) in enumerate(sorted(wanted.items()), start=1):
            signals.check()
            info, note = files.info(key), entry.path / ".stamps" / own
            stamp = repr({name: str(info[name]) for name in _STAMP if name in info})
            is_current = (entry.path / own).exists() and note.exists() and note.read_text("utf-8", "replace") == stamp
            # A server may say nothing of a file but its size, so the small files that describe the data set are always
            # fetched.
            if not is_current or own.suffix in (".json", ".txt"):
                with entry.staged(own) as draft, files.open(key, "rb") as source, draft.open("wb") as target:
                    shutil.copyfileobj(source, target, 2**24)
                atomic.write_text(note, stamp)
            show(completed=done)
