"""The order of jobs, failures, the best setting and searches, on the local kind of engine and through a queue."""

import math
from pathlib import Path

import optuna
import pytest

import expkit
from expkit import report
from expkit.engines import slurm
from expkit.runs.directory import RunDirectory
from expkit.studies import scheduler, search
from tests.runs_on_disk import csv_rows, load
from tests.studies.fakes import Engine, weight_after, weight_of, write
from tests.studies.project import replace

RANKED = "sweep.grid = {'RATE': [1, 2, 4]}\nsweep.metric = 'loss'"
CHILD = "task.adding.parent = %PARENT\nstudy.after = {'PARENT': 'first.gin'}"
FINAL = CHILD.replace("after", "after_best")
SEARCH = "sweep.search = {'RATE': ('uniform', 0, 5)}\nsweep.metric = 'loss'\nsweep.trials = 3"
PAPER = {"first": RANKED, "second": CHILD, "final": FINAL, "paper": "study.parts = ['second.gin', 'final.gin']"}


def weights():
    runs = report.read(Path("runs/it")).runs
    return {run.name: weight_of(run.path) for run in runs if run.status == "completed"}


def exported():
    return sorted(str(path.parents[1].relative_to("runs/it")) for path in Path("runs/it").rglob("saved_model"))


def drawn(database="runs/it/search.db"):
    storage = search._storage(RunDirectory(Path(database).parent), Path(database).name)
    return optuna.load_study(study_name="sweep", storage=storage).trials


@pytest.mark.slow
def test_a_study_builds_on_each_parent_or_on_the_best_and_exports_the_best_of_its_final_stages(run):
    write(**PAPER)
    run("paper.gin", jobs=2)
    assert weights() == {
        **{f"first/RATE={rate}": weight_after(rate) for rate in (1, 2, 4)},
        **{f"second/RATE={rate}": weight_after(1, weight_after(rate)) for rate in (1, 2, 4)},
        "final/RATE=2": weight_after(1, weight_after(2)),
    }
    assert exported() == ["final/RATE=2", "second/RATE=1"]  # The first of two with a loss of 1.


@pytest.mark.slow
def test_a_child_follows_its_parent_and_no_more_than_the_jobs_run_at_once(world):
    write(**PAPER)
    expkit.run("second.gin")
    assert world.trained() == [f"{stage}/RATE={rate}" for rate in (1, 2, 4) for stage in ("first", "second")]
    expkit.run("paper.gin", jobs=2)
    assert world.most_running == 2


@pytest.mark.slow
def test_a_failure_blocks_only_descendants_and_the_same_command_tries_again(world, run, capsys):
    write(**PAPER)
    world.fails = lambda path: path.parts[-2:] == ("first", "RATE=2")
    with pytest.raises(expkit.RunError, match=r"1 run\(s\) failed, so 1 run\(s\) and the stage final could not start"):
        run("paper.gin")
    assert sorted(weights()) == [f"{stage}/RATE={rate}" for stage in ("first", "second") for rate in (1, 4)]
    for files in ((), "paper.gin"):
        counts = expkit.run(files, mode="status", run_dir="runs/it")
        assert (counts["done"], counts["failed"], counts["waiting"]) == (4, 1, 2)
        assert "failed   Told to fail." in capsys.readouterr().out
    world.trained()
    world.fails = lambda path: False
    run("paper.gin")
    assert sorted(world.trained()) == [f"{stage}/RATE=2" for stage in ("final", "first", "second")]


def test_a_run_that_another_process_is_training_is_waited_for(world, run, monkeypatch):
    write(first="sweep.seeds = 2")
    with (held := RunDirectory("runs/it/seed=0")).lock("trainer") as lock:
        RunDirectory("runs/it").internal.mkdir()
        waits = []
        monkeypatch.setattr(scheduler.time, "sleep", lambda _: (waits.append(world.trained()), lock.release()))
        run("first.gin")
    assert (waits, world.trained(), held.exists()) == ([["it/seed=1"]], ["it/seed=0"], True)


