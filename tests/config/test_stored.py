"""A stored config means the same anywhere, and a run's name follows its training settings alone."""

import contextlib
import importlib
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies as st

from expkit.config import settings
from expkit.config.statements import render
from tests.config.configs import SHIPPED_EXPERIMENTS, digest, extend, load, placeholders, refusal, values, write

OWN = """
    from __future__ import annotations

    from collections.abc import Sequence
    from pathlib import Path

    import expkit
    from expkit.parameters import Evaluation

    @expkit.register("dataset")
    def own(
        folder: Path,
        more: Sequence[Path] = (),
        table: Path = Path("tables/a.csv"),
        split: str = None,
        scale: float = 1,
        sizes: Sequence[float] = [1, 2],
        share: int | float = 1,
        crops: Evaluation[int] = 1,
        anything=None,
    ):
        return locals()
"""
USE = """
    include 'simclr.gin'
    import own
    DATA_DIR = 'data'
    Experiment.train_data = @a/b/dataset.own
    Experiment.eval_data = {'x': @x/dataset.own, 'eval': @eval/dataset.own}
    dataset.own.folder = %DATA_DIR
    a/dataset.own.more = ['one', '../two']
    x/dataset.own.split = "it's"
"""


@pytest.fixture
def own():
    write("my project/own.py", OWN)
    return [write("my project/own.gin", USE)]


def replay(checked, *bindings, defaults=True):
    """Loads the stored form of a config, from another working directory."""
    stored = write("far/away/stored.gin", checked.text(defaults)).absolute()
    with contextlib.chdir("far"):
        return load(*bindings, files=[stored])


@pytest.mark.parametrize("defaults", [False, True])
@pytest.mark.parametrize("name", SHIPPED_EXPERIMENTS)
def test_shipped_configs_parse_back(name, defaults):
    first = load(*placeholders(name), "Experiment.schedule = @schedule.piecewise", files=[name])
    second = replay(first, defaults=defaults)
    assert second.settings == first.settings
    assert second.text(defaults) == first.text(defaults)


def test_own_modules_scopes_and_relative_paths_parse_back(own, workdir):
    first = load(files=own)
    second = replay(first)
    assert values(second) == values(first)
    assert second.root().train_data()["more"] == (workdir / "one", workdir.parent / "two")
    assert second.root().train_data()["table"] == workdir / "tables/a.csv"
    assert digest(files=["far/away/stored.gin"]) == digest(files=own)


def test_a_stored_default_arrives_as_the_signature_has_it(own):
    received = replay(load(files=own)).root().train_data()
    assert repr([received[name] for name in ("split", "scale", "sizes")]) == "[None, 1, [1, 2]]"


def test_macros_and_defaults_of_a_stored_config_can_be_overridden(own):
    changed = replay(load(files=own), "DATA_DIR = '/moved'", "LEARNING_RATE = 0.5", "dataset.own.scale = 2").root()
    assert changed.learning_rate == 0.5
    assert (changed.train_data()["folder"], changed.eval_data["x"]()["scale"]) == (Path("/moved"), 2)


def test_a_stored_config_can_be_shortened_and_have_its_components_swapped():
    overrides = ["Experiment.train_steps = 1", "Experiment.optimizer = @optimizer.sgd", "Experiment.eval_every = 1"]
    assert replay(load(), *overrides).settings == load(*overrides).settings


def test_a_module_that_only_python_imported_is_stored_too(own, monkeypatch, workdir):
    monkeypatch.syspath_prepend("my project")
    importlib.import_module("own")
    text = load("Experiment.train_data = @dataset.own", "dataset.own.folder = 'x'").text(defaults=False)
    assert f"import own  # found in '{workdir}/my project'" in text


def test_a_component_from_a_notebook_warns_that_it_cannot_be_stored(caplog):
    exec("import expkit\nexpkit.register('model', 'in_a_cell')(lambda shape: None)", {"__name__": "__main__"})
    load("task.simclr.encoder = @model.in_a_cell")
    assert "model.in_a_cell is defined in a script or notebook" in caplog.text


