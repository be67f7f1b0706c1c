"""Replaces the macros among a trial's swept values, such as `%FT_RATE`, by what they stand for."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

from expkit.errors import ExpkitError
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import Entry, SweepRecord


class Resolver:
    """Reads the frozen configs of the sweep in `folder`, and of the other stages of its study."""

    def __init__(self, folder: RunDirectory) -> None:
        self._folder = folder
        self._records: dict[Path, SweepRecord] = {}

    def values(self, entry: Entry) -> dict[str, str]:
        """Returns the gin text of each swept value. A macro that cannot be looked up stays as it is."""
        texts = {key: str(text) for key, text in entry.settings.items()}
        return {key: self._value(entry, key, text) if "%" in text else text for key, text in texts.items()}

    def _value(self, entry: Entry, key: str, text: str) -> str:
        stage, _, own_key = key.rpartition(":")
        with contextlib.suppress(OSError, ExpkitError, StopIteration, UnicodeError):
            folder = RunDirectory(self._folder.path.parent / stage) if stage else self._folder
            if stage:
                if folder.path not in self._records:
                    self._records[folder.path] = SweepRecord.read(folder)
                entry = next(own for own in self._records[folder.path].current() if own.settings.get(own_key) == text)
            config = (folder.path / entry.config).read_text("utf-8")
            return _expanded(text, dict(re.findall(r"^([\w/]+) = (.*)$", config, re.MULTILINE)))
        return text


def _expanded(text: str, macros: Mapping[str, str]) -> str:
    def replace(found: re.Match[str]) -> str:
        rest = {name: value for name, value in macros.items() if name != found[1]}
        return _expanded(macros[found[1]], rest) if found[1] in macros else found[0]

    # Quoted text is matched too, so that a percent sign in it is left alone.
    return re.sub(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|%([\w/]+)""", replace, text)
