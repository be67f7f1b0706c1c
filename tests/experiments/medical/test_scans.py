"""segment.gin and classify_scans.gin, from NIfTI files to masks and tables."""

import json
import shutil
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
from PIL import Image

import expkit
from expkit.data.scans import volumes
from expkit.experiments.medical import phantoms
from tests.data.scans import files
from tests.runs_on_disk import TWO_REPLICAS, assert_resumes_from, csv_rows
from tests.shrunk import finished

pytestmark = [pytest.mark.slow, pytest.mark.bare]

SMALL = ["model.planned_unet.width = 4", "task.segment.depth = 2", "task.segment.patch_size = [12, 12, 8]"]
HELD_OUT = ("phantom_003", "phantom_004")
TINY_CLASSIFIER = ["task.medical.network = @model.unet", "model.unet.depth = 1", "model.unet.width = 4"]


def labels_in(file):
    return np.asarray(nibabel.load(file).dataobj)


def predict(run, input, output, *bindings):
    return expkit.run([], list(bindings), "predict", run, input=input, output=output)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    phantoms.write(folder := tmp_path_factory.mktemp("phantoms"), cases=10)
    return folder


@pytest.fixture(scope="module")
def trained(scans, tmp_path_factory):
    run = tmp_path_factory.mktemp("segment") / "run"
    bindings = [f"DATA_DIR = '{scans}'", *SMALL, "Experiment.train_steps = 250", "LEARNING_RATE = 0.03"]
    bindings.append("Experiment.checkpoint_every = 230")
    return run, expkit.run("segment.gin", bindings, "train_then_eval", run)


def test_the_scores_are_those_of_the_predicted_files(trained, scans, workdir):
    run, result = trained
    assert result["eval/dice"] > 0.85
    assert predict(run, scans / "imagesTr", "masks")["examples"] == 10
    rows = csv_rows(run / "details/step-250/eval/cases.csv")
    for row in rows:
        truth, found = (labels_in(Path(folder, f"{row['case']}.nii.gz")) for folder in (scans / "labelsTr", "masks"))
        for name, value in (("organ", 1), ("lesion", 5)):
            dice = 2 * np.sum((truth == value) & (found == value)) / (np.sum(truth == value) + np.sum(found == value))
            assert float(row[f"dice/{name}"]) == pytest.approx(dice)
    assert result["eval/dice"] == pytest.approx(
        np.mean([float(r[f"dice/{n}"]) for r in rows for n in ("organ", "lesion")])
    )
    assert (run / "details/step-250/eval/worst.png").read_bytes().startswith(b"\x89PNG")
    assert "task.segment.patch_size = [12, 12, 8]" in (run / "details/step-250/plan.gin").read_text()


def test_a_mask_follows_its_scan_through_any_orientation_spacing_and_scale(trained, scans, workdir):
    original = nibabel.load(scans / "imagesTr/phantom_001.nii.gz")
    values, turn = original.get_fdata(dtype=np.float32), np.array([[2, -1], [0, 1], [1, -1]])
    files.save(workdir / "new/plain.nii.gz", values, original.affine)
    nibabel.save(nibabel.Nifti1Image(values * 64, original.affine).as_reoriented(turn), "new/turned.nii")
    files.save(workdir / "new/finer.nii.gz", values.repeat(2, axis=0), original.affine @ np.diag([0.5, 1, 1, 1]))
    predict(trained[0], "new", "masks")
    for scan in Path("new").iterdir():
        written, read = nibabel.load(Path("masks", scan.name)), nibabel.load(scan)
        assert (written.shape, written.affine.tolist()) == (read.shape, read.affine.tolist())
    plain = labels_in("masks/plain.nii.gz")
    assert np.unique(plain).tolist() == [0, 1, 5]
    np.testing.assert_array_equal(labels_in("masks/turned.nii"), nibabel.apply_orientation(plain, turn))
    assert np.mean(labels_in("masks/finer.nii.gz") == plain.repeat(2, axis=0)) > 0.95


