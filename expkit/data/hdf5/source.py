"""Folders with one HDF5 file per example, as PrognosAIs writes them."""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import tensorflow as tf

from expkit.data import census, holdout
from expkit.data.catalog import HeldOut
from expkit.data.faults import reading
from expkit.data.hdf5.files import INPUT, LABEL, opened
from expkit.data.hdf5.staging import stage
from expkit.data.hdf5.survey import SUFFIXES, Survey, survey
from expkit.data.identities import Identities
from expkit.data.indexed import IndexedSource
from expkit.data.parts import Selection
from expkit.data.source import DataInfo, Source, take_census
from expkit.data.splits import held_out, is_by_name, is_cross_validated, names_test
from expkit.errors import UsageError, suggest
from expkit.parameters import Operating, Range
from expkit.registry import register
from expkit.runtime import memory_limit
from expkit.storage import file_index

log = logging.getLogger(__name__)

_SPLITS = ("train", "validation", "test")
_HELD_OUT = "held_out"
_OVERHEAD = 1.05
# With cache='auto', caching stops when less memory than this is free, because the model and other workers keep
# allocating memory after caching has started.
_RESERVE_BYTES = 2**29


@register("dataset")
def hdf5(
    path: Path,
    split: str = "train",
    repeat: Annotated[int, Range(at_least=1, at_most=100_000)] = 1,
    separate: Sequence[str] = (),
    cache: Operating[bool | Literal["auto"]] = "auto",
    scratch: Operating[str | None] = None,
    validation_fraction: HeldOut | None = None,
) -> Source | Mapping[str, Source]:
    """A folder of HDF5 files for each split, with inputs under /feature and labels under /label.

    Each file holds one example. Its arrays become the float32 features `feature/<name>` and `label/<name>`, with their
    values unchanged. The features `file` and `subject` hold UTF-8 bytes padded with zeros. `DataInfo.facts` has the
    entries `labels`, which describes each label by name, and `class_weights`.

    Args:
        path: The folder that holds train/ and, optionally, validation/, test/ and class_weights.json.
        split: The name of a subfolder. For evaluation, 'held_out' gives whichever of validation and test exist. The
            validation split takes the name that it is bound to, and the test split is named 'test'.
        repeat: How many times each training example appears in an epoch.
        separate: The names of labels that are stacks of several labels. Each is split into `<name>_0`, `<name>_1` and
            so on.
        cache: Whether to keep examples in memory after their first read. 'auto' does so if all splits fit.
        scratch: A local folder to copy the files to and read them from. It may contain environment variables, as in
            '$TMPDIR'.
        validation_fraction: The fraction of the training subjects to hold out for validation. None means 0.2 for data
            that has test/ but no validation/ and is not cross-validated, and otherwise 0.
    """
    path, separate = Path(path), tuple(separate)
    if repeat > 1 and split != "train":
        raise UsageError(
            f"dataset.hdf5.repeat would count the examples of {split!r} {repeat} times. Set train/dataset.hdf5.repeat."
        )
    fraction = _validation_fraction(path, validation_fraction)
    surveys = _survey_splits(path, "train" if fraction and split == "validation" else split, separate)
    if cache == "auto" and _OVERHEAD * sum(found.size for found in surveys.values()) > memory_limit.available_bytes():
        log.info("%s does not fit in memory, so its files are read each time.", path)
        cache = False

    @functools.cache
    def stored(name: str) -> Hdf5Source:
        found = surveys[name]
        facts = {"labels": _label_facts(found, list(surveys.values())), "class_weights": _class_weights(path)}
        folder = found.folder if scratch is None else stage(found.folder, found.names, scratch)
        return Hdf5Source(found, folder, facts, repeat, separate, cache, names_test(name))

    is_held_out = None
    if fraction and split in ("train", "validation", _HELD_OUT):
        is_held_out = _hold_out(stored("train"), fraction, validation_fraction is not None or split == "validation")

    def source(name: str) -> Source:
        if is_held_out is None or name not in ("train", "validation"):
            return stored(name)
        return Selection(stored("train"), is_held_out == (name == "validation"))

    if split != _HELD_OUT:
        return source(split)
    for folder in sorted(path.glob("*/")):
        if folder.name not in _SPLITS and any(file.suffix.lower() in SUFFIXES for file in folder.glob("*")):
            log.warning("%s is not evaluated: the held-out splits are named validation and test.", folder)
    names = [name for name in _SPLITS[1:] if name in surveys or (name == "validation" and is_held_out is not None)]
    return held_out({name: source(name) for name in names})


