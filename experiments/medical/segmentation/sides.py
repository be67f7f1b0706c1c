"""Decides whether a label can belong to one side of the body, so that mirroring would make it wrong."""

import difflib
import itertools
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

_ABBREVIATIONS = {
    *("l", "r", "lt", "rt", "lft", "rgt", "rht", "lh", "rh", "li", "re", "g", "d", "sin", "dex", "sx", "dx"),
    *("izq", "der", "dch", "dcha", "esq", "dir", "sol", "sag", "od", "os", "ipsi", "contra"),
    *("lv", "rv", "la", "ra", "lvm", "lul", "lll", "rul", "rml", "rll", "lad", "lcx", "rca"),
}
_WITHIN_WORDS = re.compile(
    "(?<!c)left|(?<!b)right|link[se]|recht|gauche|droit|izquierd|derech|sinist|dext|destr|esquerd|direit|venstre|vanster"
    "|høyre|højre|hoger|vasen|oikea|\\blew[aey]|\\bpraw[aey]|ipsilat|contralat|лев|прав|лів|αριστερ|δεξ|左|右"
)


def can_be_sided(scans: Mapping[str, Any]) -> bool:
    """Judges `DataInfo.facts['scans']` by the labels' names and, as no list of names is whole, their positions."""
    names = {value: " ".join(_words(name)) for value, name in scans["structures"]}
    if regions := scans.get("regions"):
        # A label goes by the smallest region that has it.
        ordered = sorted(regions, key=lambda region: -len(region[1]))
        names = {value: " ".join(_words(name)) for name, values, _ in ordered for value in values}
    spelled = [*names.values(), *(" ".join(_words(name)) for name, _, _ in regions or ())]
    if any(_WITHIN_WORDS.search(name) or _ABBREVIATIONS & set(name.split()) or _is_code(name) for name in spelled):
        return True
    if any(_differ_in_side(*pair) for pair in itertools.permutations(spelled, 2)):
        return True
    # Twins have similar names. A liver and a spleen lie side by side too, but their looks tell them apart.
    pairs = ((names.get(one, ""), names.get(other, "")) for one, other in scans.get("side_by_side", ()))
    return any(difflib.SequenceMatcher(None, *pair).ratio() >= 0.5 for pair in pairs)


def _words(name: str) -> list[str]:
    """Splits LeftKidney, kidneyL, LKidney and kidney_2 alike, and drops case, accents and numbers."""
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", plain).casefold())


def _is_code(name: str) -> bool:
    """Whether the name does not say what the structure is, as with 2, LK and label_2."""
    return (len(name) < 3 and name.isascii()) or name in ("label", "class", "segment", "structure", "roi", "mask")


def _differ_in_side(left: str, right: str) -> bool:
    return right in (re.sub("^l", "r", left), re.sub("l$", "r", left))
