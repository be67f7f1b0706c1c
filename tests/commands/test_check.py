"""--mode=check, and the mistakes in a user's component that are caught before the first step."""

import textwrap

import pytest

import expkit
from tests.runs_on_disk import TOY, toy
from tests.shrunk import UNTRACED

pytestmark = pytest.mark.bare


def with_component(workdir, code, binding, mode):
    header = "import itertools, keras, numpy as np, tensorflow as tf, expkit, expkit.data\nfrom tests.toy import Toy\n"
    (workdir / "faulty.py").write_text(header + textwrap.dedent(code))
    return expkit.run(TOY, ["import faulty", *binding.split(";")], mode)


def task(hook):
    code = "@expkit.register('task', 'faulty')\nclass Faulty(Toy):\n" + textwrap.indent(textwrap.dedent(hook), "    ")
    return code, "Experiment.task=@task.faulty"


def loss_plus(term):
    return task(f"def loss(self, model, batch, step):\n    return super().loss(model, batch, step)[0] * {term}, {{}}")


@pytest.mark.slow
@pytest.mark.bare("forecast")
def test_check_reports_and_leaves_nothing(cli, workdir):
    stderr = cli(*toy(f"Experiment.mirror='{workdir}/copy'", mode="check", run_dir=None)).stderr
    for line in (
        "103 examples; label int32[], point float32[4]; 3 classes",
        "75 trainable, 16 not",
        "20 steps of 16",
        "Evaluated one batch",
        "Exported and loaded again",
        "interrupted at step 2 equals",
    ):
        assert line in stderr
    assert "Warning" not in stderr
    assert not list(workdir.iterdir())


NOISY_DATA = """
    @expkit.register("dataset", "noisy")
    class Noisy(expkit.data.IndexedSource):
        def __init__(self):
            self.info = expkit.DataInfo(50, {"point": tf.TensorSpec([4]), "label": tf.TensorSpec([], tf.int32)})

        def read(self, index):
            return {"point": np.random.normal(size=4).astype("float32"), "label": 0}
"""
FORGETFUL_ACTION = """
    @expkit.register("action", "forgetful")
    class Forgetful(expkit.Action):
        calls = 0

        def __call__(self, results, control):
            self.calls += 1
            control.rate_scale = 1 / self.calls
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("component", "cause"),
    [
        (loss_plus("tf.random.uniform([])"), "@task.faulty uses the stateful random op RandomUniform"),
        ((NOISY_DATA, f"Experiment.train_data=@dataset.noisy;{UNTRACED}"), "@dataset.noisy.* gives another 'point'"),
        ((FORGETFUL_ACTION, "Experiment.actions=[@action.forgetful];Experiment.log_every=1"), "@action.forgetful"),
    ],
    ids=["tf.random", "reader", "action"],
)
def test_check_names_what_breaks_exact_resume(workdir, component, cause):
    with pytest.raises(expkit.RunError, match=cause):
        with_component(workdir, *component, "check")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("component", "message"),
    [
        (loss_plus("keras.random.uniform([])"), "seed generator that is not part of its model"),
        (loss_plus("tf.ones([16])"), r"the loss has shape \(16,\)"),
        (
            task("""
                scale = tf.Variable(1.0, name='outsider')
                def loss(self, model, batch, step):
                    return super().loss(model, batch, step)[0] * self.scale, {}
            """),
            "neither trained nor saved: outsider",
        ),
        (
            task("def evaluate(self, model, batch, rng):\n    return {'x': tf.reduce_mean(batch['point'])}"),
            "one number per example",
        ),
        (task("def build(self, data):\n    return keras.Sequential([keras.layers.Dense(3)])"), "that is built"),
    ],
    ids=["global seed", "vector loss", "outside variable", "batch mean", "unbuilt"],
)
def test_a_task_that_breaks_its_contract_fails_before_the_first_step(workdir, component, message):
    with pytest.raises(expkit.UsageError, match=message):
        with_component(workdir, *component, "train_then_eval")
    assert not list(workdir.glob("runs/*"))


@pytest.mark.slow
def test_a_wrong_training_flag_is_noticed(workdir, capsys):
    evaluate = "def evaluate(self, model, batch, rng):\n    return {'x': model(batch['point'], training=True)[:, 0]}"
    with pytest.raises(expkit.UsageError, match=r"Faulty.evaluate changes the model \(network/norm/moving_mean\)"):
        with_component(workdir, *task(evaluate), "train_then_eval")
    loss = "def loss(self, model, batch, step):\n    return tf.reduce_mean(model(batch['point'])), {}"
    code, binding = task(loss)
    with_component(workdir, code, f"{binding};{UNTRACED}", "check")
    assert "never updates its averages" in capsys.readouterr().err


@pytest.mark.slow
def test_a_users_hook_may_branch_on_tensors(workdir):
    component = task("""
        def loss(self, model, batch, step):
            loss, logs = super().loss(model, batch, step)
            if step.number > 3:
                loss = loss * 2
            return loss, logs
    """)
    assert with_component(workdir, *component, "train") == {"global_step": 20}
