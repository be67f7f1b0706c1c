"""Has the Python processes of a command list the files that they open, and reads that list."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from expkit.config import reads
from expkit.config.reads import CONTENT, NAMES, Read, Target
from expkit.runs.directory import RunDirectory


class Opened(NamedTuple):
    """`kind` is 'read', 'list', 'write', or 'module' for code that was run."""

    kind: str
    path: Path
    stamp: tuple[int, ...] | None
    is_relative: bool


def environment(run: RunDirectory, inputs: Collection[Path], ignored: Collection[Path]) -> dict[str, str]:
    """Returns the variables that turn it on. A process that opens one of `inputs` for writing gets an error."""
    folders = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
    told = [str(run.trace), list(map(str, inputs)), list(map(str, ignored))]
    return {"PYTHONPATH": os.pathsep.join(folders), "EXPKIT_TRACE": json.dumps(told)}


def read(run: RunDirectory) -> Iterator[Opened]:
    """Yields what all attempts at the present output have opened, in order."""
    for line in run.trace.read_bytes().splitlines() if run.trace.exists() else ():
        with contextlib.suppress(ValueError):  # A kill may have cut it short.
            kind, path, stamp, is_relative = json.loads(line)
            yield Opened(kind, Path(path), stamp and tuple(stamp), is_relative)


def replay(run: RunDirectory, code: Collection[Path]) -> None:
    """Adds the list to the present recording, as if this process had opened the files. `code` counts by function."""
    for opened in read(run):
        if opened.kind == "write":
            reads.note_write(opened.path)
        elif opened.kind != "module" or opened.path not in code:
            target = Target(opened.path, NAMES if opened.kind == "list" else CONTENT)
            is_relative = opened.is_relative or (opened.kind == "module" and opened.path.is_relative_to(Path.cwd()))
            reads.note_input(target, Read(opened.path, opened.stamp, is_relative, is_code=opened.kind == "module"))
