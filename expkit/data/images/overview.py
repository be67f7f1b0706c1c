"""Says in a few words what a split of images holds."""

from collections.abc import Sequence

import numpy as np

from expkit.data.images.catalog import Kind
from expkit.data.images.decoder import Decoder
from expkit.data.images.store import Store
from expkit.errors import UsageError

_SAMPLED = 16
_MOST_NAMED = 10


def sizes(facts: np.ndarray, decoder: Decoder) -> str:
    """Takes the `survey.FACTS` of the files."""
    known = facts[facts["height"] > 0]
    if not known.size:
        return ""
    areas = known["height"].astype(int) * known["width"]
    ends = dict.fromkeys(f"{one['height']}×{one['width']}" for one in known[[areas.argmin(), areas.argmax()]])
    read = " read as {}×{}".format(*decoder.size) if decoder.size else ""
    bits = f"{known['bits'].max()} bits" if decoder.stored_bands else "8 bits"
    return f"{' to '.join(ends)} pixels{read}, {decoder.channels} channel(s) of {bits}"


def sampled_values(store: Store, rows: np.ndarray) -> str:
    try:
        images = (store.one(row) for row in rows[:: -(-len(rows) // _SAMPLED) or 1].tolist())
        ends = [end for image in images for end in (image.min(), image.max())]
    except UsageError:  # It is reported if the run needs that image.
        return ""
    sample = " in a sample" if len(rows) > _SAMPLED else ""
    return f"values from {min(ends)} to {max(ends)}{sample}" if ends else ""


def labels(values: np.ndarray, names: Sequence[str], kind: Kind) -> str:
    if kind == "values":
        items = [f"{name} from {own.min():g} to {own.max():g}" for name, own in zip(names, values.T, strict=True)]
        return f"regression on {_abridged(items)}"
    counts = np.bincount(values, minlength=len(names)) if kind == "classes" else values.sum(axis=0).astype(int)
    title = f"{len(names):,} classes" if kind == "classes" else f"any of {len(names):,} labels"
    spread = f", of {counts.min():,} to {counts.max():,} images each" if len(names) > _MOST_NAMED else ""
    return f"{title}{spread}: {_abridged([f'{name} ({count:,})' for name, count in zip(names, counts, strict=True)])}"


def _abridged(items: list[str]) -> str:
    return ", ".join(items[:_MOST_NAMED]) + (", ..." if len(items) > _MOST_NAMED else "")
