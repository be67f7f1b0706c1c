"""Every setting takes effect or fails, with its place and the nearest valid name."""

import pytest

from tests.config.configs import extend, load, refusal, values, write

WRONG = {
    "task.simclear.temperature = 0.2": "Did you mean 'task.simclr'?",
    "task.simclr.temprature = 0.2": "Did you mean 'temperature'?",
    "experiment.seed = 1": "Did you mean 'Experiment'?",
    "Experiment.optimizer = @optimizer.adamm": "Did you mean 'optimizer.adam'?",
    "Experiment.optimizer = @optimizer.rmsprop": "optimizer.sgd",
    "trian/dataset.digits.split = 'test'": "Did you mean 'train'?",
    "train/Experiment.seed = 1": "nothing uses the scope 'train'",
    "LEARNING_RAT = 0.1": "Did you mean 'LEARNING_RATE'?",
    "learning_rate = 0.1": "Did you mean 'LEARNING_RATE'?",
    "batch_size = 8": "Did you mean 'Experiment.batch_size'?",
    "Experiment.seed = %SEDE": "%SEDE is not defined",
    "optimizer.sgd.momentum = 0.5": "never uses @optimizer.sgd. It uses @optimizer.adam.",
    "dataset.digits.split = 'test'": "a scoped binding wins",
    "optimizer.adam.learning_rate = 0.1": "Set the macro LEARNING_RATE",
    "model.convnet.input_shape = [8, 8, 1]": "would be overridden",
    "LEARNING_RATE = %gin.REQUIRED": "LEARNING_RATE is required",
    "LEARNING_RATE = '0.1'": "must be a number",
    "LEARNING_RATE = -0.1": "at least 0",
    "LEARNING_RATE = %LEARNING_RATE": "refers to itself",
    "Experiment.seed = -%LEARNING_RATE": "cannot be negated",
    "Experiment.batch_size = 0": "at least 1",
    "Experiment.batch_size = 1.5": "a whole number",
    "Experiment.batch_size = True": "a whole number",
    "Experiment.batch_size = None": "a whole number",
    "Experiment.histograms = 1": "True or False",
    "Experiment.histograms = 'False'": "True or False",
    "Experiment.histograms = true": "Experiment.histograms = True",
    "Experiment.precision = 'mixed_float_16'": "Did you mean 'mixed_float16'?",
    "Experiment.optimizer = 'adam'": "@optimizer.<name>",
    "Experiment.optimizer = @model.mlp": "@optimizer.<name>",
    "Experiment.optimizer = @optimizer.adam()": "without parentheses",
    "Experiment.actions = @action.keep_best": "must be a list",
    "Experiment.eval_data = @eval/dataset.digits": "must be a dict",
    "Experiment.eval_data = {'a': @eval/dataset.digits, 'a': @dataset.digits}": "appears twice",
    "Experiment.profile_steps = [1, 2, 3]": "a list of 2 values",
    "model.convnet.widths = [8, 0, 8]": "has an item that must be a whole number",
    "optimizer.adam.exclude = 'bias'": "must be a list",
    "LEARNING_RATE = 0,001": "Write one number",
    "Experiment.batch_size = 2 * 64": "Write one number",
    "Experiment.precision = \u2018float32\u2019": "U+2018",
    "model.convnet.widths = [8, 8": "never closed",
    "Experiment.seed =": "The value is missing",
    "Experiment.seed 1": "",
    "include 'simclr_cifar.gin'": "Did you mean 'simclr_cifar10.gin'?",
    "include simclr.gin": "needs quotes",
    "include '~no-such-user/x.gin'": "there is no gin file",
    "import no_such_module": "there is no module",
}


@pytest.mark.parametrize(("line", "advice"), WRONG.items())
def test_a_wrong_line_is_named_in_a_file_and_as_a_flag(line, advice):
    in_file, as_flag = refusal(files=extend(f"# A comment.\n{line}\n")), refusal(line)
    assert "mine.gin:3: " in in_file
    assert f'--gin_bindings="{line}"' in as_flag
    assert advice in in_file
    assert advice in as_flag


@pytest.mark.parametrize("value", ["/data/my scans", "~/data", "train[:10%]", "./data", "mixed_float16", "2024/data"])
def test_an_unquoted_string_shows_the_quoting(value):
    assert f"--gin_bindings=\"DATA_DIR='{value}'\"" in refusal(f"DATA_DIR={value}")


def test_every_fault_is_reported_at_once():
    assert len(refusal("Experiment.seed = -1", "SEED = 1", "optimizer.sgd.nesterov = True").splitlines()) == 3


def test_a_wrong_value_is_blamed_on_the_macro_that_holds_it():
    assert "mine.gin:2: Experiment.seed, set by SEED," in refusal(files=extend("SEED = 0.5\nExperiment.seed = %SEED"))


def test_a_required_macro_can_be_set_later():
    files = extend("SEED = %gin.REQUIRED\nExperiment.seed = %SEED")
    assert values(load("SEED = 3", files=files))["Experiment.seed"] == "3"


def test_values_that_are_only_spelt_differently_are_converted():
    built = load("Experiment.train_steps = 1e5", "LEARNING_RATE = 1", "Experiment.profile_steps = [1, 2.0]").root()
    assert repr((built.train_steps, built.learning_rate, built.profile_steps)) == "(100000, 1.0, (1, 2))"


def test_a_short_selector_must_be_unambiguous():
    assert values(load("convnet.pooling = 'flatten'"))["model.convnet.pooling"] == "'flatten'"
    write("twin.py", "import expkit\nexpkit.register('task', 'convnet')(lambda pooling=1: None)")
    assert "model.convnet, task.convnet" in refusal("import twin", "convnet.pooling = 'flatten'")
