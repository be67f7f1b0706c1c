"""The counts that go with each set's scores, and what is said about them wherever a score is shown."""

import math
from collections.abc import Mapping

EXAMPLES = "examples"
LEFT_OUT = "left_out"
# Stored only if seen examples may have been scored. It is NaN if their number is unknown.
SEEN = "seen"
COUNTS = (EXAMPLES, LEFT_OUT, SEEN)
FILE = f"{LEFT_OUT}.csv"


def is_count(score: str) -> bool:
    return score.count("/") == 1 and score.partition("/")[2] in COUNTS


def caveats(name: str, scores: Mapping[str, float | None]) -> list[str]:
    """Returns a few words for each reason why the scores of the set `name` are not plainly those of all of it."""
    left_out, seen = scores.get(f"{name}/{LEFT_OUT}"), scores.get(f"{name}/{SEEN}", 0)
    found = [f"{left_out:,.0f} left out"] if left_out else []
    if seen is None or math.isnan(seen):
        return [*found, "may count seen examples"]
    return [*found, f"counts {seen:,.0f} seen"] if seen else found


def notes(scores: Mapping[str, float | None]) -> list[str]:
    """Returns a sentence for each set or suite that has caveats."""
    names = [score.partition("/")[0] for score in scores if is_count(score)]
    found = []
    for name in dict.fromkeys(name for name in names if name.partition(".")[0] not in set(names) - {name}):
        left_out, seen = scores.get(f"{name}/{LEFT_OUT}"), scores.get(f"{name}/{SEEN}", 0)
        if left_out:
            found.append(f"'{name}' is scored without {left_out:,.0f} example(s) that the weights have seen.")
        if seen is None or math.isnan(seen):
            found.append(f"'{name}' may count seen examples, since a run behind these weights has no list of its own.")
        elif seen:
            found.append(f"'{name}' counts {seen:,.0f} example(s) that the weights have seen (Experiment.score_seen).")
    return found
