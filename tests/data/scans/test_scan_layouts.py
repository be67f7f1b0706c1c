import ast
import shutil

import numpy as np
import pytest

from expkit import UsageError, data
from expkit.data.scans import finder, source
from expkit.data.scans.grid import Grid
from expkit.data.scans.prepared import Scan, prepared
from expkit.experiments.medical.whole_scans import WholeScans
from tests.data.scans import files

NAMES = ["007", "008", "009", "010"]


def everything(path, **settings):
    return data.nifti(path, "all", **settings)


def facts(path, **settings):
    return everything(path, **settings).info.facts["scans"]


def file_names(found, index=0):
    scan = Scan.decode(found.read(index)["scan"])
    return [file.name for file in (*scan.images, scan.mask) if file]


def test_the_decathlon_with_clutter_and_a_gap_in_the_labels(tmp_path):
    labels = {"0": "background", "1": "liver", "4": "tumour"}
    root = files.challenge(tmp_path, {"modality": {"0": "CT"}, "labels": labels}, values=(1, 4))
    (root / "imagesTr/._c0.nii.gz").write_bytes(b"\0\5\26\7")
    files.save(root / "imagesTs/unlabelled.nii.gz", files.image())
    assert everything(root).example_names() == ["c0", "c1", "c2", "c3", "c4"]
    assert facts(root)["structures"] == [[1, "liver"], [4, "tumour"]]
    assert facts(root)["intensities"][0]["is_ct"]


def test_nnunet_with_two_channels_and_a_labelled_test_set(tmp_path):
    described = {"channel_names": {"1": "ADC", "0": "T2"}, "labels": {"background": 0, "TZ": 2, "PZ": 1}}
    root = files.challenge(tmp_path, described, ("_0000", "_0001"))
    for name in ("imagesTs/t_0000", "imagesTs/t_0001", "labelsTs/t"):
        files.save(root / f"{name}.nii.gz", files.mask())
    assert file_names(everything(root)) == ["c0_0000.nii.gz", "c0_0001.nii.gz", "c0.nii.gz"]
    assert (facts(root)["channels"], facts(root)["structures"]) == (["T2", "ADC"], [[1, "PZ"], [2, "TZ"]])
    assert {name: own.info.examples for name, own in data.nifti(root, "held_out").items()} == {"": 1, "test": 1}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: (root / "labelsTr/c1.nii.gz").unlink(), r"c1_0000\.nii\.gz has no mask"),
        (lambda root: (root / "imagesTr/c1_0001.nii.gz").unlink(), "lacks c1_0001"),
        (lambda root: files.save(root / "labelsTr/c9.nii.gz", files.mask()), r"c9\.nii\.gz has no image"),
        (lambda root: files.save(root / "labelsTr/c1.nii", files.mask()), "are the same scan"),
        (lambda root: files.save(root / "labelsTr/c1.nii.gz", files.mask(values=[7])), r"c1\.nii\.gz has the label 7"),
        (lambda root: files.save(root / "imagesTr/c2_0001.nii.gz", files.image(0, (3, 3, 3))), "c2_0001.*the shape"),
        (lambda root: (root / "dataset.json").write_text('{"labels": {,}'), "dataset.json cannot be read.*line 1"),
        (lambda root: (root / "dataset.json").write_text('{"labels": {"a": 1, "ignore": 1}}'), "'ignore' must"),
        (lambda root: (root / "dataset.json").write_text('{"labels": {"a": [1, 2]}}'), "needs a regions_class_order"),
        (lambda root: (root / "dataset.json").write_text('{"labels": ["a"]}'), "where labels belong"),
        (lambda root: (root / "dataset.json").write_text('{"channel_names": {"0": "CT"}}'), "declares the channels"),
    ],
)
def test_a_faulty_challenge_is_refused(tmp_path, spoil, message):
    spoil(files.challenge(tmp_path, {"labels": {"background": 0, "a": 1, "b": 2}}, ("_0000", "_0001")))
    with pytest.raises(UsageError, match=message):
        everything(tmp_path)


