"""Lets one process at a time write to a copy in a mirror, where there are no locks."""

import contextlib
import re
import uuid
from typing import Any

from expkit.runs.mirror_places import names_in


class Claim:
    """An empty file in `folder`, named by the next attempt number. The highest claim is the only valid one.

    So a writer that has died blocks nobody, and one that was only cut off finds out before it writes again. No clock is
    involved, and no write needs to be exclusive: of two claims with one number, the random suffix decides.
    """

    def __init__(self, files: Any, folder: str) -> None:
        self._files, self._folder = files, folder
        earlier = self._all()
        attempt = int(max(earlier).partition("-")[0]) + 1 if earlier else 1
        self._name = f"{attempt:09d}-{uuid.uuid4().hex}"
        if not getattr(files, "async_impl", False):  # An object store has no folders.
            files.makedirs(folder, exist_ok=True)
        files.pipe_file(f"{folder}/{self._name}", b"")
        for name in earlier:
            with contextlib.suppress(FileNotFoundError):
                files.rm_file(f"{folder}/{name}")

    def is_valid(self) -> bool:
        return max(self._all(), default=None) == self._name

    def _all(self) -> list[str]:
        return [name for name in names_in(self._files, self._folder) if re.fullmatch(r"\d{9}-[0-9a-f]{32}", name)]
