"""The classes of another run are matched by name."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import expkit
from expkit.data import ArraySource
from expkit.experiments.mt3 import Meta
from expkit.export.teacher import Teacher
from expkit.export.trained import Ensemble
from expkit.models.class_order import class_order
from tests.experiments.mt3 import tiny
from tests.runs_on_disk import BLANK
from tests.training.short_runs import EAGER

pytestmark = pytest.mark.bare

# Not its own inverse, so that a permutation in the wrong direction shows.
ROTATED = ("b", "c", "a")
DATA = ["Experiment.train_data = @dataset.mt3_noise", "Experiment.batch_size = 4", "Experiment.train_steps = 0"]


def data(names):
    return ArraySource({"image": tiny.IMAGES, "label": tiny.LABELS}, names).info


def untrained(folder, task, *bindings):
    model = [f"Experiment.task = @task.{task}", f"task.{task}.encoder = @model.mt3_tiny"]
    expkit.run(BLANK, [*DATA, EAGER, *model, *bindings], "train", folder)
    return folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A run with the classes a, b and c."""
    return untrained(tmp_path_factory.mktemp("classifier"), "classification")


def test_names_that_repeat_match_only_in_the_same_order():
    assert class_order("aab", "aab", "It") == [0, 1, 2]
    with pytest.raises(expkit.UsageError, match="some share a name"):
        class_order("aab", "aba", "It")


@pytest.mark.slow
def test_a_teacher_gives_its_classes_in_the_students_order(classifier):
    theirs = expkit.load(classifier).predict(image=tiny.IMAGES)
    found = Teacher(data(ROTATED), classifier)({"image": tf.constant(tiny.IMAGES)})
    for name in ("logits", "probabilities"):
        np.testing.assert_allclose(found[name], theirs[name][:, [1, 2, 0]], atol=1e-5)
    np.testing.assert_allclose(found["features"], theirs["features"], atol=1e-5)
    assert [ROTATED[index] for index in found["class_id"]] == ["abc"[index] for index in theirs["class_id"]]


def test_a_teacher_of_other_classes_is_refused(classifier):
    with pytest.raises(expkit.UsageError, match="other classes than this run: it lacks 'd'; only it has 'c'"):
        Teacher(data(("a", "b", "d")), classifier)


def test_an_ensemble_refuses_members_whose_classes_differ(classifier):
    member = expkit.load(classifier)
    with pytest.raises(expkit.UsageError, match="in another order"):
        Ensemble.of([member, dataclasses.replace(member, data=data(ROTATED))])


@pytest.mark.slow
def test_a_teacher_without_a_classifier_may_have_other_classes(tmp_path):
    encoder = untrained(tmp_path, "simclr", "task.simclr.probe = False")
    assert Teacher(data(("x", "y", "z")), encoder)({"image": tf.constant(tiny.IMAGES)}).keys() == {"features"}


@pytest.mark.slow
def test_mt3_starts_from_a_run_with_its_classes_reordered(tmp_path):
    parent = untrained(tmp_path, "mt3", "task.mt3.task_size = 2", "task.mt3.adapt_steps = 0")
    task = Meta(tiny.mt3_tiny, start_from=parent)
    task.initialize(model := task.build(data(ROTATED)))
    theirs = expkit.load(parent).model(tiny.IMAGES / 255)["logits"].numpy()
    np.testing.assert_allclose(model(tiny.IMAGES / 255)["logits"], theirs[:, [1, 2, 0]], atol=1e-5)
    with pytest.raises(expkit.UsageError, match="it lacks 'd'"):
        task.initialize(task.build(data(("a", "b", "d"))))
