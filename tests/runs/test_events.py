"""TensorBoard's files hold the current values, and no others. Its own reader is the reference."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from expkit.runs import events
from expkit.runs.directory import RunDirectory
from expkit.runs.sweep import SweepRecord
from expkit.studies import hparams
from tests.report import written
from tests.runs.line import START, edit, run
from tests.runs_on_disk import load, rows


def shown(folder, tag="eval/error"):
    """Returns each folder's values in the order of reading. No purge is applied, since the default server has none."""
    found = {}
    for path in sorted(Path(folder).rglob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in (value for value in event.summary.value if value.tag == tag):
                found.setdefault(path.parent.relative_to(folder).as_posix(), []).append(
                    (event.step, value.simple_value)
                )
    return found


def test_dropping_keeps_the_other_values_and_a_writer_goes_on_after_it(tmp_path):
    writer = events.Events(tmp_path)
    writer.scalars(1, {"a": 1, "b": 2})
    writer.scalars(2, {"a": 3})
    with next(tmp_path.iterdir()).open("ab") as file:
        file.write(b"\xff" * 20)  # As after a kill in mid-write.
    events.drop(tmp_path, lambda step, tag: tag == "b" or step == 2)
    writer.scalars(3, {"a": 4})
    assert (shown(tmp_path, "a"), shown(tmp_path, "b")) == ({".": [(1, 1), (3, 4)]}, {})


def test_scores_are_put_in_the_order_of_their_steps(tmp_path):
    for step, value in [(20, 1), (10, 2), (20, 3)]:
        events.Events(tmp_path).scalars(step, {"a": value})
    events.put_in_order(tmp_path)
    assert shown(tmp_path, "a") == {".": [(10, 2), (20, 3)]}


def test_the_hparams_view_loses_a_trial_that_is_superseded(tmp_path, monkeypatch):
    monkeypatch.setattr("expkit.runs.sweep.Resolver.values", lambda _, entry: entry.settings)
    written.sweep(tmp_path, [(0.1, 0, "completed", 0.5), (0.2, 0, "completed", 0.6)])
    record = SweepRecord.read(folder := RunDirectory(tmp_path))
    for entry in record.trials.values():
        hparams.describe_trial(folder, entry, "")
    record.trials["RATE=0.2,seed=0"].is_superseded = True
    record.write(folder)
    hparams.describe_all(folder, [folder])
    assert [path.parents[1].name for path in tmp_path.glob("*/tensorboard/*tfevents*")] == ["RATE=0.1,seed=0"]


@pytest.mark.slow
def test_only_current_scores_are_shown_after_each_kind_of_change(workdir):
    def check():
        logged = [(row["step"], row["eval/error"]) for row in rows("run") if "eval/error" in row]
        results = sorted((own["global_step"], own["eval/error"]) for own in map(load, workdir.glob("run/result_*")))
        wanted = {"tensorboard/train": logged, "tensorboard/eval": results}
        close = {name: [(step, pytest.approx(value)) for step, value in own] for name, own in wanted.items() if own}
        assert shown("run") == close

    project = edit(START, keep=9, eval_every=2)
    run()
    run(mode="eval", checkpoint=2)
    assert len(shown("run")["tensorboard/train"]) == 3
    check()
    project = edit(project, eval_data=2)
    run()
    check()
    project = edit(project, rate=0.2, steps=4)
    run(checkpoint=2, allow_changes=True)
    check()
    edit(project, rate=0.3)
    run(restart=True)
    check()
