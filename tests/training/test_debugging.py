"""What a researcher sees when a task of their own goes wrong."""

import pytest

TASK = """
import keras
import tensorflow as tf

import expkit


@expkit.register("task", "mine")
class Mine(expkit.Task):
    def build(self, data):
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="only")])

    def loss(self, model, batch, step):
        output, late = model(batch["point"]), tf.cast(step.number >= 3, tf.float32)
        loss, logs = tf.reduce_mean(tf.square(output)), {"mean": tf.reduce_mean(batch["point"])}
        LINE
        return loss, logs
MORE
"""


@pytest.fixture
def mine(cli, workdir):
    def run(line="pass", *bindings, more="", code=0, run_dir="run"):
        (workdir / "mine.py").write_text(TASK.replace("LINE", line).replace("MORE", more))
        config = "import mine\nimport tests.toy\nExperiment.task = @task.mine\nExperiment.train_data = @dataset.blobs\n"
        (workdir / "mine.gin").write_text(config + "Experiment.train_steps = 6\nExperiment.log_every = 6\n")
        flags = [f"--gin_bindings={binding}" for binding in bindings]
        return cli("--gin_file=mine.gin", "--mode=train", f"--run_dir={run_dir}", *flags, code=code)

    return run


@pytest.mark.slow
def test_an_eager_task_can_print_the_values_of_every_step(mine):
    printed = mine("print('step is', int(step.number), output.numpy().shape)", "Experiment.eager = True").stdout
    assert [line for line in printed.splitlines() if "step is" in line] == [f"step is {n} (128, 1)" for n in range(6)]


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_exception_shows_the_users_line_first(mine, eager):
    text = mine("loss += batch['pont']", f"Experiment.eager = {eager}", code=1).stderr
    error = text[text.index("Error") :].splitlines()
    assert error[0].endswith("mine.py, line 16, in loss:")
    assert error[1:3] == ["    loss += batch['pont']", "KeyError: 'pont'"]
    assert "Traceback" not in text[: text.index("Error")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("logs['ratio'] = 1 / (1 - late); loss += logs['ratio']", "the log train/ratio, which is inf"),
        ("loss += tf.sqrt((1 - late) * loss)", "the gradient or update of "),
    ],
)
@pytest.mark.slow
def test_a_non_finite_loss_names_what_went_wrong_first(mine, line, cause):
    assert cause in mine(line, code=1).stderr
