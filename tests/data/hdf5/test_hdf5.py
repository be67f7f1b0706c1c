import json
import shutil
import types

import h5py
import numpy as np
import psutil
import pytest

from expkit import UsageError
from expkit.data import hdf5, reading
from expkit.data.hdf5.source import text_of
from expkit.data.parts import Selection
from expkit.experiments.medical.example import write_file
from expkit.runtime import memory_limit

IMAGE = np.ones((4, 4, 1), np.float16)


def write(root, split, subject, image=IMAGE, name=None, **labels):
    path = root / split / f"{name or subject}_patch_0.hdf5"
    write_file(path, subject, {"scan": image}, labels or {"grade": [0, 1]}, one_hot=["grade"])
    return path


@pytest.fixture
def root(tmp_path):
    for number, subject in enumerate(("a", "é")):
        write(tmp_path / "Samples", "train", subject, IMAGE * number)
    return tmp_path / "Samples"


def test_examples_come_by_name_whatever_their_type(root):
    write(root, "train", "b", np.full((4, 4, 1), 300, np.int16), grade=np.array([-1, -1], np.int8))
    source = hdf5(root, repeat=2)
    examples = [source.read(index) for index in range(source.info.examples)]
    assert [text_of(example["subject"]) for example in examples] == ["a", "b", "é"] * 2
    assert source.load(1)["feature/scan"][0, 0, 0] == 300
    facts = source.info.facts["labels"]["grade"]
    assert (facts["classes"], facts["counts"], facts["missing"]) == ([0, 1], [0, 2], True)


@pytest.mark.parametrize("storage", ["plain", ">i2", "bool", "compressed", "user block", "linked", "rewritten"])
def test_an_array_is_read_rightly_however_it_is_stored(tmp_path, storage):
    values = (np.arange(24).reshape(2, 3, 4) % 5).astype(storage if storage in (">i2", "bool") else "f4")
    (path := tmp_path / "train/a.hdf5").parent.mkdir()

    def write(order):
        with h5py.File(path, "w", userblock_size=512 if storage == "user block" else 0) as file:
            for name in order:
                file.create_dataset(
                    name, data=values if "x" in name else 0 * values, compression=9 * (storage == "compressed") or None
                )
            if storage == "linked":
                with h5py.File(tmp_path / "other.hdf5", "w") as other:
                    other["x"] = values
                file["feature/x"][...] = 0
                del file["feature/x"]
                file["feature/x"] = h5py.ExternalLink(tmp_path / "other.hdf5", "x")

    write(["feature/x", "label/y"])
    source = hdf5(tmp_path, cache=False)
    if storage == "rewritten":
        write(["label/y", "feature/x"])
    np.testing.assert_array_equal(source.read(0)["feature/x"], values)
    assert bool(source._found.layouts[0]) == (storage in ("plain", ">i2", "bool", "rewritten"))


@pytest.mark.slow
def test_validation_and_test_are_optional(root):
    def held_out():
        return {name: source.example_groups()[0] for name, source in hdf5(root, "held_out").items()}

    assert held_out() == {}
    write(root, "test", "t")
    (trained,) = hdf5(root).example_groups()
    assert held_out() == {"": ({"a", "é"} - {trained}).pop(), "test": "t"}
    assert hdf5(root, validation_fraction=0).info.examples == 2
    write(root, "validation", "v")
    assert held_out() == {"": "v", "test": "t"}
    with pytest.raises(UsageError, match="Set train/dataset"):
        hdf5(root, "held_out", repeat=2)


def test_the_class_counts_of_a_fold_are_those_of_its_own_files(root):
    write(root, "train", "b", IMAGE * 2, grade=[1, 0])
    whole = hdf5(root, repeat=2)
    for subjects, counts in (("ab", [1, 1]), ("aé", [0, 2]), ("b", [1, 0])):
        fold = Selection(whole, np.isin(whole.example_groups(), list(subjects)))
        assert fold.info.facts["labels"]["grade"]["counts"] == counts


def truncate(path):
    path.write_bytes(path.read_bytes()[:-10])


