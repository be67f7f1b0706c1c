"""`dataset.nifti`: divides the cases into splits, and describes them."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from expkit.data.catalog import Catalog, Files, HeldOut
from expkit.data.hdf5.files import LABEL, MISSING
from expkit.data.hdf5.source import padded
from expkit.data.identities import Identities
from expkit.data.indexed import IndexedSource
from expkit.data.scans import finder, formats, survey, tables
from expkit.data.scans import labels as table_labels
from expkit.data.scans.cases import Collection
from expkit.data.scans.prepared import Scan
from expkit.data.scans.structures import Structures
from expkit.data.scans.subjects import Roles
from expkit.data.source import DataInfo, Source
from expkit.data.splits import held_out
from expkit.errors import UsageError
from expkit.parameters import NonNegativeInt, Operating
from expkit.registry import register

log = logging.getLogger(__name__)

FEATURE, FACTS = "scan", "scans"


@register("dataset")
def nifti(
    path: Path,
    split: str = "train",
    channels: Sequence[str] | None = None,
    mask: str | None = None,
    label_table: Path | None = None,
    labels: Sequence[str] | None = None,
    validation_fraction: HeldOut | None = None,
    test_fraction: HeldOut = 0.0,
    split_seed: NonNegativeInt = 0,
    structures: Mapping[str, NonNegativeInt] | None = None,
    missing: Sequence[str] | None = None,
    encoding: Operating[str | None] = None,
) -> Source | Mapping[str, Source]:
    """Scans with masks for `task.segment`, or with classes, numbers and survival for `task.medical`.

    It reads NIfTI, NRRD, MetaImage, DICOM series and nnU-Net's 2D pictures.
    An example refers to its files through the feature `scan`. The task chooses a grid for them from the training
    split's `DataInfo.facts['scans']`, and then reads them. Each label is the feature `label/<name>`, which is NaN where
    it is missing. A survival label is (event, time), with -1 for a missing part.

    Args:
        path: A folder with imagesTr and labelsTr, a folder with a folder for each subject, or a table of paths.
        split: 'train', 'validation', 'test' or 'all'. For evaluation, 'held_out' gives whichever of validation and a
            labelled test split exist. The former takes the name that it is bound to, and the latter is named 'test'.
        channels: The files of a subject, or the columns of a table, that are the model's input, such as
            ['T1', 'FLAIR']. The default is all but the mask, in alphabetical order.
        mask: The file or column that is the mask, or '' for none. By default its name says so, as 'mask' and 'seg' do.
        label_table: A table with a row of labels for each case. The default is the one among the subjects' folders.
        labels: The columns to learn. The default is all that have no other role. With [], no table is looked for.
        validation_fraction: The share of the training cases to hold out. The default is 0.2 if there is no validation
            split, and 0 in a cross-validation.
        test_fraction: The share of the training cases to hold out as a test split.
        split_seed: The seed that assigns cases to splits. `Experiment.seed` does not affect them.
        structures: The value that each structure has in the masks, as in {'liver': 1, 'ignore': 255}. It replaces the
            labels of dataset.json.
        missing: What marks a missing label, besides an empty cell and NA. None takes -1 for one among class numbers.
        encoding: The code page, such as 'cp1252', of tables that are neither UTF-8 nor UTF-16.
    """
    seeks_table = labels is None or bool(labels)
    collection, table = finder.find(
        Path(path), Roles(channels, mask), label_table, seeks_table, structures is None, encoding
    )
    if structures is not None:
        declared = Structures.declared(structures, None, "dataset.nifti.structures")
        collection = dataclasses.replace(collection, structures=declared)
    cases, read_labels = collection.cases, {}
    if table:
        headings = tables.label_columns(table, names_rows=table.file != Path(path))
        if labels is not None:
            headings = [table.require(heading, "dataset.nifti.labels") for heading in labels]
        try:
            read_labels = table_labels.read(table, headings, [case.row or 0 for case in cases], missing)
        except UsageError as fault:
            if labels or label_table:
                raise
            collection = finder.without_labels(collection, fault)
    elif labels:
        absent = f"dataset.nifti.labels needs a table, and {path} has none. Set dataset.nifti.label_table."
        raise UsageError(collection.table_fault or absent)
    pool = Pool(collection, survey.measure_all(cases), read_labels)
    if split == "all":
        return ScanSource(pool, range(len(cases)), any(case.split == "test" for case in cases))

    def units() -> np.ndarray:
        return pool.identities([place for place, case in enumerate(cases) if case.split == "train"]).units()

    divided = pool.catalog().divided(validation_fraction, test_fraction, split_seed, "dataset.nifti", units)
    places = {case.name: place for place, case in enumerate(cases)}
    wanted = [name for name in (("validation", "test") if split == "held_out" else (split,)) if name in divided]
    if (
        split == "held_out"
        and "test" in wanted
        and not pool.has_truth([places[case] for case in divided["test"].paths])
    ):
        log.info("The test split of %s has no masks or labels, so it is not evaluated.", path)
        wanted.remove("test")
    if not wanted:
        raise UsageError(f"{path} has no split {split!r}. It has {', '.join(divided)}, which together are 'all'.")
    sources: dict[str, Source] = {
        name: ScanSource(pool, [places[case] for case in divided[name].paths], name == "test") for name in wanted
    }
    return held_out(sources) if split == "held_out" else sources[split]


@dataclasses.dataclass(frozen=True)
class Pool:
    """All cases of a data set, with their measures and labels in the same order."""

    collection: Collection
    measures: list[survey.Measures]
    labels: dict[str, table_labels.Label]

    def strata(self) -> list[str]:
        """Splits spread the first label evenly."""
        first = next(iter(self.labels.values()), None)
        return list(map(str, first.strata())) if first else [""] * len(self.measures)

    def catalog(self) -> Catalog:
        cases = self.collection.cases
        files = Files([case.name for case in cases], self.strata(), [case.group or case.name for case in cases])
        names = dict.fromkeys(case.split for case in cases)
        rows = {name: [at for at, case in enumerate(cases) if case.split == name] for name in names}
        # A test split often has no labels.
        selected = {name: files.select(own) for name, own in rows.items()}
        if "test" in selected:
            selected["test"] = Files(selected["test"].paths)
        return Catalog(self.collection.root, selected)

    def has_truth(self, places: Sequence[int]) -> bool:
        has_label = any(not label.is_missing[list(places)].all() for label in self.labels.values())
        return has_label or any(self.collection.cases[place].mask for place in places)

    def identities(self, places: Sequence[int]) -> Identities:
        """A case's name is no group here, since unrelated data sets number their cases alike."""
        contents = np.array([self.measures[place].pixels for place in places], np.uint64)
        return Identities.of(contents).grouped(self.collection.cases[place].group for place in places)

    def channels(self) -> list[str]:
        """Names the channels, which outnumber the files if one is 4D."""
        declared, count = self.collection.channels, len(self.measures[0].lowest)
        if len(declared) == count:
            return list(declared)
        if declared and self.collection.layout in ("decathlon", "nnunet"):
            first = self.collection.cases[0].images[0]
            raise UsageError(f"dataset.json declares the channels {', '.join(declared)}, and {first} gives {count}.")
        return [f"{'+'.join(declared) or 'channel'}_{place}" for place in range(count)]

    @functools.cached_property
    def structures(self) -> Structures:
        masks = {
            case.mask: own.labels for case, own in zip(self.collection.cases, self.measures, strict=True) if case.mask
        }
        return Structures.of_masks(self.collection.structures, masks)

    def are_pictures(self) -> bool:
        kinds = {formats.is_picture(case.images[0]): case.images[0] for case in self.collection.cases}
        if len(kinds) > 1:
            raise UsageError(f"{kinds[True]} is a picture without a spacing, unlike {kinds[False]}. Convert one kind.")
        return True in kinds