def test_running_jobs_are_cancelled_if_the_command_fails(world, monkeypatch):
    write(first="sweep.seeds = 3")
    cancelled = []
    monkeypatch.setattr(Engine, "cancel", lambda self, handles: cancelled.extend(handles))
    monkeypatch.setattr(Engine, "poll", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        expkit.run("first.gin", jobs=2)
    assert [handle.job.directory.path.name for handle in cancelled] == ["seed=0", "seed=1"]


@pytest.mark.parametrize(
    ("bindings", "best"),
    [
        (["sweep.seeds = 2"], ["RATE=2,seed=0", "RATE=2,seed=1"]),
        (["sweep.direction = 'max'", "sweep.grid = {'RATE': [1, 2, 900]}"], ["RATE=1"]),
        (["sweep.metric = None"], ["RATE=2"]),
        (["sweep.metric = None", "sweep.grid = None", "sweep.folds = 2"], ["fold=0", "fold=1"]),
    ],
)
def test_a_sweep_exports_the_setting_that_its_table_and_its_report_rank_first(run, capsys, bindings, best):
    write(first=RANKED)
    run("first.gin", *bindings)
    assert exported() == best
    if "RATE" in "".join(best):
        rate = best[0].partition(",")[0].removeprefix("RATE=")
        (ranking,) = report.read(Path("runs/it")).rankings
        assert [own.name for own in ranking.order[0].runs] == best
        assert capsys.readouterr().out.partition("the best first by eval/loss\n")[2].split("\n")[1].split()[0] == rate


def test_the_table_has_the_mean_over_seeds(run, capsys):
    write(first="sweep.grid = {'RATE': [1]}\nsweep.seeds = [0, 50]")
    run("first.gin")
    assert "1     2     2.75 ± 0.35" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "binding", "message"),
    [
        ("first.gin", "sweep.metric = 'los'", "there is no 'los' in .* There are: eval/loss"),
        ("first.gin", "sweep.metric = 'test/loss'", "test split"),
        ("final.gin", "first:sweep.grid = {'RATE': [800, 900]}", "has a finite loss, so none is the best"),
    ],
)
def test_a_metric_that_cannot_rank_is_refused(run, file, binding, message):
    write(**PAPER)
    with pytest.raises(expkit.UsageError, match=message):
        run(file, binding)


def test_a_search_keeps_to_its_budget_goes_on_and_is_told_each_score(world, run):
    write(first=SEARCH)
    run("first.gin", jobs=2)
    first = world.trained()
    run("first.gin", "sweep.trials = 4")
    assert (len(first), len(world.trained()), len({trial.params["RATE"] for trial in drawn()})) == (3, 1, 4)
    assert [trial.value for trial in drawn()] == [pytest.approx(abs(2 * own.params["RATE"] - 5)) for own in drawn()]


@pytest.mark.slow
def test_a_search_is_told_the_mean_over_seeds_folds_and_parents(run):
    write(first="sweep.grid = {'RATE': [1, 2]}", second=f"{CHILD}\n{SEARCH}\nsweep.seeds = 2\nsweep.folds = 2")
    run("second.gin", "sweep.trials = 1", jobs=3)
    (trial,) = drawn("runs/it/second/search.db")
    ends = [weight_after(trial.params["RATE"], weight_after(rate), seed=seed) for rate in (1, 2) for seed in (0, 1)]
    assert trial.value == pytest.approx(sum(abs(end - 5) for end in ends) / 4)
    assert [len(csv_rows(path)) for path in Path("runs/it/second").glob("out_of_fold/*/*.csv")] == [2] * 4


