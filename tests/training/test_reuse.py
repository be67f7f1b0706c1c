"""A trial that uses an earlier trial's graphs has the bits of the same trial in a new process."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from expkit.modes.job import ExperimentJob
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.training import python_state, reuse
from tests import shrunk
from tests.runs_on_disk import TOY, assert_same_run, load, toy

OTHER = ["Experiment.seed=5", "Experiment.learning_rate=0.0123"]


@pytest.fixture(autouse=True)
def no_earlier_trial(monkeypatch):
    monkeypatch.setattr(reuse, "_kept", {})
    monkeypatch.setattr(reuse, "_previewed", set())


def trial(config, name, *bindings, reuses=True):
    """Returns whether it has used earlier graphs."""
    Path("trial.gin").write_text(f"include {str(config)!r}")
    options = Options(exports=False, draws=False, reuses_graphs=reuses)
    ExperimentJob(RunDirectory(name), options, Path("trial.gin"), bindings)()
    return "graphs of an earlier trial" in Path(name, "logs/train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        *(pytest.param(name, marks=pytest.mark.real_defaults) for name in shrunk.ONE_PER_METHOD),
        "segment.gin",
        "table.gin",
    ],
)
def test_from_its_stored_config_alone_every_method_has_the_bits_and_the_scores_of_a_new_process(workdir, config):
    alone = shrunk.finished(config).run
    stored = str(alone / "operative_config.gin")
    # MT3 reads the seed in Python, and restoration's schedule the rate.
    other = {"mt3.gin": OTHER[1:], "restoration.gin": OTHER[:1]}.get(config, OTHER)
    assert not trial(stored, "other", *other)
    assert trial(stored, "same")
    assert trial(stored, "other_again", *other)
    for run, reference in (("same", alone), ("other_again", "other")):
        assert_same_run(run, reference)
        assert load(f"{run}/result.json") == load(f"{reference}/result.json")
    assert load("same/result.json") != load("other/result.json")


@pytest.mark.slow
def test_a_seed_or_a_rate_that_was_read_in_python_is_not_reused(workdir, monkeypatch):
    from tests.toy import Toy

    evaluate = Toy.evaluate

    def with_seed(self, model, batch, random):
        return evaluate(self, model, batch, random) | {"seed": tf.fill([len(batch["label"])], self.experiment_seed)}

    monkeypatch.setattr(Toy, "evaluate", with_seed)
    short = ["Experiment.train_steps=2", "Experiment.schedule=@schedule.halving"]
    used = [trial(TOY, str(count), *short, *OTHER[:count]) for count in range(3)]
    assert (used, load("1/result.json")["eval/seed"]) == ([False] * 3, 5)


@pytest.mark.slow
def test_a_component_of_the_users_gets_a_new_process_for_each_trial(cli, workdir):
    (workdir / "counting.py").write_text(
        "import expkit\nfrom tests.toy import Toy\nbuilt = []\n"
        "@expkit.register('task')\ndef counting():\n    built.append(1)\n"
        "    open('counts', 'a').write(str(len(built)))\n    return Toy()\n"
    )
    (workdir / "own.gin").write_text(f"include {str(TOY)!r}\nimport counting\nExperiment.task = @task.counting")
    grid = "sweep.grid={'LEARNING_RATE': [0.1, 0.2]}"
    cli("--gin_file=own.gin", *toy(grid, "Experiment.train_steps=1", shrunk.UNTRACED, "Experiment.eval_data=None")[1:])
    assert (workdir / "counts").read_text() == "11"


def test_the_digest_sees_what_a_layer_holds_and_not_the_values_of_its_variables():
    def digest(seed=0, mean=0.0, extra=None):
        keras.utils.set_random_seed(seed)
        dense = keras.layers.Dense(2, name="dense")
        layers = [keras.layers.Normalization(mean=mean, variance=1.0, name="scale"), dense]
        for layer in layers:
            layer.build((None, 3))
        dense.extra = extra
        return python_state.digest(layers, dense.variables)

    def closure(value):
        return lambda: value

    assert digest() == digest(seed=1)
    others = [digest(mean=1.0), *(digest(extra=own) for own in (np.ones(2), np.zeros(2), object(), object()))]
    others += [digest(extra=closure(n)) for n in (1, 2)]
    assert len({digest(), *others}) == 1 + len(others)
