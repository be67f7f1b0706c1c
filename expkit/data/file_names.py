"""Names and folders that read alike on every operating system."""

import unicodedata
from pathlib import Path

from expkit.errors import UsageError

_CLUTTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "@eadir", "$recycle.bin", "lost+found"}


def composed(name: str) -> str:
    """Returns the NFC form of `name`, for comparisons: macOS stores 'é' as two code points, other systems as one."""
    return unicodedata.normalize("NFC", name)


def is_clutter(name: str) -> bool:
    """Whether `name` is a hidden file, or a file of the operating system such as Thumbs.db."""
    return name[0] == "." or name.lower() in _CLUTTER


def entries(folder: Path) -> list[Path]:
    """Returns what `folder` holds in a fixed order, without hidden files such as macOS's `._` ones."""
    try:
        found = [entry for entry in folder.iterdir() if not is_clutter(entry.name)]
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from None
    return sorted(found, key=lambda entry: composed(entry.name))