class ScanSource(IndexedSource):
    """The cases of `pool` at `places`."""

    def __init__(self, pool: Pool, places: Sequence[int], is_test: bool) -> None:
        self._pool, self._places = pool, np.array(places)
        self._cases = [pool.collection.cases[place] for place in places]
        self._measures = [pool.measures[place] for place in places]
        self._texts = {"file": padded(self.example_names()), "subject": padded(self.example_names())}
        self._labels = {LABEL + name: label.values[self._places] for name, label in pool.labels.items()}
        features = {
            key: tf.TensorSpec(rows.shape[1:], rows.dtype) for key, rows in (self._labels | self._texts).items()
        }
        facts = self.facts_for(np.arange(len(places)))
        content = [self.example_names(), [m.digest for m in self._measures], self.example_groups()]
        labels = {LABEL + name: label.marked[self._places].tolist() for name, label in pool.labels.items()}
        names = {name: label.names for name, label in pool.labels.items()}
        meaning = [facts[FACTS]["channels"], facts[FACTS]["structures"], labels, names]
        meaning += [[key, own] for key, own in pool.structures.facts().items() if key != "structures"]
        meaning += [["unplaced", own.digest] for own in self._measures if not own.is_placed]
        minus_ones = {key: np.flatnonzero(own == MISSING) for key, own in self._labels.items() if own.ndim == 1}
        meaning += [["minus one", key, rows.tolist()] for key, rows in minus_ones.items() if rows.size]
        fingerprint = hashlib.sha256(json.dumps([content, meaning], sort_keys=True).encode()).hexdigest()[:16]
        features[FEATURE] = tf.TensorSpec([], tf.string)
        self.info = DataInfo(len(places), features, fingerprint=fingerprint, is_test=is_test, facts=facts)

    def read(self, index: int) -> dict[str, Any]:
        case = self._cases[index]
        images, mask = [file.absolute() for file in case.images], case.mask and case.mask.absolute()
        structures = self._pool.structures
        scan = Scan(case.name, images, mask, self._measures[index].digest, structures.ignore, structures.merged_into)
        return {FEATURE: scan.encode(), **{key: rows[index] for key, rows in (self._labels | self._texts).items()}}

    def describe(self, index: int) -> str:
        return str(self._cases[index].images[0])

    def example_names(self) -> list[str]:
        return [case.name for case in self._cases]

    def example_groups(self) -> list[str]:
        return [case.group or case.name for case in self._cases]

    def example_strata(self) -> Sequence[Hashable]:
        strata = self._pool.strata()
        return [strata[place] for place in self._places]

    def facts_for(self, rows: np.ndarray) -> dict[str, Any]:
        pool, channels = self._pool, self._pool.channels()
        is_nnunet = pool.collection.layout == "nnunet" and bool(pool.collection.channels)
        scans = {
            "layout": pool.collection.layout,
            "files": list(pool.collection.channels),
            "channels": channels,
            "are_pictures": pool.are_pictures(),
            **pool.structures.facts(),
            **({"table_fault": pool.collection.table_fault} if pool.collection.table_fault else {}),
            "without_mask": next((self._cases[row].name for row in rows if not self._cases[row].mask), None),
            **survey.summary([self._measures[row] for row in rows], channels, is_nnunet),
        }
        labels = {name: label.facts(self._places[rows].tolist()) for name, label in pool.labels.items()}
        return {FACTS: scans, "labels": labels, "class_weights": {}}

    def overview(self, rows: np.ndarray | None) -> str:
        measures = self._measures if rows is None else [self._measures[row] for row in rows]

        def span(values: np.ndarray) -> str:
            ends = ("×".join(f"{size:.3g}" for size in end) for end in (values.min(axis=0), values.max(axis=0)))
            return " to ".join(dict.fromkeys(ends))

        shapes, spacings = np.array([m.shape for m in measures]), np.array([m.spacing for m in measures])
        channels = ", ".join(self._pool.channels())
        return f"{len(measures):,} scans ({channels}) of {span(shapes)} voxels, at {span(spacings)} mm"

    def identities(self) -> Identities:
        return self._pool.identities(self._places.tolist())


def mismatch(own: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """Says how the `DataInfo.facts` of two sets of scans mean different things, if they do."""
    channels = [[name.casefold() for name in facts[FACTS]["channels"]] for facts in (own, other)]
    if len(channels[0]) != len(channels[1]) or (len(channels[0]) > 1 and channels[0] != channels[1]):
        return f"the channels {channels[0]} and {channels[1]}"
    theirs = dict(other[FACTS]["structures"])
    for value, name in own[FACTS]["structures"]:
        names = {name.casefold(), theirs.get(value, name).casefold()} - {str(value)}
        if len(names) > 1:
            return f"{name!r} and {theirs[value]!r} as the label {value}"
    regions = [facts[FACTS].get("regions") for facts in (own, other)]
    if all(regions) and json.dumps(regions[0]) != json.dumps(regions[1]):
        return f"the regions {regions[0]} and {regions[1]}"
    for name in own["labels"].keys() & other["labels"].keys():
        classes = [facts["labels"][name]["names"] for facts in (own, other)]
        if classes[0] != classes[1]:
            return f"the classes {classes[0]} and {classes[1]} of {name!r}"
    return None
