"""Cross-validation of each kind of data set."""

import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expkit import UsageError, data
from expkit.data.folds import assign, cross_validation
from expkit.experiments.medical.example import write_file
from tests.data import pictures


def held_out(source, folds=3, **options):
    """Returns each fold's rows, once it is clear that training takes exactly the others."""
    parts = [cross_validation(source, folds, fold, held_out=True, **options) for fold in range(folds)]
    whole = parts[0].info.examples + cross_validation(source, folds, 0, **options).info.examples
    for fold, part in enumerate(parts):
        assert sorted([*part.rows, *cross_validation(source, folds, fold, **options).rows]) == list(range(whole))
    assert sorted(row for part in parts for row in part.rows) == list(range(whole))
    return parts


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 3), min_size=5, max_size=60), st.integers(2, 5), st.integers(0, 9))
def test_without_groups_each_class_is_spread_as_evenly_as_it_can_be(labels, folds, seed):
    chosen = assign(range(len(labels)), labels, folds, seed)
    for kind in set(labels):
        assert np.ptp(np.bincount(chosen[np.equal(labels, kind)], minlength=folds)) <= 1
    assert len(set(chosen)) == folds


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 2)), min_size=1, max_size=60), st.randoms())
def test_a_group_is_in_one_fold_whatever_the_order(rows, shuffler):
    def by_group(rows):
        groups, labels = zip(*rows, strict=True)
        return set(zip(groups, assign(groups, labels, 3, 0).tolist(), strict=True))

    found = by_group(rows)
    assert len(found) == len(dict(rows))
    assert len({fold for _, fold in found}) == min(3, len(found))
    assert by_group(shuffler.sample(rows, len(rows))) == found


@pytest.mark.slow
def test_an_image_folder_is_divided_whole_and_its_test_split_is_left_alone(workdir):
    pictures.classes(workdir / "plain", lambda place: (4, 4), cat=6, dog=3)
    parts = held_out(lambda: data.image_folder("plain"))
    assert [collections.Counter(part.labels().tolist()) for part in parts] == [{0: 2, 1: 1}] * 3
    assert [part.rows.tolist() for part in held_out(lambda: data.image_folder("plain"), seed=1)] != [
        p.rows.tolist() for p in parts
    ]
    for split in ("train", "test"):
        pictures.classes(workdir / "split" / split, lambda place: (4, 4), cat=3, dog=3)
    names = [name for part in held_out(lambda: data.image_folder("split")) for name in part.example_names()]
    assert (len(names), {name.partition("/")[0] for name in names}) == (6, {"train"})


def sources(folder):
    patients, labels = np.arange(24) // 4, np.arange(24) // 4 % 2
    pictures.classes(folder / "photos", lambda place: (4, 4), all=24)
    paths = sorted(path.relative_to(folder) for path in folder.glob("photos/all/*"))
    rows = (f"{path},{label},p{patient}" for path, label, patient in zip(paths, labels, patients, strict=True))
    (folder / "table.csv").write_text("\n".join(["path,label,patient", *rows]))
    np.savez(folder / "a.npz", x_train=np.zeros([24, 4, 4], np.uint8), y_train=labels, patients_train=patients)
    for row, (patient, label) in enumerate(zip(patients, labels, strict=True)):
        scan = {"feature": np.zeros([4, 4, 1])}
        write_file(folder / f"scans/train/{patient}_patch_{row % 4}.hdf5", str(patient), scan, {"ill": label})
    return {
        "table": lambda: data.image_folder(folder / "table.csv"),
        "npz": lambda: data.npz(folder / "a.npz"),
        "hdf5": lambda: data.hdf5(folder / "scans"),
        "arrays": lambda: data.ArraySource({"label": labels, "patient": patients}, ["well", "ill"]),
    }


@pytest.mark.parametrize("kind", ["table", "npz", "hdf5", "arrays"])
def test_each_fold_has_whole_patients_and_one_of_each_class(workdir, kind):
    source = sources(workdir)[kind]
    for part in held_out(source):
        patients = collections.Counter(part.rows // 4)
        assert (list(patients.values()), sorted(patient % 2 for patient in patients)) == ([4, 4], [0, 1])
    with pytest.raises(UsageError, match="only 6 groups"):
        cross_validation(source, 7)


@pytest.mark.slow
def test_a_subset_keeps_its_groups_and_repeats_are_held_out_once(workdir):
    half = held_out(lambda: data.subset(sources(workdir)["table"], 0.75))
    assert sum(len(set(part.example_groups())) for part in half) == len({g for p in half for g in p.example_groups()})
    thrice = [
        cross_validation(lambda: data.hdf5(workdir / "scans", repeat=3), 3, held_out=own) for own in (True, False)
    ]
    assert [part.info.examples for part in thrice] == [8, 48]
