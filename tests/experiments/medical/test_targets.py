"""Sides, regions and the ignore label, against NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
import surface_distance
import tensorflow as tf
from scipy import special

from expkit.data.scans.structures import Structures
from expkit.evaluation.surfaces import compare
from expkit.experiments.medical.segmentation.cases import Cases
from expkit.experiments.medical.segmentation.sides import can_be_sided
from expkit.experiments.medical.segmentation.targets import targets_of
from expkit.losses import CrossEntropy, SoftDice
from expkit.runs import migration
from tests.data.scans import files
from tests.data.scans.test_scan_layouts import facts

RNG = np.random.default_rng(0)
# Classes 0, 1 and 2 are the labels 0, 1 and 4. Class 3 is to be ignored.
CLASSES = RNG.integers(0, 4, (1, 5, 4, 3), np.uint8)
KNOWN = CLASSES < 3
REGIONS = Structures.declared({"background": 0, "whole": [1, 4], "core": 4, "ignore": 5}, [1, 4], "test").facts()
PLAIN = Structures.declared({"background": 0, "rim": 1, "core": 4, "ignore": 5}, None, "test").facts()


SPELLINGS = "LeftKidney kidneyL LKidney LEFTLUNG kidney_rt Niere_links rein-gauche riñón_izquierdo 左肾 Левая LV 2"


@pytest.mark.parametrize("name", [*SPELLINGS.split(), "label_3"])
def test_a_name_can_be_sided_in_any_spelling(name):
    assert can_be_sided({"structures": [[1, "liver"], [2, name]]})


def test_other_names_are_sided_only_as_twins_that_lie_side_by_side(tmp_path):
    plain = ["liver", "cleft", "bright lesion", "Anterior", "Posterior", "rectum", "GTV"]
    assert not can_be_sided({"structures": list(enumerate(plain, 1))})
    assert can_be_sided({"structures": [[1, "lkidney"], [2, "rkidney"]]})
    for names, is_sided in {("ginjal kiri", "ginjal kanan"): True, ("liver", "spleen"): False}.items():
        files.challenge(tmp_path, {"labels": dict(zip(names, (1, 2), strict=True))}, count=1)
        assert can_be_sided(facts(tmp_path)) == is_sided


def test_a_released_run_keeps_the_mirroring_that_it_was_trained_with():
    data = {"facts": {"scans": {"structures": [[1, "LeftKidney"]]}}}
    assert migration.manifest({"format_version": 1, "memory": {}, "data": data})["memory"] == {"mirror axes": [0]}


def soft_dice(truth, found):
    return np.mean(1 - 2 * (truth * found).sum(axis=0) / (truth + found).sum(axis=0))


def test_the_losses_of_classes_leave_out_ignored_voxels():
    logits = RNG.normal(size=(*CLASSES.shape, 3)).astype(np.float32)
    truth, found = np.eye(3)[CLASSES[KNOWN]], special.softmax(logits[KNOWN], axis=-1)
    losses = [targets_of(PLAIN).loss(loss(), CLASSES, tf.constant(logits)) for loss in (CrossEntropy, SoftDice)]
    np.testing.assert_allclose(losses, [-np.log(found[truth == 1]).mean(), soft_dice(truth, found)], rtol=1e-5)


def test_each_region_has_a_sigmoid_with_binary_losses():
    logits = RNG.normal(size=(*CLASSES.shape, 2)).astype(np.float32)
    truth, found = np.column_stack([CLASSES[KNOWN] > 0, CLASSES[KNOWN] == 2]), special.expit(logits[KNOWN])
    entropy = -np.log(np.where(truth, found, 1 - found)).mean()
    dice = soft_dice(np.hstack([truth, ~truth]), np.hstack([found, 1 - found]))
    losses = [targets_of(REGIONS).loss(loss(), CLASSES, tf.constant(logits)) for loss in (CrossEntropy, SoftDice)]
    np.testing.assert_allclose(losses, [entropy, dice], rtol=1e-5)


def test_later_regions_cover_earlier_ones():
    probabilities = np.array([[0.4, 0.4], [0.6, 0.5], [0.9, 0.6], [0.1, 0.6]])
    assert targets_of(REGIONS).classes(probabilities).tolist() == [0, 1, 2, 2]


def test_regions_are_scored_without_ignored_voxels():
    predicted = RNG.integers(0, 3, CLASSES.shape, np.uint8)
    scan, header = SimpleNamespace(name="a", encode=bytes), SimpleNamespace(spacing=(1, 1, 1))
    scores = Cases(targets_of(REGIONS)).measure(scan, header, CLASSES[0], predicted[0], 1)
    for name, least in {"whole": 1, "core": 2}.items():
        truth, found = CLASSES[KNOWN] >= least, predicted[KNOWN] >= least
        assert scores[f"dice/{name}"] == pytest.approx(2 * np.sum(truth & found) / (truth.sum() + found.sum()))


def test_the_surface_of_a_lone_slice_is_its_outline():
    rows, columns = np.indices((30, 30))
    truth, found = np.hypot(rows - 14, columns - 14) < 9, np.hypot(rows - 11, columns - 16) < 7
    distances = surface_distance.compute_surface_distances(truth, found, (1, 2))
    scores = compare(truth[..., None], found[..., None], (1, 2, 1), 2)
    assert scores.surface_dice == pytest.approx(surface_distance.compute_surface_dice_at_tolerance(distances, 2))
    assert scores.hd95 == pytest.approx(surface_distance.compute_robust_hausdorff(distances, 95))