@pytest.mark.slow
def test_an_edit_begins_another_search_and_undoing_it_finds_the_first(world, run):
    write(first=SEARCH, final=FINAL)
    run("final.gin")
    before = weights()
    best = min(drawn("runs/it/first/search.db"), key=lambda trial: trial.value).params["RATE"]
    assert [value for name, value in before.items() if "final" in name] == [pytest.approx(2 * best + 2)]
    world.trained()
    write(gain=2.0)
    run("final.gin")
    assert (len(world.trained()), len(list(Path("runs/it/first").glob("*.db")))) == (4, 2)
    write()
    run("final.gin")
    assert (world.trained(), weights()) == ([], before)


def test_a_finished_search_is_found_again_without_its_data_or_its_name(world, run):
    write(first=SEARCH)
    run("first.gin")
    world.trained()
    replace("runs/it/sweep.json", '"format_version": 2', '"format_version": 1')
    replace("runs/it/sweep.json", next(iter(load("runs/it/sweep.json")["searches"])), "unknown")
    run("first.gin")
    Path("train.txt").unlink()
    run("first.gin")
    assert (world.trained(), len(weights()), len(list(Path("runs/it").glob("*.db")))) == ([], 3, 1)


def test_a_point_that_is_drawn_again_runs_once(world, run):
    write(first=SEARCH.replace("('uniform', 0, 5)", "[1]"))
    run("first.gin", jobs=2)
    assert (world.trained(), [trial.value for trial in drawn()]) == (["it/000-RATE=1"], [3, 3, 3])


@pytest.mark.slow
def test_failed_and_diverged_trials_count_towards_the_budget_and_are_no_parents(world, run):
    write(first=SEARCH.replace("('uniform', 0, 5)", "[1, 2, 900]") + "\nsweep.sampler = 'random'", second=CHILD)
    world.fails = lambda path: path.name.endswith("RATE=2")
    with pytest.raises(expkit.RunError, match=r"1 run\(s\) failed:"):
        run("second.gin", "first:sweep.trials = 9")
    states = {(trial.params["RATE"], trial.state.name) for trial in drawn("runs/it/first/search.db")}
    assert states == {("1", "COMPLETE"), ("2", "FAIL"), ("900", "FAIL")}
    assert [value for value in weights().values() if not math.isnan(value)] == [2, 4]
    world.trained()
    run("second.gin", "first:sweep.trials = 9")
    assert (world.trained(), len(weights())) == ([], 3)
    counts = expkit.run("second.gin", "first:sweep.trials = 9", "status", "runs/it")
    assert (counts["done"], counts["failed"], counts["to do"]) == (3, 1, 0)


def test_jobs_with_the_same_resources_and_parents_share_an_array(world):
    cases = "sweep.cases = [{'RATE': 1}, {'RATE': 2, 'slurm.memory_gb': 64}]"
    write(first=f"{cases}\nsweep.seeds = 2")
    with pytest.raises(expkit.UsageError, match="RATE=1,seed=0 has none"):
        expkit.run("first.gin")
    Path("site.gin").write_text("slurm.memory_gb = 8")
    assert expkit.run(["site.gin", "first.gin"], run_dir="runs/it") == {}
    found = [(settings.memory_gb, count, settings.options.get("dependency")) for settings, count in world.submitted]
    assert found == [(8, 2, None), (64, 2, None), (64, 1, "afterany:1:2")]
    assert [entry["job"] for entry in load("runs/it/sweep.json")["trials"]] == ["1_0", "1_1", "2_0", "2_1"]


def test_a_long_array_is_divided_and_the_last_job_asks_for_no_gpu(world, monkeypatch):
    monkeypatch.setattr(slurm, "_LONGEST_ARRAY", 2)
    write(first="sweep.seeds = 3\nslurm.options = {'gres': 'gpu:a100:4', 'qos': 'long'}")
    expkit.run("first.gin")
    assert [(count, sorted(settings.options)) for settings, count in world.submitted] == [
        (2, ["comment", "gres", "qos"]),
        (1, ["comment", "gres", "qos"]),
        (1, ["comment", "dependency", "qos"]),
    ]


