"""Finds the line of the user's own code behind an exception."""

import linecache
import re
import sys
import sysconfig
import traceback
from pathlib import Path

_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)')
_PACKAGE = Path(__file__).parent.parent
_ERROR_IN_GRAPH = re.compile(r"^\s*(\w*(?:Error|Exception): .*)", re.MULTILINE | re.DOTALL)


def in_user_code(error: Exception) -> str | None:
    """Returns the innermost such line with the error, or None if the user's code is not involved.

    It reads the traceback as text, since AutoGraph and a failed op name the original lines only in their messages.
    """
    text = "".join(traceback.format_exception(error, chain=False))
    frames = [frame for frame in _FRAME.findall(text) if _is_own(Path(frame[0]))]
    if not frames:
        return None
    file, line, function = frames[-1]
    code = linecache.getline(file, int(line)).strip()
    return f"Error in {file}, line {line}, in {function}:\n    {code}\n{_gist(error)}"


def _is_own(file: Path) -> bool:
    shipped = (_PACKAGE, (_PACKAGE / "experiments").resolve())
    libraries = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")]
    return (
        file.is_file()
        and not any(file.is_relative_to(folder) for folder in (*shipped, *libraries))
        and not {"site-packages", "dist-packages"} & set(file.parts)
        and not file.name.startswith("__autograph_generated")
        and file.absolute() != Path(sys.argv[0]).absolute()
    )


def _gist(error: Exception) -> str:
    """Returns the error without the stack that TensorFlow writes into its message."""
    text = str(error)
    if frames := list(_FRAME.finditer(text)):
        text = text[frames[-1].end() :].partition("\n\n")[2] or text
    inner = _ERROR_IN_GRAPH.match(text)
    lines = (inner[1] if inner else f"{type(error).__name__}: {text.strip()}").splitlines()
    return "\n".join(filter(None, map(str.strip, lines[:6])))
