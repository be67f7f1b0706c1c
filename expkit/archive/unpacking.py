"""Unpacks an archive that someone else has made. Everything is checked before anything is written."""

import hashlib
import json
import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import cast

from expkit.archive import manifest
from expkit.archive.manifest import Manifest
from expkit.errors import UsageError
from expkit.runs.directory import CLUTTER
from expkit.runtime import signals
from expkit.storage import atomic

MOST_BYTES, MOST_MEMBERS, MOST_MANIFEST_BYTES = 100 * 10**9, 2_000_000, 500 * 10**6
FOLDER = "archive"

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)


def unpack(file: Path, into: Path) -> Manifest:
    """Unpacks to `into`/archive, unless this very archive is there already."""
    if not file.is_file():
        raise UsageError(f"--input: there is no file {file}.")
    try:
        with zipfile.ZipFile(file) as archive:
            members = _checked_members(file, archive)
            text = archive.read(manifest.NAME)
            stated = _parsed(file, text, {own.filename for own in members})
            if not _is_there(text, into):
                _extract(file, archive, members, stated, into / FOLDER)
    except _DAMAGE as error:
        raise UsageError(f"{file} is damaged, or is no archive of expkit: {error}.") from None
    return stated


def _checked_members(file: Path, archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    members = [own for own in archive.infolist() if not own.is_dir()]
    if len(members) > MOST_MEMBERS or sum(own.file_size for own in members) > MOST_BYTES:
        raise UsageError(f"{file} holds over {MOST_MEMBERS:,} files or {MOST_BYTES // 10**9} GB, which is the limit.")
    names = {own.filename for own in members}
    for member in members:
        _require_inside(file, member.filename)
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG):
            raise UsageError(f"{file}: {member.filename!r} is a link or a device, which an archive may not hold.")
    if len(names) < len(members):
        raise UsageError(f"{file} has two members of the same name.")
    if manifest.NAME not in names:
        raise UsageError(f"{file} has no {manifest.NAME} at its top, so --mode=pack has not written it as it is.")
    if archive.getinfo(manifest.NAME).file_size > MOST_MANIFEST_BYTES:
        raise UsageError(f"{file}: {manifest.NAME} may have {MOST_MANIFEST_BYTES // 10**6} MB at most.")
    return members


def _require_inside(file: Path, name: str) -> None:
    if not name or name.startswith(("/", "~")) or "\\" in name or "\0" in name or ".." in PurePosixPath(name).parts:
        raise UsageError(f"{file}: {name!r} would lead out of the folder, so nothing is unpacked.")


def _parsed(file: Path, text: bytes, names: set[str]) -> Manifest:
    try:
        stored = json.loads(text)
        if stored["format_version"] > manifest.FORMAT_VERSION:
            raise UsageError(f"{file} was packed by a later expkit. Upgrade it.")
        stated = Manifest.parse(stored)
        for name in (stated.name, *stated.gin_files, *stated.python_path, *stated.data, *stated.runs):
            _require_inside(file, name)
        odd = (names - {manifest.NAME}) ^ stated.members.keys()
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise UsageError(f"{file}: {manifest.NAME} is damaged: {error!r}.") from None
    if odd:
        raise UsageError(f"{file} has been edited since it was packed: {min(odd)!r} was added or removed.")
    return stated


def _is_there(text: bytes, into: Path) -> bool:
    if (stored := into / FOLDER / manifest.NAME).is_file():
        if stored.read_bytes() != text:
            raise UsageError(f"--run_dir: {into} is in use for another archive. Choose a new folder.")
        return True
    if into.is_file() or any(not (own.name in CLUTTER or own.name.startswith(f".{FOLDER}.")) for own in into.glob("*")):
        raise UsageError(f"--run_dir: {into} is not empty. Choose a new folder to verify in.")
    return False


def _extract(
    file: Path, archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], stated: Manifest, target: Path
) -> None:
    nearest = next(own for own in target.absolute().parents if own.exists())
    if (size := sum(own.file_size for own in members)) > shutil.disk_usage(nearest).free:
        raise UsageError(f"{file} unpacks to {size / 10**9:.1f} GB, for which the disk of {nearest} has no room.")
    for member in (own for own in members if own.filename != manifest.NAME):
        with archive.open(member) as source:  # It reads no more than the size that was checked.
            if (
                hashlib.file_digest(cast(zipfile.ZipExtFile, source), "sha256").hexdigest()
                != stated.members[member.filename]
            ):
                raise UsageError(f"{file} has been edited since it was packed: {member.filename!r} has another hash.")
    atomic.recover(target.parent, target.name)
    with atomic.staged(target) as draft:
        for member in members:
            signals.check()
            path = Path(archive.extract(member, draft))
            if member.external_attr >> 16 & stat.S_IXUSR:
                path.chmod(0o755)
