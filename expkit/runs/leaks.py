"""The warning that goes with a result whose evaluation set has copies of training examples."""

from collections.abc import Mapping

SCORE = "training_copies"
FILE = f"{SCORE}.csv"


def warning(name: str, count: float) -> str:
    return (
        f"{count:,.0f} example(s) of '{name}' are copies of training examples, which inflates its scores. The result's "
        f"{FILE} names them. To leave them out, set dataset.image_folder.drop_duplicates = True."
    )


def warnings(scores: Mapping[str, float]) -> list[str]:
    return [warning(name.rpartition("/")[0], scores[name]) for name in scores if name.endswith(f"/{SCORE}")]
