"""Sizes that no machine or data set can meet."""

import pytest

import expkit
from expkit.runtime import memory_limit
from tests.runs_on_disk import TOY, flags

pytestmark = pytest.mark.bare


@pytest.mark.parametrize(
    "key",
    [
        "Experiment.batch_size",
        "Experiment.batch_size_per_replica",
        "Experiment.accumulation_steps",
        "local_workers.count",
        "sweep.seeds",
        "sweep.folds",
    ],
)
def test_a_billion_is_refused(workdir, key):
    with pytest.raises(expkit.UsageError, match=r"at most|the limit is"):
        expkit.run(TOY, f"{key} = {10**9}")


def test_a_batch_beyond_the_memory_is_refused(workdir, monkeypatch):
    monkeypatch.setattr(memory_limit, "available_bytes", lambda: 2**26)
    with pytest.raises(expkit.UsageError, match=r"10,000,000 examples .* Lower Experiment.batch_size"):
        expkit.run(TOY, f"Experiment.batch_size = {10**7}", run_dir="run")
    assert not (workdir / "run").exists()


@pytest.mark.slow
def test_an_evaluation_batch_is_no_larger_than_its_set(workdir, monkeypatch):
    monkeypatch.setattr(memory_limit, "available_bytes", lambda: 2**26)
    small = expkit.run(TOY, ["Experiment.train_steps = 2", "Experiment.eval_batch_size = 7"], run_dir="run")
    assert expkit.run((), f"Experiment.eval_batch_size = {10**9}", "eval", "run", checkpoint=2) == pytest.approx(small)


@pytest.mark.slow
def test_more_folds_than_examples_are_refused_once(cli):
    stderr = cli(
        "--gin_file=classify.gin",
        *flags("train/dataset.digits.split='train[:15]'", "sweep.folds=20"),
        "--run_dir=run",
        code=2,
    ).stderr
    assert stderr.count("cannot fill 20 folds") == 1