FAULTS = {
    r"test/a_patch.* are of the subject 'a' by one name": lambda root: write(root, "test", "b", name="a"),
    r"b_patch_0.hdf5: /feature/scan is of shape \[4, 3, 1\]": lambda root: write(root, "train", "b", IMAGE[:, :3]),
    r"test/b_patch_0.hdf5: /label/age .* absent": lambda root: write(root, "test", "b", grade=[0, 1], age=3),
    r"b_patch_0.hdf5: /label/grade is marked one-hot": lambda root: write(root, "train", "b", grade=[1, 1]),
    r"b_patch_0.hdf5: /label/grade holds NaN": lambda root: write(root, "train", "b", grade=[np.nan, 1]),
    r"b_patch_0.hdf5 is truncated": lambda root: truncate(write(root, "train", "b")),
    r"validation has no .hdf5 files": lambda root: (root / "validation").mkdir(),
    r"has no folder train": lambda root: shutil.rmtree(root / "train"),
    r"class_weights.json: 'grade' must": lambda root: (root / "class_weights.json").write_text('{"grade": [1]}'),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_name_the_file_and_the_key(root, message):
    FAULTS[message](root)
    with pytest.raises(UsageError, match=message):
        hdf5(root)


def test_an_input_that_is_not_finite_stops_the_pipeline(root):
    write(root, "train", "b", IMAGE * np.inf)
    source = hdf5(root)
    with pytest.raises(UsageError, match=r"b_patch_0\.hdf5: /feature/scan holds NaN"), reading(source):
        list(source.load_batches(source.ordered(3, 3), 3))


def test_stacked_labels_are_separated(tmp_path):
    write(tmp_path, "train", "a", grade=[[0, 1], [-1, -1]], pair=[4, 7])
    example = hdf5(tmp_path, separate=["pair"]).read(0)
    labels = {key[6:]: value.tolist() for key, value in example.items() if key.startswith("label/")}
    assert labels == {"grade_0": [0, 1], "grade_1": [-1, -1], "pair_0": 4, "pair_1": 7}


def test_the_fingerprint_follows_the_content(root):
    first = hdf5(root).info.fingerprint
    assert hdf5(shutil.copytree(root, root.with_name("moved"))).info.fingerprint == first
    write(root, "train", "a", IMAGE * 5)
    second = hdf5(root).info.fingerprint
    (root / "class_weights.json").write_text(json.dumps({"grade": {"0": 1, "1": 2}}))
    assert len({first, second, hdf5(root).info.fingerprint}) == 3


@pytest.mark.parametrize(("cache", "free", "kept"), [("auto", 2**40, True), ("auto", 9, False), (False, 2**40, False)])
def test_examples_are_kept_if_they_fit(root, monkeypatch, cache, free, kept):
    monkeypatch.setattr(memory_limit, "available_bytes", lambda: free)
    source = hdf5(root, cache=cache)
    source.read(0)
    write(root, "train", "a", IMAGE * 5)
    assert source.read(0)["feature/scan"].max() == (0 if kept else 5)


def test_staged_copies_are_read_and_never_stale(root, tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="variables"):
        hdf5(root, scratch="$EXPKIT_SCRATCH")
    monkeypatch.setenv("EXPKIT_SCRATCH", str(tmp_path / "scratch"))
    assert hdf5(root, scratch="$EXPKIT_SCRATCH").info == hdf5(root).info
    write(root, "train", "a", IMAGE * 5)
    source = hdf5(root, scratch="$EXPKIT_SCRATCH")
    shutil.rmtree(root)
    assert source.read(0)["feature/scan"].max() == 5


@pytest.mark.parametrize(
    ("files", "variables", "expected"),
    [
        ({}, {}, 2**33),
        ({}, {"SLURM_MEM_PER_NODE": "0"}, 2**33),
        ({}, {"SLURM_MEM_PER_NODE": "100"}, 99 * 2**20),
        ({}, {"SLURM_MEM_PER_CPU": "10", "SLURM_CPUS_ON_NODE": "4", "SLURM_NTASKS_PER_NODE": "2"}, 19 * 2**20),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                "sys/fs/cgroup/job/step/memory.max": "max",
                "sys/fs/cgroup/job/memory.max": "1000",
                "sys/fs/cgroup/job/memory.current": "700",
                "sys/fs/cgroup/job/memory.stat": "inactive_file 50\nactive_file 5",
            },
            {},
            355,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/other\n2:memory:/job",
                "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1000",
                "sys/fs/cgroup/memory/job/memory.usage_in_bytes": "400",
            },
            {},
            600,
        ),
    ],
)
def test_the_tightest_memory_limit_counts(tmp_path, monkeypatch, files, variables, expected):
    monkeypatch.setattr(memory_limit.os, "environ", variables)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=2**33))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: types.SimpleNamespace(rss=2**20))
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit.available_bytes(tmp_path) == expected