@pytest.mark.parametrize(
    "bindings",
    [
        ["Experiment.log_every = 3", "Experiment.keep_checkpoints = None", "Experiment.mirror = 'copy'"],
        ["Experiment.strategy = @strategy.one_device", "strategy.one_device.device = 'CPU'"],
        ["Experiment.eval_batch_size = 7", "eval/dataset.digits.split = 'train'"],
        ["Experiment.eval_data = None"],
        ["Experiment.actions = [@action.keep_best]", "keep_best.metric = 'eval/x'", "keep_best.direction = 'max'"],
        ["Experiment.seed = 0", "Experiment.actions = []", "optimizer.adam.weight_decay = 0"],
        ["model.convnet.widths = [32, 64, 128.0]", "Experiment.train_epochs = 8e1", "Experiment.train_steps = None"],
        ["Experiment.learning_rate = 2e-2"],
    ],
)
def test_what_leaves_the_weights_alone_keeps_the_name(bindings):
    assert digest(*bindings) == digest()


def test_each_training_setting_gives_another_name():
    changes = [
        "LEARNING_RATE = 0.021",
        "Experiment.seed = 1",
        "Experiment.train_steps = 0",
        "Experiment.precision = 'mixed_float16'",
        "Experiment.optimizer = @optimizer.adamw",
        "Experiment.schedule = @schedule.constant",
        "Experiment.actions = [@action.early_stopping]",
        "model.convnet.widths = [128, 64, 32]",
        "train/dataset.digits.split = 'test'",
    ]
    assert len({digest(), *map(digest, changes)}) == len(changes) + 1


def test_the_name_ignores_dict_order_and_evaluation_parameters_but_not_one_against_all(own):
    ordered = digest("dataset.own.anything = {'a': 1, 'b': 2}", files=own)
    assert ordered == digest("dataset.own.anything = {'b': 2, 'a': 1}", "dataset.own.crops = 5", files=own)
    assert digest("dataset.own.share = 1.0", files=own) != digest("dataset.own.share = 1", files=own)


def test_moving_a_project_keeps_the_name(own, workdir):
    names = set()
    for folder in ("here", "there"):
        Path(folder).mkdir()
        with contextlib.chdir(folder):
            names.add(digest(files=[workdir / own[0]]))
    assert len(names) == 1


def test_a_change_names_both_values():
    found = settings.changes(load().settings, load(files=extend("LEARNING_RATE = 0.5")).settings)
    assert list(map(str, found)) == ["Experiment.learning_rate: 0.02 -> 0.5"]


def test_a_url_is_not_taken_for_a_path(own):
    assert "must be a local path" in refusal("DATA_DIR = 'scheme://bucket/data'", files=own)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(max_size=3)
LITERALS = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=6,
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "Experiment.optimizer": st.sampled_from(["@optimizer.sgd", "@s/optimizer.lars", "@optimizer.adam"]),
        "Experiment.schedule": st.sampled_from(["@schedule.piecewise", "@schedule.constant"]),
        "Experiment.train_steps": st.sampled_from(["None", "1e3", "0"]),
        "Experiment.actions": st.sampled_from(["[]", "[@a/action.keep_best, @action.early_stopping]"]),
        "LEARNING_RATE": st.floats(0, 1).map(repr),
        "DATA_DIR": st.text("ab é'\"#%./", min_size=1).map(lambda name: repr(f"./{name}")),
        "a/b/dataset.own.sizes": st.lists(st.integers(1, 2), max_size=2).map(repr),
        "eval/dataset.own.scale": st.sampled_from(["1", "1.0", "%LEARNING_RATE"]),
    },
)


@pytest.mark.slow
@hypothesis.settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
@hypothesis.given(OPTIONS, LITERALS)
def test_any_config_parses_back(own, options, literal):
    text = render(literal)
    first = load(f"dataset.own.anything = {text}", *(f"{key} = {value}" for key, value in options.items()), files=own)
    second = replay(first)
    assert repr(second.root().train_data()["anything"]) == repr(literal)
    assert values(second) == values(first)
    assert second.text(defaults=True) == first.text(defaults=True)
    assert digest(files=["far/away/stored.gin"]) == settings.digest(first.settings)
