"""What a sweep expands to, and what is refused before any trial starts."""

import pytest

from expkit import UsageError
from expkit.config import modules, syntax
from expkit.runs import naming
from expkit.studies.files import StageFile
from expkit.studies.search import Space
from expkit.studies.sweep import SweepConfig
from expkit.studies.trials import Expander
from tests.runs_on_disk import TOY
from tests.studies.fakes import Adding


@pytest.fixture
def expand(workdir):
    def expand(text, *flags):
        (workdir / "sweep.gin").write_text(f"include '{TOY}'\n{text}")
        config = SweepConfig.of(syntax.read(["sweep.gin"], flags))
        with modules.imported(config.base.imports) as imported:
            expander = Expander(StageFile("", config), Adding, imported)
            trials = expander.check(Space(config).corners() if config.sweep.search else config.points())
            expand.directory = naming.default_directory(expander.base(), is_sweep=True).path
        return {trial.name: trial.spec for trial in trials}

    return expand


def test_cases_grid_and_seeds_multiply(expand):
    trials = expand("""
LOW = 1e-3
RATES = [%LOW, 0.1]
sweep.cases = [{'toy.width': 2, 'toy.noise': 0}, {'toy.width': 4}]
sweep.grid = {'LEARNING_RATE': %RATES}
sweep.seeds = 2
""")
    assert len(trials) == 8
    settings = trials["width=4,LEARNING_RATE=0.1,seed=1"].settings
    keys = ("task.toy.width", "task.toy.noise", "Experiment.learning_rate", "Experiment.seed")
    assert [settings[key]["value"] for key in keys] == ["4", "0.1", "0.1", "1"]
    assert next(iter(trials.values())).root().learning_rate == 1e-3
    assert all("sweep" not in spec.text(defaults=True) for spec in trials.values())


def test_a_setting_need_only_take_effect_in_one_trial(expand):
    trials = expand("""
optimizer.sgd.nesterov = True
sweep.grid = {'Experiment.optimizer': [@optimizer.adam, @optimizer.sgd], 'sgd.momentum': [0.5, 0.8]}
""")
    assert list(trials) == ["optimizer=adam", "optimizer=sgd,momentum=0.5", "optimizer=sgd,momentum=0.8"]
    assert "nesterov" not in trials["optimizer=adam"].text(defaults=False)


def test_the_directory_follows_the_rest_of_the_config_and_not_the_sweep(expand):
    def directory(text):
        expand(text)
        return expand.directory

    first = directory("sweep.seeds = 2")
    assert directory("sweep.grid = {'LEARNING_RATE': [1, 2]}") == first
    assert directory("sweep.seeds = 2\ntoy.width = 3") != first


def test_odd_values_get_safe_and_distinct_names(expand):
    names = list(expand("""sweep.grid = {'Experiment.mirror': ['../a b', '../a/b', 'x', 'X']}"""))
    assert len({name.lower() for name in names}) == 4
    assert not any(set(name) & set("/ ") for name in names)


SEARCH = "sweep.metric = 'loss'\nsweep.direction = 'min'\nsweep.search = "


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sweep.grid = {'LEARNING_RAT': [1]}", "sweep.gin:2: LEARNING_RAT has no effect.*mean 'LEARNING_RATE'"),
        ("sweep.grid = {'toy.widht': [1]}", "sweep.gin:2: .*Did you mean 'width'"),
        ("sweep.grid = {'toy.width': [1, 0]}", "(?s)at least 1.*the trial with toy.width=0"),
        ("sweep.grid = {'toy.width': 3}", "must be a list"),
        ("sweep.grid = {'toy.width': []}", "toy.width has no values"),
        ("sweep.grid = {'a b': [1]}", "not the name of a macro or a parameter"),
        ("sweep.grid = {'toy.width': [1], 'task.toy.width': [2]}", "swept twice"),
        ("sweep.cases = [{'toy.width': 1}]\nsweep.grid = {'toy.width': [2]}", "sweep.cases too"),
        ("sweep.gird = {}", "Did you mean 'grid'"),
        ("sweep.seeds = 2\nsgd.momentum = 0.5", "sweep.gin:3: .*never uses @optimizer.sgd"),
        ("sweep.seeds = 2\nsweep.trials = 5", "no effect without sweep.search"),
        ("sweep.seeds = 1e12", "1,000,000,000,000 trials; the limit is 10,000"),
        (SEARCH + "{'LEARNING_RATE': ('log', 0, 1)}", "a log range lies above 0"),
        (SEARCH + "{'toy.width': [1]}\nsweep.grid = {'LEARNING_RATE': [1]}", "takes no sweep.grid"),
        ("sweep.grid = {'toy.width': [1]}\nsweep.pruning = True", "set sweep.metric"),
        ("sweep.grid = {'toy.width': [1]}\nsweep.rungs = 2", "no effect without sweep.pruning"),
        (SEARCH + "{'toy.dropout': ('uniform', 0, 2)}", "at most 1"),
    ],
)
def test_a_wrong_sweep_is_refused(expand, text, message):
    with pytest.raises(UsageError, match=message):
        expand(text)


def test_an_override_of_a_swept_setting_is_refused(expand):
    with pytest.raises(UsageError, match=r"LEARNING_RATE has no effect, since .*sweep.gin:2 sweeps it"):
        expand("sweep.grid = {'LEARNING_RATE': [1, 2]}", "LEARNING_RATE=3")
