"""Gives the scores of a job the form `<set>/<metric>`, which those of an experiment have."""

import collections
import re
from collections.abc import Mapping

SETS = {"train": "train", "training": "train", "val": "eval", "valid": "eval", "validation": "eval", "eval": "eval"}
SETS |= {"test": "test"}

_LOGS = re.compile(r"(.*_)?loss|lr|learning_rate|epoch|time|seconds")


def full(name: str, is_final: bool = True) -> str:
    """Returns 'test/f1' for 'test_f1', 'f1_test' or 'F1/test', so that no such score can choose anything.

    Args:
        is_final: It is among the job's results. A loss that only a curve has is taken for a training log.
    """
    parts = re.split(r"([/_. -])", name)
    words = [word.lower() for word in parts[::2]]
    place = next((words.index(word) for word in ("test", *SETS) if word in words), None)
    if place is not None and len(words) > 1:
        rest = parts[2:] if place == 0 else parts[: 2 * place - 1] + parts[2 * place + 1 :]
        return f"{SETS[words[place]]}/{''.join(rest)}"
    if "/" in name:
        return name
    return f"train/{name}" if not is_final and _LOGS.fullmatch(name) else f"eval/{name}"


def all_in_full(scores: Mapping[str, float]) -> dict[str, float]:
    """Returns a job's results under their full names. Where two would have one name, both keep theirs as it is."""
    counts = collections.Counter(map(full, scores))
    return {
        full(name) if counts[full(name)] == 1 else f"{full(name).partition('/')[0]}/{name}": value
        for name, value in scores.items()
    }