def _hold_out(full: "Hdf5Source", fraction: float, is_required: bool) -> np.ndarray | None:
    """Returns which training examples are for validation, or None if there are too few."""
    with reading(full):
        homes = holdout.by_content(
            full.identities().units(), full.example_strata(), fraction, test=0, seed=0, every_stratum=True
        )
    if is_required and "validation" not in homes:
        raise UsageError(f"{Path(full.describe(0)).parent} has too few subjects in each class to hold any out.")
    return np.array(homes) == "validation" if "validation" in homes else None


def _validation_fraction(path: Path, chosen: float | None) -> float:
    train, validation, test = ((path / name).exists() for name in _SPLITS)
    if chosen and (validation or not train):
        raise UsageError(f"dataset.hdf5.validation_fraction needs a folder with train and without validation: {path}.")
    needs_one = train and test and not (validation or is_cross_validated() or is_by_name())
    return holdout.DEFAULT_VALIDATION * needs_one if chosen is None else chosen


class Hdf5Source(IndexedSource):
    """The files of one split, read from `folder`."""

    def __init__(
        self,
        found: Survey,
        folder: Path,
        facts: dict[str, Any],
        repeat: int,
        separate: tuple[str, ...],
        cache: bool | Literal["auto"],
        is_test: bool = False,
    ) -> None:
        self._found, self._folder, self._separate, self._cache = found, folder, separate, cache
        self._repeat = repeat
        self._kept: dict[int, dict[str, np.ndarray]] = {}
        self._texts = {"file": padded(found.names), "subject": padded(found.subjects)}
        shapes = {key: entry.shape for key, entry in found.schema.items() if key.startswith(INPUT)}
        shapes |= {key: tally.shape for key, tally in found.labels.items()}
        features = {key: tf.TensorSpec(shape, tf.float32) for key, shape in shapes.items()}
        features |= {key: tf.TensorSpec(rows.shape[1:], tf.uint8) for key, rows in self._texts.items()}
        fingerprint = hashlib.sha256(json.dumps([found.fingerprint, facts], sort_keys=True).encode()).hexdigest()
        self.info = DataInfo(len(found.names) * repeat, features, (), fingerprint[:16], is_test, facts)

    def describe(self, index: int) -> str:
        return str(self._folder / self._found.names[index % len(self._found.names)])

    def example_names(self) -> Sequence[str]:
        return list(self._found.names) * self._repeat

    def example_groups(self) -> Sequence[str]:
        return list(self._found.subjects) * self._repeat

    def example_strata(self) -> Sequence[Hashable]:
        """Returns the classes and survival events of each subject's first file. Masks do not count."""
        subjects, labels = self._found.subjects, self._found.labels
        keys = [key for key, tally in labels.items() if len(tally.shape) <= 1 and (tally.one_hot or tally.counts)]
        events = [key for key, tally in labels.items() if tally.times and not tally.one_hot]

        def stratum(index: int) -> Hashable:
            arrays = self._arrays(index) if keys or events else {}
            return tuple(
                arrays[key].ravel()[: 1 if key in events else None].tobytes() for key in sorted({*keys, *events})
            )

        firsts = {subject: index for index, subject in reversed(list(enumerate(subjects)))}
        strata = {subject: stratum(index) for subject, index in firsts.items()}
        return [strata[subject] for subject in subjects] * self._repeat

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        """Counts the classes of these files alone."""
        files, labels = np.unique(rows % len(self._found.names)).tolist(), {}
        for name, facts in self.info.facts["labels"].items():
            by_file, classes = self._found.labels[LABEL + name].by_file, facts["classes"]
            counts = classes and [sum(by_file[file].get(value, 0) for file in files) for value in classes]
            labels[name] = facts | {"counts": counts}
        return self.info.facts | {"labels": labels}

    def identities(self) -> Identities:
        files = len(self._found.names)
        key = self.checksum(), self.info.fingerprint
        found = census.remembered(key, lambda: take_census(self, files)).identities
        return found.grouped(self._found.subjects).select(np.arange(self.info.examples) % files)

    def checksum(self) -> str:
        return file_index.checksum(self._found.folder, self._found.names)

    def read(self, index: int) -> dict[str, np.ndarray]:
        index %= len(self._found.names)
        if (arrays := self._kept.get(index)) is None:
            arrays = self._arrays(index)
            if self._cache == "auto" and memory_limit.available_bytes() < _RESERVE_BYTES:
                self._cache = False
            if self._cache:
                self._kept[index] = arrays
        return arrays | {key: rows[index] for key, rows in self._texts.items()}

    def _arrays(self, index: int) -> dict[str, np.ndarray]:
        path, layout, schema = self._folder / self._found.names[index], self._found.layouts[index], self._found.schema
        with contextlib.ExitStack() as stack:
            if not (example := layout and layout.read(path, schema, is_copy=self._folder != self._found.folder)):
                example = file = stack.enter_context(opened(path))
                file.require(schema, self._found.first)
            return example.inputs() | {key: array for key, (array, _) in example.labels(self._separate).items()}


