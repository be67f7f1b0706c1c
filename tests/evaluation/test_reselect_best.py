"""best/ holds the best checkpoint by the run's present evaluation, whatever has happened to the run."""

import pytest

import expkit
from tests.actions.test_actions import BEST, scripted
from tests.runs.line import START, edit, expected, run, stopped_at
from tests.runs_on_disk import load, steps

pytestmark = pytest.mark.bare

SCORES = [0.25, 0.5, 0.875, 0.75, 0.5, 0.5, 1.0, 0.5]


@pytest.mark.slow
def test_scores_from_another_evaluation_set_are_not_compared(workdir):
    edit(START, keep_best=True, keep=None)
    stopped_at(4)
    earlier = load("run/best/best.json")
    new = edit(START, keep_best=True, keep=None, offset=5.0)
    run()
    candidates = {earlier["step"], 2, 4, 5, 6}
    best = load("run/best/best.json")
    assert best["step"] == min(candidates, key=lambda step: expected(new, step).expected)
    assert best["value"] == expected(new, best["step"])
    assert best["value"] > earlier["value"]
    assert [load(path) for path in workdir.glob("run/set_aside/*/best/best.json")] == [earlier]


@pytest.mark.parametrize("every", [1, 2, 5])
@pytest.mark.slow
@pytest.mark.bare("export")
def test_going_back_finds_the_best_before_that_step(workdir, every):
    settings = [*BEST, "action.keep_best.export=False", f"Experiment.checkpoint_every={every}"]
    scripted(SCORES, ["keep_best"], *settings, "Experiment.keep_checkpoints=None")
    assert load("run/best/best.json")["step"] == 7
    back = 5 if every == 5 else 4
    with pytest.raises(expkit.Preempted, match="Stopped by"):
        scripted(SCORES, ["keep_best", "preempt"], *settings, f"action.preempt.step={back}", checkpoint=back)
    assert (load("run/best/best.json")["step"], load("run/best/best.json")["value"]) == (3, 0.875)


@pytest.mark.slow
@pytest.mark.bare("export")
def test_a_former_best_is_kept_only_while_a_checkpoint_needs_it(workdir):
    settings = [*BEST, "action.keep_best.export=False", "Experiment.checkpoint_every=2"]
    scripted(SCORES, ["keep_best"], *settings, "Experiment.keep_checkpoints=2")
    assert (steps("run"), [path.name for path in workdir.glob("run/former_best/*")]) == ([6, 8], ["step-3"])
    scripted(SCORES, ["keep_best"], *settings, "Experiment.keep_checkpoints=1")
    assert not list(workdir.glob("run/former_best/*"))


@pytest.mark.slow
def test_a_watcher_without_keep_best_still_serves_the_runs(workdir):
    project = edit(START, keep_best=True, eval_every=None)
    run(mode="train")
    START.write()
    run(mode="eval")
    assert load("run/best/best.json")["value"] == expected(project, 2)