def test_prediction_replaces_only_its_own_masks_and_checks_all_scans_first(trained, scans, workdir):
    shutil.copytree(scans / "labelsTr", "truth")
    with pytest.raises(expkit.UsageError, match=r"would replace .*phantom_000\.nii\.gz, which is not a prediction"):
        predict(trained[0], scans / "imagesTr", "truth")
    shutil.copytree(scans / "imagesTs", "new")
    assert predict(trained[0], "new", "masks") == predict(trained[0], "new", "masks")
    files.save(workdir / "new/two.nii", files.image(shape=(6, 6, 6, 2)))
    with pytest.raises(expkit.UsageError, match=r"two\.nii has 2 channel\(s\), and the model takes 1"):
        predict(trained[0], "new", "other")
    assert not Path("other").exists()


def test_other_formats_get_the_same_mask_in_their_own_format(trained, scans, workdir):
    original = nibabel.load(scan := scans / "imagesTr/phantom_000.nii.gz")
    for name in ("a.nii.gz", "b.nrrd", "c.mhd"):
        files.convert(scan, workdir / "new" / name)
    files.series(workdir / "new/d", original.get_fdata(), original.affine)
    predict(trained[0], "new", "masks")
    header = volumes.Header.read(scan)
    first, *others = (volumes.read_mask(Path("masks", name), header) for name in ("a.nii.gz", "b.nrrd", "c.mhd", "d"))
    assert np.unique(first).tolist() == [0, 1, 5]
    np.testing.assert_array_equal(others, [first] * 3)


def test_pictures_with_regions_and_unlabelled_pixels_are_learnt_and_written(workdir):
    rng = np.random.default_rng(0)
    for folder in ("imagesTr", "labelsTr"):
        Path("data", folder).mkdir(parents=True)
    for number in range(6):
        truth = np.zeros((12, 16), np.uint8)
        truth[2:9, number : number + 9], truth[4:7, number + 2 : number + 6] = 1, 2
        Image.fromarray(np.uint8(80 * truth + rng.integers(20, 40, truth.shape))).save(
            f"data/imagesTr/{number}_0000.png"
        )
        Image.fromarray(np.where(rng.random(truth.shape) < 0.6, 3, truth)).save(f"data/labelsTr/{number}.png")
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    described = {"channel_names": {"0": "rescale_to_0_1"}, "labels": labels, "regions_class_order": [1, 2]}
    Path("data/dataset.json").write_text(json.dumps(described))
    bindings = ["DATA_DIR = 'data'", *SMALL[:2], "Experiment.train_steps = 200", "LEARNING_RATE = 0.03"]
    result = expkit.run("segment.gin", bindings, "train_then_eval", "run")
    assert min(result["eval/dice/whole"], result["eval/dice/core"]) > 0.9
    predict("run", "data/imagesTr", "masks")
    assert np.mean(np.asarray(Image.open("masks/5.png")) == truth) > 0.95


def test_two_replicas_share_the_windows_and_give_the_same_scores(trained, workdir):
    shutil.copytree(trained[0], "run")
    again = expkit.run([], [*TWO_REPLICAS, "Experiment.eval_batch_size = 3"], "eval", "run")
    assert again["eval/dice"] == pytest.approx(trained[1]["eval/dice"], abs=1e-3)


def test_a_resume_is_exact(trained, workdir):
    assert_resumes_from(230, trained[0], "resumed")


