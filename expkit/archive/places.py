"""Replaces the paths of the author's machine by places in the archive."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from expkit.config import syntax
from expkit.config.types import absolute

PROJECT, RUNS = "[project]", "[runs]"
ELSEWHERE = "elsewhere"

_LITERAL = re.compile(r"""(['"])((?:/|~|\.\./)[^'"\n]*)\1""")
_START = re.compile(r"(?<![\w.~\]-])|(?<=\\u0027)|(?<=\\n)")  # Of a path, which in JSON may follow an escape.
_SYSTEM = ("usr", "bin", "dev")


class Places:
    """Gives each path a place in the project's folder.

    Args:
        roots: The working directory, followed by any that the project had before it was moved.
        folders: Likewise for the directory of the runs.
        used: The files and folders that the runs need. One outside the project becomes `elsewhere/<number>/<name>`.
        private: Other paths and addresses, such as a mirror's.
    """

    def __init__(
        self, roots: Iterable[Path], folders: Iterable[Path], used: Iterable[Path], private: Iterable[str] = ()
    ) -> None:
        roots, self._known = list(roots), dict.fromkeys(folders, RUNS)
        self.root = roots[0]
        self._known = dict.fromkeys(roots, PROJECT) | self._known
        outside = 0
        for path in sorted(set(used), key=lambda path: (len(path.parts), path)):
            if not any(map(path.is_relative_to, self._known)):
                outside += 1
                name = "home" if path == Path.home() else path.name
                self._known[path] = f"{PROJECT}/{ELSEWHERE}/{outside}/{name}"
        general = {Path.home(): "[home]", Path(sys.base_prefix): "[python]", Path(sys.prefix): "[python]"}
        self._known = {**general, syntax.SHIPPED.parent: "[expkit]", **self._known}
        self._names = dict.fromkeys(private, "[private]") | {str(p): own for p, own in self._known.items() if p.name}
        self._names |= {json.dumps(text)[1:-1]: name for text, name in self._names.items()}  # As the report has them.

    def hide(self, text: str) -> str:
        present = sorted((own for own in self._names if own in text), key=len, reverse=True)
        pattern = rf"(?:{'|'.join(map(re.escape, present))})(?![\w-]|\.\w)"

        def hidden(found: re.Match[str]) -> str:
            return self._names[found[0]] if _START.match(text, found.start()) else found[0]

        return re.sub(pattern, hidden, text) if present else text

    def relative(self, path: Path) -> str:
        """Returns the place of a path that is in the project or among those `used`."""
        return _within_project(self.hide(str(path)))

    def in_gin(self, text: str, folder: Path) -> str:
        """Returns gin text from a file in `folder` with paths that lead to the same files in the archive."""

        def moved(found: re.Match[str]) -> str:
            paths = [absolute(base / os.path.expanduser(found[2])) for base in (folder, self.root)]  # noqa: PTH111
            path = next(filter(os.path.exists, paths), paths[-1])
            if found[2].startswith("..") and path.is_relative_to(self.root):
                return found[0]
            if self.hide(str(path)).startswith(PROJECT):
                return f"{found[1]}{self.relative(path)}{found[1]}"
            # No run has used it, or it is no path at all.
            with contextlib.suppress(OSError):
                if path.parts[2:] and path.parts[1] not in _SYSTEM and Path(*path.parts[:3]).exists():
                    return f"{found[1]}{ELSEWHERE}/{path.name}{found[1]}"
            return found[0]

        return _within_project(self.hide(_LITERAL.sub(moved, text)))


def _within_project(text: str) -> str:
    return text.replace(f"{PROJECT}/", "").replace(PROJECT, ".")


def restore(text: str, project: Path, runs: Path) -> str:
    """Undoes `Places.hide` for an archive that has been unpacked."""
    return text.replace(PROJECT, str(project)).replace(RUNS, str(runs))
