"""Python imports this at the start of each process of a command job. It lists the files that the process opens.

It runs in the user's interpreter, which need not have expkit and may be as old as 3.8. It does without pathlib, which
would slow every start. `expkit.jobs.trace` reads the list.
"""

# ruff: noqa: PTH100, PTH116, PTH117, PTH120

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_SOURCE_READERS = ("importlib._bootstrap", "_frozen_importlib", "tokenize", "runpy", "zipimport", "pkgutil")
_ARGUMENTS = {"os.rename": (0, 1), "os.remove": (0,), "os.truncate": (0,), "shutil.rmtree": (0,)}


def _is_below(path: str, folders: "list[str]") -> bool:
    return any(path == folder or path.startswith(folder + os.sep) for folder in folders)


def _observe(log: str, protected: "list[str]", skipped: "list[str]") -> None:
    seen: set = set()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)

    def note(kind: str, name: Any) -> None:
        if not isinstance(name, (str, bytes, os.PathLike)):
            return
        path = os.path.abspath(os.fsdecode(name))
        if (kind, path) in seen or "-packages/" in path or "/__pycache__/" in path or _is_below(path, skipped):
            return
        if kind == "write" and (_is_below(path, protected) or (("read", path) in seen and ("write", path) not in seen)):
            raise PermissionError(f"A job may not change its inputs, and {path} is one. See Job.ignored.")
        if kind != "module" and _is_below(path, protected):  # All of that counts already.
            return
        try:
            status = os.stat(path)
            stamp = [status.st_size, status.st_mtime_ns, status.st_ino]
        except (OSError, ValueError):
            if kind != "write":
                return
            stamp = None
        seen.add((kind, path))
        os.write(descriptor, json.dumps([kind, path, stamp, not os.path.isabs(name)]).encode() + b"\n")

    def audit(event: str, arguments: tuple) -> None:
        if event == "exec":
            note("module", getattr(arguments[0], "co_filename", None))
        elif event in ("open", "os.listdir", "os.scandir"):
            # What the import system and tracebacks read is source code, which counts by function.
            caller = sys._getframe().f_back
            reader = caller.f_globals.get("__name__", "") if caller else "tokenize"
            if reader.startswith(_SOURCE_READERS):
                return
            kind = "list" if event != "open" else "write" if arguments[2] & _WRITES else "read"
            note(kind, arguments[0])
        elif event in _ARGUMENTS and arguments[-1] in (None, -1, *arguments[:2]):  # Not relative to a descriptor.
            for place in _ARGUMENTS[event]:
                note("write", arguments[place])

    sys.addaudithook(audit)


def _main() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if "EXPKIT_TRACE" in os.environ and hasattr(sys, "addaudithook"):
        log, protected, skipped = json.loads(os.environ["EXPKIT_TRACE"])
        _observe(log, protected, [*skipped, here, os.path.dirname(os.__file__), "/proc", "/sys", "/dev"])
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


if __name__ == "sitecustomize":
    _main()
