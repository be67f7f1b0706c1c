"""Writes predictions a batch at a time, as a table or as arrays."""

import contextlib
import csv
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from expkit.data.tabular.numbers import is_number
from expkit.errors import RunError, UsageError
from expkit.prediction.inputs import Arrays, Kept
from expkit.statistics.head import Head
from expkit.storage.spreadsheet import as_text

Write = Callable[[range, Arrays], None]


@contextlib.contextmanager
def _table(file: Path, paths: Sequence[str] | None, class_names: Sequence[str], kept: Kept | None) -> Iterator[Write]:
    """Writes a classifier's class, score and probabilities, or else a column for each number in the outputs."""
    # Without the byte order mark, Excel garbles names that are not ASCII.
    with file.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as stream:
        writer = csv.writer(stream)

        def write(rows: range, outputs: Arrays) -> None:
            columns: dict[str, Sequence[object]]
            places = kept.places[rows.start : rows.stop] if kept else rows
            columns = {"path": [as_text(paths[row]) for row in rows]} if paths else {"index": places}
            columns |= as_columns(outputs, class_names)
            if kept:  # Last, so that the predictions have the same places whatever the input holds.
                columns["index"] = places
                for heading, cells in kept.columns.items():
                    while heading in columns:
                        heading = f"input_{heading}"
                    columns[heading] = [
                        own if is_number(own) else as_text(own) for own in cells[rows.start : rows.stop]
                    ]
            if rows.start == 0:
                writer.writerow(map(as_text, columns))
            writer.writerows(zip(*columns.values(), strict=True))

        yield write


def as_columns(outputs: Arrays, class_names: Sequence[str]) -> dict[str, Sequence[object]]:
    """Returns the columns of a table with a row for each example."""
    if "probabilities" in outputs and outputs["probabilities"].shape[1:] == (len(class_names),):
        return _classes(outputs, tuple(class_names))
    if "values" in outputs and outputs["values"].shape[1:] == (len(class_names),):
        return Head("values", tuple(class_names)).table(outputs["values"], None)
    return _numbers(outputs)


def _classes(outputs: Arrays, names: tuple[str, ...]) -> dict[str, Sequence[object]]:
    head, probabilities = Head("labels" if "present" in outputs else "class", names), outputs["probabilities"]
    if not np.isfinite(probabilities).all():  # Otherwise the first class would be reported.
        raise RunError("The model's probabilities are not finite. Choose a checkpoint from before it diverged.")
    decided = outputs.get(head.decision_output)  # A fitted threshold may overrule the most probable class.
    columns = head.table(probabilities, head.decide(probabilities) if decided is None else decided)
    return {name: list(map(as_text, own)) if isinstance(own, list) else own for name, own in columns.items()}


def _numbers(outputs: Arrays) -> dict[str, Sequence[object]]:
    columns: dict[str, Sequence[object]] = {}
    for name, values in sorted(outputs.items()):
        if values.ndim > 2 or values.dtype.kind not in "biufU":
            raise UsageError(f"The output {name!r} is no row of numbers, so it does not fit a table. Write an .npz.")
        if values.ndim == 1:
            columns[name] = list(map(as_text, values) if values.dtype.kind == "U" else values)
        else:
            columns |= {f"{name}_{place}": list(column) for place, column in enumerate(values.T)}
    return columns


@contextlib.contextmanager
def _archive(file: Path, paths: Sequence[str] | None, class_names: Sequence[str], kept: Kept | None) -> Iterator[Write]:
    """Writes every output, `paths` and `class_names`. A zip is written in sequence, so outputs are spooled first."""
    known = {name: np.array(values) for name, values in (("paths", paths), ("class_names", class_names)) if values}
    if kept:
        known |= {"index": np.array(kept.places)} | {f"input_{own}": np.array(v) for own, v in kept.columns.items()}
    spools: dict[str, IO[bytes]] = {}
    headers: dict[str, dict] = {}
    with contextlib.ExitStack() as stack:

        def write(rows: range, outputs: Arrays) -> None:
            for name, values in outputs.items():
                if name in known or values.dtype.hasobject:
                    raise UsageError(
                        f"The output {name!r} must hold numbers, and not be named {' or '.join(known) or 'paths'}."
                    )
                if name not in spools:
                    spools[name] = stack.enter_context(tempfile.TemporaryFile(dir=file.parent))
                elif headers[name]["shape"][1:] != values.shape[1:]:
                    raise UsageError(
                        f"The output {name!r} differs in shape between images. Predict on one size at a time."
                    )
                headers[name] = {
                    "descr": values.dtype.str,
                    "fortran_order": False,
                    "shape": (rows.stop, *values.shape[1:]),
                }
                spools[name].write(values.tobytes())

        yield write
        with zipfile.ZipFile(file, "w") as archive:
            for name in (*known, *spools):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    if name in known:
                        np.save(member, known[name])
                    else:
                        np.lib.format.write_array_header_1_0(member, headers[name])
                        spools[name].seek(0)
                        shutil.copyfileobj(spools[name], member)


WRITERS = {".csv": _table, ".npz": _archive}
