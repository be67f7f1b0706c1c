"""The swap rule."""

import pytest

from tests.config.configs import digest, extend, load, refusal, values, write

CIFAR = ["simclr_cifar10.gin"]
SGD = "Experiment.optimizer = @optimizer.sgd"


def test_a_flag_or_a_later_file_may_swap_what_an_include_configured():
    for checked in (
        load(SGD, files=CIFAR),
        load(files=[*CIFAR, write("sgd.gin", SGD)]),
        load(files=[write("mine.gin", f"include 'simclr_cifar10.gin'\n{SGD}")]),
    ):
        assert "lars" not in checked.text(defaults=True)


def test_a_swap_takes_nested_components_and_macros_with_it():
    swapped = load("Experiment.train_data = @dataset.digits", "Experiment.eval_data = None", files=CIFAR)
    assert "DATA_DIR" not in swapped.text(defaults=True)


@pytest.mark.parametrize("order", [1, -1])
def test_a_source_may_not_configure_what_it_swaps_out(order):
    lines = ["optimizer.adam.beta_1 = 0.5", SGD][::order]
    assert "never uses @optimizer.adam" in refusal(*lines)
    assert "never uses @optimizer.adam" in refusal(files=extend("\n".join(lines)))


def test_a_component_may_be_configured_before_it_is_selected():
    assert values(load(SGD, files=extend("optimizer.sgd.momentum = 0.5")))["optimizer.sgd.momentum"] == "0.5"


@pytest.mark.parametrize("name", ["sgd", "lars", "adamw"])
def test_a_sweep_selects_among_components_that_each_have_a_file(name):
    for each in ("sgd", "lars", "adamw"):
        write(f"{each}.gin", f"Experiment.optimizer = @optimizer.{each}\noptimizer.{each}.weight_decay = 0.25")
    files = extend("include 'sgd.gin'\ninclude 'lars.gin'\ninclude 'adamw.gin'")
    chosen = f"Experiment.optimizer = @optimizer.{name}"
    assert digest(chosen, files=files) == digest(files=["simclr.gin", f"{name}.gin"])


def test_a_macro_that_has_lost_its_reader_cannot_be_set():
    files = extend("Experiment.learning_rate = 0.5")
    load(files=files)
    assert "reads the macro %LEARNING_RATE" in refusal("LEARNING_RATE = 0.1", files=files)


@pytest.mark.parametrize("line", ["LEARNING_RATE = 0.5", "Experiment.optimizer = @optimizer.sgd"])
def test_a_setting_above_the_include_that_undoes_it_is_refused(line):
    message = refusal(files=[write("mine.gin", f"{line}\ninclude 'simclr.gin'")])
    assert "mine.gin:1: " in message
    assert "below the last `include`" in message
    assert "below the last `include`" in refusal(line, "include 'simclr.gin'", files=[])


def test_a_setting_above_the_include_that_swaps_its_component_is_refused():
    write("sgd.gin", SGD)
    assert "mine.gin:2: " in refusal(files=extend("optimizer.adam.beta_1 = 0.5\ninclude 'sgd.gin'"))


def test_a_base_that_is_included_again_cannot_undo_a_file():
    write("a.gin", "include 'simclr.gin'\nLEARNING_RATE = 0.5")
    write("b.gin", "include 'simclr.gin'\nExperiment.seed = 1")
    assert "a.gin:2: LEARNING_RATE has no effect" in refusal(files=["a.gin", "b.gin"])
    assert digest(files=["simclr.gin", "b.gin"]) == digest("Experiment.seed = 1")


def test_a_key_set_twice_in_one_file_warns(caplog):
    assert load(files=extend("Experiment.seed = 1\nExperiment.seed = 2")).root().seed == 2
    assert "mine.gin:2: Experiment.seed is set again on line 3" in caplog.text


def test_steps_win_over_epochs_and_a_later_epoch_count_is_refused():
    files = extend("Experiment.train_steps = 5")
    assert "Experiment.train_epochs" not in load(files=files).settings
    assert "Also set Experiment.train_steps = None" in refusal("Experiment.train_epochs = 2", files=files)
    assert load("Experiment.train_epochs = 2", "Experiment.train_steps = None", files=files).root().train_epochs == 2


def test_a_binding_without_a_scope_reaches_the_scopes_that_lack_one():
    found = values(load("dataset.tfds.labels = False", "eval/dataset.tfds.labels = True", files=CIFAR))
    assert (found["train/dataset.tfds.labels"], found["eval/dataset.tfds.labels"]) == ("False", "True")


def test_a_default_component_can_be_configured():
    files = [write("bare.gin", "Experiment.task = @task.simclr\nExperiment.train_data = @dataset.digits")]
    assert values(load("model.resnet.depth = 18", files=files))["model.resnet.depth"] == "18"
