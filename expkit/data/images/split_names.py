"""Recognises the split that the name of a folder or a table stands for."""

import re

from expkit.data.images.catalog import SPLIT_NAMES
from expkit.data.splits import WORD

_JOINED = re.compile(r"(\w+?)(sets?|data(set)?|images?|imgs?|labels?|list|files|split)?")


def split_of(name: str) -> str | None:
    """Returns the split if exactly one is among the words of `name`, as in 'seg_train', 'TestSet' or 'val2017'."""
    found = {split for word in WORD.findall(name) if (split := _split_of_word(word))}
    return found.pop() if len(found) == 1 else None


def without_split(name: str) -> str:
    """Returns the rest of the name, which the splits of one data set usually share."""
    return WORD.sub(lambda word: _ending(word[0]) if _split_of_word(word[0]) else word[0], name).lower()


def _split_of_word(word: str) -> str | None:
    return SPLIT_NAMES.get(word.lower().removesuffix(_ending(word)))


def _ending(word: str) -> str:
    match = _JOINED.fullmatch(word.lower())
    return (match and match[2]) or ""
