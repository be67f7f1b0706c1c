"""Reads the copies of the user's code that a run holds."""

import contextlib

from expkit.config.code import Code, File
from expkit.config.settings import Settings
from expkit.runs import origin
from expkit.runs.directory import RunDirectory


def of(run: RunDirectory, inputs: Settings) -> dict[str, File]:
    """Returns the modules that `inputs` name, in the version that they name or else in the newest."""
    wanted = {key.rpartition(" ")[2]: entry.get("whole") for key, entry in inputs.items() if origin.is_code(key)}
    found: dict[str, File] = {}
    for folder in sorted(run.code.glob("[!.]*/"), key=lambda folder: folder.stat().st_mtime_ns):
        with contextlib.suppress(OSError, ValueError):  # A damaged copy is like none.
            for name, file in Code.read(folder).files.items():
                if name in wanted and not (name in found and found[name].digest == wanted[name]):
                    found[name] = file
    return dict(sorted(found.items()))
