"""Shorthand for the project of benchmarks/histories, whose right results NumPy knows."""

import dataclasses
from pathlib import Path

import pytest

import expkit
from benchmarks.histories.project import Project, error, weights_after

START = Project(keep_best=False)


def edit(project, **changes):
    return dataclasses.replace(project, **changes).write()


def run(*bindings, mode="train_then_eval", run_dir="run", **options):
    return expkit.run("line.gin", bindings, mode, run_dir, **options)


def refusal(*bindings, **options):
    with pytest.raises(expkit.UsageError) as caught:
        run(*bindings, **options)
    return str(caught.value)


def stopped_at(step, *bindings, **options):
    Path(f"stop-{step - 1}").touch()
    with pytest.raises(expkit.Preempted):
        run(*bindings, **options)
    Path(f"stop-{step - 1}").unlink()


def expected(trained, step=None, scored=None):
    """Returns the error after training with one project, by default to its end and on its own evaluation."""
    weights = weights_after([trained] * (trained.steps if step is None else step))
    return pytest.approx(error(weights, (scored or trained).evaluation, (scored or trained).scale), rel=1e-4)


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if not {"logs", ".expkit"} & set(path.parts)}