def test_subject_folders_with_a_label_table_from_a_spreadsheet(tmp_path):
    root = files.subjects(tmp_path, NAMES)
    rows = [
        "Sample;Grade;Age;OS event;OS time",
        "10;low;61,5;yes;12",
        "7;high;NA;no;30,5",
        "8;-1;40;yes;",
        "9;low;3;no;1",
    ]
    (root / "labels.csv").write_text("\r\n".join(rows), "utf-8-sig")
    found = everything(root)
    assert file_names(found) == ["FLAIR.nii.gz", "T1.nii.gz", "mask.nii.gz"]
    read = {key: [found.read(row)[f"label/{key}"].tolist() for row in range(4)] for key in ("Grade", "Age", "OS")}
    survival = [[0, 30.5], [1, -1], [0, 1], [1, 12]]
    np.testing.assert_equal(read, {"Grade": [0, np.nan, 1, 1], "Age": [np.nan, 40, 3, 61.5], "OS": survival})
    assert found.info.facts["labels"]["Grade"]["names"] == ["high", "low"]
    assert list(everything(root, labels=["grade"]).info.facts["labels"]) == ["Grade"]


def test_files_named_after_their_subject_and_a_choice_of_channels(tmp_path):
    root = files.subjects(tmp_path, ["P1", "P2"], ("{}_t1", "{}_t2", "{}_seg"))
    assert facts(root)["channels"] == ["t1", "t2"]
    assert file_names(everything(root, channels=["T2"]), 1) == ["P2_t2.nii.gz", "P2_seg.nii.gz"]
    (root / "P2/P2_t1.nii.gz").unlink()
    with pytest.raises(UsageError, match=r"P2 has the scans t2, and .*P1 has t1, t2"):
        everything(root)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["007,1", "008,0", "009,1"], "no row for '010'"),
        (["007,1", "008,0", "009,1", "010,0", "007,0"], "line 6 repeats the subject '007'"),
        (["007,1", "008,0", "009,one", "010,0"], r"line 4.*Correct it\.$"),
        (["007,a", "008,a.", "009,b", "010,b"], "line 3 spells the class 'a'"),
        (["007,a", "008,\uff41", "009,b", "010,b"], "line 3 spells the class 'a'"),
        (["007,a", "008,A", "009,b", "010,b"], "line 3 spells the class 'a'"),
    ],
)
def test_a_faulty_label_table_is_refused(tmp_path, rows, message):
    (files.subjects(tmp_path, NAMES, ["T1"]) / "labels.csv").write_text("\n".join(["subject,y", *rows]))
    with pytest.raises(UsageError, match=message):
        everything(tmp_path)


def test_a_table_of_paths_keeps_a_patient_in_one_split(tmp_path):
    files.subjects(tmp_path, [f"v{number}" for number in range(10)])
    rows = [f"p{number // 2},v{number}\\T1.nii.gz,v{number}/mask.nii.gz" for number in range(10)]
    (table := tmp_path / "cases.csv").write_text("\n".join(["Patient,T1,Mask", *rows]))
    train, validation = (data.nifti(table, split) for split in ("train", "validation"))
    assert sorted(train.example_names() + validation.example_names()) == [f"v{number}" for number in range(10)]
    assert len(set(validation.example_groups()) - set(train.example_groups())) == 1 == validation.info.examples / 2
    shutil.rmtree(tmp_path / "v3")
    with pytest.raises(UsageError, match="line 5: 'T1'"):
        everything(table)


