"""Lets one process at a time write to a copy in a mirror, where there are no locks."""

import contextlib
import dataclasses
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any, ClassVar

from expkit.runs.directory import RunDirectory
from expkit.runs.mirror_places import names_in


@dataclasses.dataclass(frozen=True)
class Lease:
    """The folder of a run's copy, and a claim that a command has made for one attempt on another host.

    The attempt makes no claim itself, so however late it wakes up, it cannot displace its successor.
    """

    place: str
    claim: str = ""

    VARIABLE: ClassVar[str] = "EXPKIT_MIRROR_LEASE"

    def text(self, run: RunDirectory) -> str:
        """Returns the value of `VARIABLE` with which each mirror of the run uses this lease."""
        return json.dumps({str(run): [self.place, self.claim]})

    @classmethod
    def given(cls, run: RunDirectory) -> "Lease | None":
        found = json.loads(os.environ.get(cls.VARIABLE, "{}")).get(str(run))
        return found and cls(*found)


class Claim:
    """An empty file in `folder`, named by the next attempt number. The highest claim is the only valid one.

    So a writer that has died blocks nobody, and one that was only cut off finds out before it writes again. No clock is
    involved, and no write needs to be exclusive: of two claims with one number, the random suffix decides.

    Args:
        name: The name of a claim which has been made already.
    """

    def __init__(self, files: Any, folder: str, name: str = "") -> None:
        self._files, self._folder, self.name = files, folder, name
        if name:
            return
        attempt = int(max(self._all(), default="0").partition("-")[0]) + 1
        self.name = f"{attempt:09d}-{uuid.uuid4().hex}"
        if not getattr(files, "async_impl", False):  # An object store has no folders.
            files.makedirs(folder, exist_ok=True)
        files.pipe_file(f"{folder}/{self.name}", b"")
        for earlier in (own for own in names_in(files, folder) if own and own < self.name):
            with contextlib.suppress(FileNotFoundError):
                files.rm_file(f"{folder}/{earlier}")

    def is_valid(self) -> bool:
        return max(self._all(), default=None) == self.name

    def send(self, path: Path, target: str) -> bool:
        """Uploads a file, unless the claim is no longer valid.

        A request can be held up for minutes after the claim was checked, as when its host is cut off. So the file goes
        through a draft, which the next claim deletes, and the file system itself then refuses the late request.
        """
        draft = f"{self._folder}/{self.name}.draft"
        self._files.put_file(str(path), draft)
        try:
            if not self.is_valid():
                self._files.rm_file(draft)
            elif getattr(self._files, "async_impl", False):
                self._files.cp_file(draft, target)
                return True
            else:
                self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._files.mv(draft, target)
                return True
        except FileNotFoundError:
            if self.is_valid():
                raise
        return False

    def _all(self) -> list[str]:
        return [name for name in names_in(self._files, self._folder) if re.fullmatch(r"\d{9}-[0-9a-f]{32}", name)]