@pytest.mark.slow
def test_jobs_beyond_the_clusters_limit_are_submitted_later(world, monkeypatch):
    monkeypatch.setattr(slurm, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(slurm.subprocess, "run", lambda command, **_: [world.queue.pop(own) for own in command[1:]])
    write(first="sweep.seeds = 5")
    world.most_queued = 1
    with pytest.raises(expkit.UsageError, match="Nothing is queued"):
        expkit.run(["first.gin", "slurm.gin"], run_dir="runs/it")
    assert not world.queue
    world.most_queued = 3
    expkit.run(["first.gin", "slurm.gin"], run_dir="runs/it")
    assert world.drain() is None
    assert sorted(world.trained()) == [f"it/seed={seed}" for seed in range(5)]


def test_jobs_limits_all_arrays_together(world, monkeypatch):
    monkeypatch.setattr(slurm, "_LONGEST_ARRAY", 2)
    write(first="sweep.seeds = 5")
    expkit.run(["first.gin", "slurm.gin"], jobs=1)
    waits = [settings.options.get("dependency") for settings, _ in world.submitted]
    assert waits == [None, "afterany:1", "afterany:2", "afterany:1:2:3"]


def test_the_config_wins_over_the_shells_sbatch_variables(monkeypatch):
    for name in ("PARTITION", "ACCOUNT", "TIMELIMIT", "MEM_PER_CPU", "QOS", "GRES", "ARRAY_INX"):
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    settings = slurm.Slurm(partition="gpu", memory_gb=1, options={"--qos": "long"})
    overruled = {f"SBATCH_{name}" for name in ("PARTITION", "TIMELIMIT", "MEM_PER_CPU", "QOS", "ARRAY_INX")}
    assert settings.overruled().keys() == overruled
    assert settings.beside().overruled().keys() == overruled | {"SBATCH_GRES"}


def test_the_jobs_of_a_submission_that_slurm_refuses_midway_are_cancelled(world, monkeypatch):
    def sbatch(*arguments):
        if world.submitted:
            raise expkit.UsageError("Slurm refused the job")
        return world.sbatch(*arguments)

    commands = []
    monkeypatch.setattr(slurm, "_sbatch", sbatch)
    monkeypatch.setattr(slurm.subprocess, "run", lambda command, **_: commands.append(command))
    write(**PAPER)
    with pytest.raises(expkit.UsageError, match="refused"):
        expkit.run(["second.gin", "slurm.gin"])
    assert commands == [["scancel", "1_0", "1_1", "1_2"]]


def test_a_queue_does_not_chase_data_that_keeps_changing(world):
    write(first="sweep.seeds = 1")
    world.fails = lambda path: Path("train.txt").write_text(str(len(world.steps))) < 0
    expkit.run(["first.gin", "slurm.gin"], run_dir="runs/it")
    assert "its data or files changed while it was in the queue" in str(world.drain())
    assert len(world.trained()) == 1


def test_a_queue_runs_the_files_and_the_code_that_were_launched(world):
    write(**PAPER)
    expkit.run(["final.gin", "slurm.gin"], run_dir="runs/it")
    write(gain=2.0, final=f"{FINAL}\nRATE = 9")
    assert world.drain() is None
    assert weights()["final/RATE=2"] == weight_after(1, weight_after(2))


@pytest.mark.parametrize(
    ("bindings", "options", "message"),
    [
        (["*:slurm.tasks_per_node = 2", "*:local_workers.count = 2"], {}, "With several Slurm tasks, leave it out"),
        ([], {"checkpoint": 1}, "cannot go back to a checkpoint"),
    ],
)
def test_what_the_job_cannot_do_is_refused_before_anything_is_written(world, bindings, options, message):
    write(**PAPER)
    with pytest.raises(expkit.UsageError, match=message):
        expkit.run("paper.gin", bindings, **options)
    assert not list(Path().glob("runs/*"))