def test_the_facts_of_a_fold_come_from_its_own_cases(tmp_path):
    for number, thickness in enumerate([4, 5, 6, 7, 1]):
        spacing = (0.5, 0.5, thickness)
        values = np.where(files.mask() > 0, 100 * number, -1000).astype(np.int16)
        files.save(tmp_path / f"imagesTr/c{number}.nii", values, spacing=spacing)
        files.save(tmp_path / f"labelsTr/c{number}.nii", files.mask(), spacing=spacing)
    own = everything(tmp_path).facts_for(np.arange(4))["scans"]
    assert own["spacing"] == [0.5, 0.5, 4.3]  # The 10th percentile of 4, 5, 6 and 7.
    assert own["intensities"] == [{"is_ct": True, "low": 0, "high": 300, "mean": 150, "deviation": 111.803}]


def test_the_fingerprint_follows_contents_and_not_the_folder(tmp_path):
    before = everything(files.challenge(tmp_path / "a")).info.fingerprint
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert everything(tmp_path / "b").info.fingerprint == before
    files.save(tmp_path / "b/labelsTr/c3.nii.gz", files.mask(values=(2, 1)))
    assert everything(tmp_path / "b").info.fingerprint != before


def test_a_scan_is_prepared_once_and_again_if_its_entry_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    scan = Scan.decode(everything(files.challenge(tmp_path / "a", values=(1, 4))).read(0)["scan"])
    grid = Grid([1, 1, 0.5], ["mri"], [{}])
    first = prepared(scan, grid, [0, 1, 4])
    np.testing.assert_array_equal(first.classes, files.mask().repeat(2, axis=2))
    assert [np.unique(first.classes[tuple(voxels.T)]).tolist() for voxels in first.locations] == [[1], [2]]

    (entry,) = tmp_path.glob("cache/expkit/scans/*/*/image")
    entry.write_bytes(entry.read_bytes()[:200])
    np.testing.assert_array_equal(prepared(scan, grid, [0, 1, 4]).image, first.image)
    files.save(scan.images[0], files.image(99))
    np.testing.assert_array_equal(prepared(scan, grid, [0, 1, 4]).image, first.image)
    with pytest.raises(UsageError, match="changed during the run"):
        prepared(scan, Grid([1, 1, 1], ["mri"], [{}]), [0, 1, 4])