def text_of(row: np.ndarray) -> str:
    """Decodes an example's `file` or `subject` feature into a string."""
    return row.astype(np.uint8).tobytes().rstrip(b"\0").decode()


def padded(texts: Sequence[str]) -> np.ndarray:
    """Returns the texts as zero-padded uint8 [texts, bytes].

    String tensors cannot be copied to an accelerator or exchanged between workers.
    """
    return np.array([text.encode(errors="backslashreplace") for text in texts]).view(np.uint8).reshape(len(texts), -1)


def _survey_splits(path: Path, split: str, separate: tuple[str, ...]) -> dict[str, Survey]:
    if not path.is_dir():
        raise UsageError(f"dataset.hdf5.path: {path} is not a folder.")
    present = [
        name for name in dict.fromkeys((*_SPLITS, split)) if (path / name).exists() or (path / name).is_symlink()
    ]
    if split not in (*present, _HELD_OUT) or not present:
        nested = f" Did you mean {path / 'Samples'}?" if (path / "Samples").is_dir() else ""
        raise UsageError(f"{path} has no folder {'validation or test' if split == _HELD_OUT else split}.{nested}")
    surveys = {name: survey(path / name, separate) for name in present}
    for one, other in itertools.combinations(surveys.values(), 2):
        with opened(other.first) as file:
            file.require(one.schema, one.first)
        for alias in sorted(one.aliases.keys() & other.aliases.keys()):
            # Evaluation leaves out a subject that training has too, but only if the files agree on who it is.
            if len({found.subjects[found.aliases[alias]] for found in (one, other)}) > 1:
                files = " and ".join(str(found.folder / found.names[found.aliases[alias]]) for found in (one, other))
                raise UsageError(f"{files} are of the subject {alias!r} by one name, and not by their sample_name.")
    first = surveys[present[0]]
    labels = [key.removeprefix(LABEL) for key in first.schema if key.startswith(LABEL)]
    for name in separate:
        if name not in labels:
            raise UsageError(f"dataset.hdf5.separate: {first.first} has no /label/{name}.{suggest(name, labels)}")
    return surveys


def _label_facts(own: Survey, surveys: Sequence[Survey]) -> dict[str, Any]:
    """Describes each label. `classes` lists the classes of all splits, or is None; `counts` covers this split only."""
    facts = {}
    for key, tally in own.labels.items():
        tallies = [found.labels[key] for found in surveys]
        countable = all(other.counts is not None for other in tallies)
        classes = sorted({value for other in tallies for value in other.counts or ()}) if countable else None
        facts[key.removeprefix(LABEL)] = {
            "one_hot": tally.one_hot,
            "classes": classes,
            "counts": classes and [(tally.counts or collections.Counter())[value] for value in classes],
            "missing": tally.missing,
            "times": all(other.times for other in tallies),
        }
    return facts


def _class_weights(path: Path) -> dict[str, list[list[float]] | None]:
    """Returns the [class, weight] pairs of each column in class_weights.json, sorted by class."""
    file = path / "class_weights.json"
    if not file.exists():
        return {}
    try:
        columns = json.loads(file.read_text("utf-8-sig")).items()
    except (OSError, ValueError, AttributeError) as error:
        raise UsageError(f"{file} must hold a JSON object: {error}") from None
    weights: dict[str, list[list[float]] | None] = {}
    for column, entry in columns:
        try:
            pairs = None if entry is None else sorted([float(key), float(value)] for key, value in entry.items())
            if not all(0 <= weight < math.inf for _, weight in pairs or ()):
                raise ValueError
        except (ValueError, TypeError, AttributeError):
            raise UsageError(f'{file}: {column!r} must be null, or weights as in {{"0": 0.8, "1": 1.3}}.') from None
        weights[column] = pairs
    return weights