def test_folds_give_each_case_a_score_and_an_ensemble_averages_their_probabilities(scans, workdir):
    settings = ["sweep.folds = 2", "Experiment.train_steps = 20"]
    expkit.run("segment.gin", [f"DATA_DIR = '{scans}'", *SMALL, *settings], "train_then_eval", "folds")
    scored = {
        row["case"]: row["dice/organ"]
        for file in Path("folds").glob("*/details/*/*/cases.csv")
        for row in csv_rows(file)
    }
    rows = csv_rows("folds/out_of_fold/base/out_of_fold.csv")
    assert len(rows) == 10
    assert {row["path"]: float(row["dice/organ"]) for row in rows} == pytest.approx(
        {k: float(v) for k, v in scored.items()}
    )

    scan = scans / "imagesTs/phantom_010.nii.gz"
    assert predict("folds", scan, "mask.nii.gz")["models"] == 2
    members = [expkit.load(file.parent) for file in Path("folds").glob("*/run.json")]
    each = [np.array(list(one.task.segmenter(one.predict, 1).probabilities([scan]))) for one in members]
    assert (each[0].argmax(-1) != each[1].argmax(-1)).any()
    found = np.asarray(nibabel.as_closest_canonical(nibabel.load("mask.nii.gz")).dataobj)
    np.testing.assert_array_equal(found, np.array([0, 1, 5])[sum(each).argmax(-1)])


def test_classes_and_survival_are_learnt_and_predicted_by_name(scans, workdir):
    header, *rows = (scans / "cases.csv").read_text().splitlines()
    rows = [f"{row},{'validation' if row.startswith(HELD_OUT) else 'train'}" for row in rows]
    (scans / "divided.csv").write_text("\n".join([f"{header},split", *rows]))
    settings = ["Experiment.train_epochs = 60", "LEARNING_RATE = 0.03", "Experiment.eval_every_epochs = 60"]
    settings += ["Experiment.checkpoint_every_epochs = 60", "task.medical.shape = [10, 10, 10]"]
    result = expkit.run(
        "classify_scans.gin",
        [f"DATA_DIR = '{scans}/divided.csv'", *TINY_CLASSIFIER, *settings],
        "train_then_eval",
        "run",
    )
    assert (result["eval/size_auc"], result["eval/survival_labelled"]) == (1, 2)
    predict("run", scans / "cases.csv", "predicted.csv")
    predicted = {row["path"]: row for row in csv_rows("predicted.csv")}
    for row in csv_rows("run/details/step-60/eval/subjects.csv"):
        own = predicted[row["subject"]]
        assert own["size_class"] == row["size_predicted"] in ("small", "large")
        assert float(own["survival_log_risk"]) == pytest.approx(float(row["survival_log_risk"]), abs=1e-4)


def test_minus_one_is_an_exact_value_and_an_empty_cell_is_missing(scans, workdir):
    cells = {"train": ["-1", "", "-2.5", "0.5"], "validation": ["-1", "", "1.5"]}
    pairs = enumerate((split, cell) for split, own in cells.items() for cell in own)
    rows = [f"{scans}/imagesTr/phantom_00{number}.nii.gz,{split},{cell}" for number, (split, cell) in pairs]
    Path("scores.csv").write_text("\n".join(["image,split,z", *rows]))
    settings = ["DATA_DIR = 'scores.csv'", "Experiment.train_epochs = 2", "task.medical.shape = [6, 6, 6]"]
    result = expkit.run("classify_scans.gin", [*TINY_CLASSIFIER, *settings], "train_then_eval", "run")
    written = csv_rows(next(Path("run").glob(f"details/step-{result['global_step']}/eval/patches.csv")))
    assert [row["z_true"] for row in written] == ["-1.0", "", "1.5"]
    errors = [abs(float(row["z_predicted"]) - float(row["z_true"])) for row in written if row["z_true"]]
    assert (result["eval/z_labelled"], result["eval/z_loss"]) == (2, pytest.approx(np.mean(errors), rel=1e-4))


def test_hdf5_samples_are_predicted_without_labels(workdir):
    finished("medical.gin").copy("run")
    images = np.random.default_rng(0).random((5, 6, 6, 1))
    Path("new").mkdir()
    for number, image in enumerate(images):
        with h5py.File(f"new/{number}.hdf5", "w") as file:
            file["feature/feature"] = image
    predict("run", "new", "out.npz")
    written, expected = np.load("out.npz"), expkit.load("run").predict(feature=images)
    assert written["paths"].tolist() == [f"{number}.hdf5" for number in range(5)]
    np.testing.assert_allclose(written["mask_probabilities"], expected["mask_probabilities"], atol=1e-6)
