import pytest
import tensorflow as tf

import expkit
from tests.runs_on_disk import TOY, load, rows, steps, tensors

pytestmark = pytest.mark.bare

BEST = ["action.keep_best.metric='score'", "action.keep_best.direction='max'"]


def scripted(scores, actions, *bindings, mode="train", **options):
    fixed = [
        "import tests.training.scripted",
        "Experiment.task=@task.scripted",
        f"task.scripted.scores={scores!r}",
        f"Experiment.train_steps={len(scores)}",
        f"Experiment.actions=[{', '.join(f'@action.{name}' for name in actions)}]",
        "Experiment.eval_every=1",
        "Experiment.optimizer=@optimizer.sgd",
        "optimizer.sgd.momentum=0",
        "LEARNING_RATE=1",
    ]
    return expkit.run(TOY, [*fixed, *bindings], mode, "run", **options)


def interrupted_after(step, scores, actions, *bindings):
    with pytest.raises(expkit.Preempted):
        scripted(scores, [*actions, "preempt"], *bindings, f"action.preempt.step={step}")
    scripted(scores, actions, *bindings)


@pytest.mark.slow
@pytest.mark.bare("export")
def test_nan_never_wins_and_the_best_survives_a_restart(workdir):
    interrupted_after(3, ["nan", 0.5, 0.875, 0.75, "nan", 0.875, "inf"], ["keep_best"], *BEST)
    assert load("run/best/best.json") == {"step": 3, "metric": "eval/score", "direction": "max", "value": 0.875}
    serve = tf.saved_model.load("run/best/saved_model").signatures["serving_default"]
    assert serve(point=tf.zeros([1, 4]))["output"].numpy().tolist() == [[3] * 4]
    assert expkit.run(mode="eval", run_dir="run", checkpoint="best")["eval/score"] == 0.875
    assert rows("run")[0]["eval/score"] is None


@pytest.mark.slow
@pytest.mark.bare("export")
def test_the_watcher_can_keep_the_lowest(workdir):
    bindings = [BEST[0], "action.keep_best.direction='min'", "action.keep_best.export=False"]
    scripted([3, 1, 2], ["keep_best"], *bindings, "Experiment.eval_every=None", "Experiment.checkpoint_every=1")
    assert not (workdir / "run/best").exists()
    expkit.run(mode="eval", run_dir="run")
    assert load("run/best/best.json")["step"] == 2


@pytest.mark.slow
def test_patience_survives_a_restart_and_an_early_stop_is_final(workdir):
    settings = ["metric='eval/score'", "direction='max'", "patience=3", "min_delta=0.1"]
    arguments = [0.5, 0.9, 0.7, 0.95, "nan", 2, 2], ["early_stopping"]
    bindings = [f"action.early_stopping.{setting}" for setting in settings]
    interrupted_after(3, *arguments, *bindings)
    record = load("run/run.json")
    assert (record["status"], record["step"], steps("run")[-1]) == ("completed", 5, 5)
    assert "Stopped early" in record["message"]
    assert scripted(*arguments, *bindings) == {"global_step": 5}


@pytest.mark.slow
def test_a_plateau_lowers_the_rate_that_is_really_applied(workdir):
    settings = ["metric='score'", "direction='min'", "patience=2", "factor=0.5", "cooldown=1", "min_scale=0.3"]
    interrupted_after(3, [1] * 10, ["reduce_on_plateau"], *(f"action.reduce_on_plateau.{s}" for s in settings))
    rates = [1, 1, 1, 0.5, 0.5, 0.5, 0.3, 0.3, 0.3, 0.3]
    assert [row["learning_rate"] for row in rows("run")] == pytest.approx(rates)
    assert tensors("run")["model:clocked/weight"] == pytest.approx(-sum(rates))


@pytest.mark.slow
def test_with_a_steering_action_the_evaluation_cadence_is_a_training_setting(workdir):
    bindings = ["action.early_stopping.metric='score'", "action.early_stopping.direction='max'"]
    with pytest.raises(expkit.Preempted):
        scripted([1] * 4, ["early_stopping", "preempt"], *bindings, "action.preempt.step=1")
    with pytest.raises(expkit.UsageError, match="eval_every: 1 -> 2"):
        scripted([1] * 4, ["early_stopping"], *bindings, "Experiment.eval_every=2")


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        (
            "action.early_stopping.metric='scor'",
            "Did you mean 'eval/score'.*There are: eval/examples, eval/left_out, eval/score",
        ),
        ("Experiment.eval_every=None", "needs Experiment.eval_every"),
    ],
)
def test_a_metric_that_will_never_come_fails_up_front(workdir, binding, message):
    bindings = ["action.early_stopping.metric='score'", "action.early_stopping.direction='max'", binding]
    with pytest.raises(expkit.UsageError, match=message):
        scripted([1], ["early_stopping"], *bindings)
    assert not (workdir / "run").exists()
