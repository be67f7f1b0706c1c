"""The words of a command, in which braces name a macro."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from expkit.config.statements import render

# `{{NAME}}` is the text `{NAME}`. A shell's `${NAME}`, and braces around anything but a name, stay as they are.
_FIELD = re.compile(r"\{(\{[A-Za-z_]\w*\})\}|(?<!\$)\{([A-Za-z_]\w*)\}")


def names(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(field[2] for word in words for field in _FIELD.finditer(word) if field[2]))


def filled(words: Iterable[str], values: Mapping[str, Any]) -> list[str]:
    """Puts in each value as text, which is never searched again. A list that is a whole word becomes several."""
    found: list[str] = []
    for word in words:
        whole = _FIELD.fullmatch(word)
        if whole and whole[2] and isinstance(values[whole[2]], list | tuple):
            found += map(_text, values[whole[2]])
        else:
            found.append(_FIELD.sub(lambda field: field[1] or _text(values[field[2]]), word))
    return found


def _text(value: Any) -> str:
    return str(value) if isinstance(value, str | Path) else render(value)
