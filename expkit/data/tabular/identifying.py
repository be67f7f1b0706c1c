"""The identities of a table's rows. They come from parsed values, which saving or sorting a file leaves alone."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from expkit.data import chance, hashing
from expkit.data.identities import Identities
from expkit.data.tabular import columns
from expkit.data.tabular.numbers import Numbers
from expkit.data.tabular.text import plain
from expkit.errors import UsageError

_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?id|index|row|unnamed.*)|.*[a-z](Id|ID)")


def of_rows(inputs: Mapping[str, np.ndarray], ignored: Mapping[str, np.ndarray], labels: np.ndarray) -> Identities:
    """Identifies the rows of one stored split, from its columns by heading.

    Copies have equal `inputs`. Splits go by the `ignored` columns too, so that runs which ignore different columns hold
    out the same rows. A column that only numbers the rows counts for neither.
    """
    own = [heading for heading in inputs if not _IDENTIFIER.fullmatch(heading)] or list(inputs)
    kept = {heading: inputs[heading] for heading in own}
    kept |= {heading: values for heading, values in ignored.items() if not _IDENTIFIER.fullmatch(heading)}
    hashes = {heading: hashing.of_rows(kept[heading]) for heading in sorted(kept, key=plain)}
    keys, ties = hashing.mix(*hashes.values()), hashing.of_rows(labels)
    contents = keys if len(own) == len(kept) else hashing.mix(*(hashes[name] for name in hashes if name in own))
    found = Identities.of(contents, chance.bits_of_columns((inputs[heading] for heading in own), contents))
    return dataclasses.replace(
        found, places=hashing.mix(keys.sum(), hashing.numbered(keys, ties)), keys=keys, ties=ties
    )


def read_ignored(numbers: Numbers, headings: Sequence[str], missing: Collection[str]) -> dict[str, np.ndarray]:
    """Reads those of the columns that could be inputs. Others, such as dates, differ with how the file was saved."""
    sheet, found = numbers.sheet, dict[str, np.ndarray]()
    for heading in headings:
        with contextlib.suppress(UsageError):
            if kind := columns.infer_kind(sheet, heading, range(len(sheet.lines)), missing):
                own = dataclasses.replace(numbers, headings=[*numbers.headings, heading])
                found |= columns.read_values(sheet, [columns.Column(heading, heading, kind)], own)
    return found
