"""Draws a confusion matrix."""

import collections
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

MOST_CLASSES = 25
_LONGEST_NAME = 28

# The number of examples for each (label, prediction). A prediction of -1 means that there was no valid one.
Pairs = Mapping[tuple[int, int], int]


def draw(pairs: Pairs, class_names: Sequence[str]) -> bytes:
    """Returns a PNG with a row for each label. Cells hold counts and are shaded by their share of the row."""
    # Matplotlib is imported here because that takes a second. pyplot is avoided because it would affect a notebook's
    # own figures.
    from matplotlib import style
    from matplotlib.figure import Figure

    counts, shown = condense(pairs, len(class_names))
    names, fonts = _legible([class_names[index] for index in shown])
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    title = f"{sum(pairs.values()):,} examples"
    if len(shown) < len(class_names):
        title += f"; the {len(shown)} most confused of {len(class_names):,} classes"
    cell = max(0.36, 0.085 * len(str(counts.max())) + 0.08)
    side = max(2.5, cell * counts.shape[1])

    with style.context("default"):
        figure = Figure(figsize=(side, side))
        axes = figure.add_axes((0, 0, 1, 1))
        picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        text: dict[str, Any] = {"parse_math": False, "fontsize": 9, "fontfamily": fonts}
        columns = [*names, "(other)"][: counts.shape[1]]
        slant: dict[str, Any] = (
            {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, columns)) > 3 else {}
        )
        axes.set_xticks(range(len(columns)), columns, **text, **slant)
        axes.set_yticks(range(len(names)), names, **text)
        axes.set(xlabel="Prediction", ylabel="Label", title=title)
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=8, color=colour)
        figure.colorbar(picture, axes.inset_axes((1 + 0.15 / side, 0, 0.15 / side, 1)), label="Share of the row")
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110, bbox_inches="tight")
    return png.getvalue()


def condense(pairs: Pairs, classes: int) -> tuple[np.ndarray, list[int]]:
    """Returns the matrix to draw and the indices of its classes.

    If there are more than `MOST_CLASSES`, the classes in the most frequent confusions are kept. Predictions of any
    other class go in an extra column, so each row still adds up to its class's support.
    """
    errors = collections.Counter({pair: count for pair, count in sorted(pairs.items()) if pair[0] != pair[1]})
    confused = [index for pair, _ in errors.most_common() for index in pair if index >= 0]
    candidates = dict.fromkeys([*confused, *sorted(label for label, _ in pairs), *range(classes)])
    shown = sorted(list(candidates)[:MOST_CLASSES])
    places = {index: place for place, index in enumerate(shown)}
    counts = np.zeros((len(shown), len(shown) + 1), np.int64)
    for (label, guess), count in pairs.items():
        if label in places:
            counts[places[label], places.get(guess, -1)] += count
    return (counts if counts[:, -1].any() else counts[:, :-1]), shown


def _legible(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the names shortened for drawing, and installed fonts that cover them. Other characters are escaped."""
    from matplotlib import font_manager

    half = _LONGEST_NAME // 2
    names = [name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}" for name in names]
    installed = {
        font.name for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight == 400
    }
    lacking = set("".join(names))
    fonts: list[str] = []
    # Two kinds of font are skipped: "Last Resort" has a placeholder for every character, and the "cm" fonts map code
    # points to unrelated symbols.
    for family in ["DejaVu Sans", *sorted(name for name in installed if not name.startswith(("Last Resort", "cm")))]:
        known = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family]))).get_charmap()
        found = {character for character in lacking if ord(character) in known}
        if found or not fonts:
            fonts.append(family)
        if not (lacking := lacking - found):
            break
    escapes = {ord(character): ascii(character)[1:-1] for character in lacking}
    return [name.translate(escapes) for name in names], fonts
