"""Runs that cost a fraction of the toy's, for tests of what happens around the steps."""

import shutil

import expkit
from tests.runs_on_disk import assert_same_run, load, toy

# For a few steps, running them takes far less time than tracing them.
EAGER = "Experiment.eager = True"
LINE = ["import tests.training.linear", "Experiment.task = @task.linear"]


def line(*bindings, **options):
    """Returns the command line for least squares on the toy's data, with the toy's optimizer and cadence."""
    return toy(*LINE, *bindings, **options)


def assert_repeats_from(step, files, bindings):
    """Trains as `whole`, and checks that a copy which resumes from the checkpoint `step` ends with the same bits."""
    expkit.run(files, bindings, "train", "whole")
    shutil.copytree("whole", "resumed")
    expkit.run(files, bindings, "train", "resumed", checkpoint=step)
    assert len(load("resumed/run.json")["attempts"]) == 2
    assert_same_run("resumed", "whole")