@pytest.mark.parametrize("values", [[], [0, 1, 4]])
def test_a_cached_scan_is_read_without_pythons_parser_which_threads_cannot_share(tmp_path, monkeypatch, values):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    scan = Scan.decode(everything(files.challenge(tmp_path / "a", values=(1, 4))).read(0)["scan"])
    grid = Grid([1, 1, 0.5], ["mri"], [{}])
    first = prepared(scan, grid, values)
    with monkeypatch.context() as patch:
        patch.delattr(ast, "parse")
        second = prepared(scan, grid, values)
    assert isinstance(second.image, np.memmap)
    for found, wanted in zip(second, first, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def test_sets_that_mean_different_things_are_told_apart(tmp_path):
    def of(name, labels):
        return everything(files.challenge(tmp_path / name, labels and {"labels": labels}, count=1)).info.facts

    named = of("a", {"1": "left", "2": "right"})
    assert source.mismatch(of("b", None), named) is None
    assert source.mismatch(of("c", {"1": "right", "2": "left"}), named) == "'right' and 'left' as the label 1"


@pytest.mark.parametrize(
    ("layout", "channels", "present", "expected"),
    [
        ("decathlon", ["CT"], ["a_0000", "a_0001"], {"a_0000": ["a_0000"], "a_0001": ["a_0001"]}),
        ("nnunet", ["CT"], ["a_0000", "b_0000"], {"a": ["a_0000"], "b": ["b_0000"]}),
        ("nnunet", ["T2", "ADC"], ["a_0000", "a_0001"], {"a": ["a_0000", "a_0001"]}),
        ("nnunet", ["T2", "ADC"], ["a/ADC", "a/T2"], {"a": ["T2", "ADC"]}),
        ("subjects", ["T2", "ADC"], ["a/ADC", "a/T2", "a/T1", "a/mask"], {"a": ["T2", "ADC"]}),
        ("subjects", ["T2", "ADC"], ["ADC", "T2"], {"new": ["T2", "ADC"]}),
    ],
)
def test_scans_to_predict_get_the_channels_in_the_models_order(tmp_path, layout, channels, present, expected):
    for name in present:
        files.save(tmp_path / f"new/{name}.nii", files.image())
    cases = finder.to_predict(tmp_path / "new", {"layout": layout, "files": channels, "channels": channels})
    assert {case.name: [file.stem for file in case.images] for case in cases} == expected


def test_the_columns_of_a_table_to_predict_are_found_by_the_channels_names(tmp_path):
    files.subjects(tmp_path, ["a"], ["ADC", "T2"])
    (tmp_path / "new.csv").write_text("adc,t2\na/ADC.nii.gz,a/T2.nii.gz")
    (case,) = finder.to_predict(tmp_path / "new.csv", {"layout": "nnunet", "files": [], "channels": ["T2", "ADC"]})
    assert [file.name for file in case.images] == ["T2.nii.gz", "ADC.nii.gz"]


BRATS = {"name_mapping.csv": "Grade,Id\nHGG,007", "survival_info.csv": "Subject_ID,Days\n007,12"}
FAULTY = {"labels.csv": "subject,y\n007,a\n008,A\n009,b\n010,b"}


@pytest.mark.parametrize("tables", [BRATS, {"survival_info.csv": BRATS["survival_info.csv"]}, FAULTY, {"a.csv": ""}])
def test_side_tables_block_only_the_task_that_needs_labels(tmp_path, tables):
    files.subjects(tmp_path, NAMES)
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    found = everything(tmp_path)
    assert found.example_names() == NAMES
    with pytest.raises(UsageError, match=min(tables)):
        WholeScans(found.info, None, None, None)


def test_a_side_table_with_patients_is_not_passed_over(tmp_path):
    (files.subjects(tmp_path, NAMES) / "visits.csv").write_text("case,patient\n007,A\n008,A")
    with pytest.raises(UsageError, match=r"no row for '009'.*dataset\.nifti\.labels = \[\]"):
        everything(tmp_path)
    assert everything(tmp_path, labels=[]).example_names() == NAMES


@pytest.mark.parametrize("described", [None, {"labels": {"background": 0, "lung": 1}}])
def test_masks_of_1_and_of_255_are_one_structure_or_refused(tmp_path, described):
    files.challenge(tmp_path, described, values=[1])
    files.save(tmp_path / "labelsTr/c2.nii.gz", files.mask(values=[255]))
    found = everything(tmp_path)
    assert [value for value, _ in found.info.facts["scans"]["structures"]] == [1]
    classes = prepared(Scan.decode(found.read(2)["scan"]), Grid([1, 1, 1], ["mri"], [{}]), [0, 1]).classes
    np.testing.assert_array_equal(classes, files.mask(values=[1]))

    files.save(tmp_path / "labelsTr/c2.nii.gz", files.mask(values=[1, 255]))
    with pytest.raises(UsageError, match=r"255.*dataset\.nifti\.structures"):
        everything(tmp_path)
    scan = Scan.decode(everything(tmp_path, structures={"lung": 1, "ignore": 255}).read(2)["scan"])
    case = prepared(scan, Grid([1, 1, 1], ["mri"], [{}]), [0, 1])
    np.testing.assert_array_equal(case.classes, files.mask(values=[1, 2]))
    assert set(case.classes[tuple(case.labelled.T)]) == {0, 1}


@pytest.mark.parametrize(
    ("suffix", "name", "is_ct"),
    [("_0000", "ct", True), ("_0000", "nonCT", False), ("_0000", "B0", False), ("", "phase", False), ("", "a", True)],
)
def test_in_nnunet_only_the_name_makes_a_channel_ct(tmp_path, suffix, name, is_ct):
    files.challenge(tmp_path, {"channel_names": {"0": name}}, [suffix], count=1)
    files.save(tmp_path / f"imagesTr/c0{suffix}.nii.gz", files.image() - 3000)
    assert facts(tmp_path)["intensities"][0]["is_ct"] == is_ct
