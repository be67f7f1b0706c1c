"""Successive halving and waves: what trains how far, and that nothing but the config decides it."""

import random
import shutil
from pathlib import Path

import pytest

import expkit
from expkit import report
from tests.runs_on_disk import csv_rows
from tests.studies.fakes import Killed, weight_after, weight_of, write
from tests.studies.test_scheduler import CHILD, drawn, exported, weights

pytestmark = pytest.mark.bare

HALVING = "sweep.pruning = True\nsweep.metric = 'loss'\nExperiment.train_steps = 9"
# With a target of 99, the highest rate is the best at every rung.
GRID = f"{HALVING}\nsweep.grid = {{'RATE': [4, 9, 1, 7, 3, 8, 2, 6, 5]}}"
SEARCH = f"{HALVING}\nsweep.search = {{'RATE': ('uniform', 0, 20)}}\nsweep.trials = 14"


def standing(folder="runs/it"):
    """Returns the status, the step and the score of each run."""
    runs = report.read(Path(folder)).runs
    return {own.name: (own.status, own.step, own.last.get("eval/loss")) for own in runs}


def steps():
    return {name: (status, step) for name, (status, step, _) in standing().items()}


def told():
    return [(trial.params, trial.state.name, trial.value, trial.intermediate_values) for trial in drawn()]


def table(capsys):
    return capsys.readouterr().out.rpartition("Trials: ")[2].partition("\nFiles")[0]


@pytest.mark.bare("export")
@pytest.mark.slow
def test_a_third_of_a_grid_goes_on_at_each_rung_and_no_step_is_trained_twice(world, run, capsys):
    write(target=99.0, first=GRID)
    run("first.gin", jobs=2)
    assert steps() == {
        "RATE=9": ("completed", 9),
        **{f"RATE={rate}": ("pruned", 3) for rate in (7, 8)},
        **{f"RATE={rate}": ("pruned", 1) for rate in range(1, 7)},
    }
    assert (len(world.steps), weights(), exported()) == (
        9 + 2 * 3 + 6,
        {"RATE=9": weight_after(9, steps=9)},
        ["RATE=9"],
    )
    assert [" ".join(line.split()) for line in table(capsys).splitlines()[:4]] == [
        "1 of 9 runs done, 8 pruned, the best first by eval/loss",
        "RATE runs eval/loss",
        "9 1 18",
        "7 1 (pruned at step 3 of 9)",
    ]
    world.trained()
    run("first.gin")
    expkit.run(run_dir="runs/it")
    assert (world.drain(), world.trained(), steps()["RATE=7"]) == (None, [], ("pruned", 3))


@pytest.mark.slow
def test_a_pruned_trial_is_never_ranked_although_its_score_is_the_best(world, capsys):
    write(target=9.0, first=GRID)  # The rate 9 has no loss after one step, and 3 after three.
    expkit.run("first.gin", run_dir="runs/it")
    (ranking,) = report.read(Path("runs/it")).rankings
    assert [group.runs[0].name for group in ranking.order] == [ranking.run.name] == ["RATE=7"]
    for files in ((), "first.gin"):
        assert expkit.run(files, mode="status", run_dir="runs/it")["done"] == 9
        assert "done     pruned at step 3 of 9" in capsys.readouterr().out
    assert expkit.run("first.gin", mode="clean", run_dir="runs/it")["runs"] == 0


@pytest.mark.slow
def test_settings_compete_by_their_mean_over_seeds_and_folds(run):
    # After one step, seed 0 alone would choose the rate 5, and seed 400 alone the rate 1.
    grid = "sweep.grid = {'RATE': [1, 3, 5]}\nsweep.seeds = [0, 400, 200]\nsweep.folds = 2\nsweep.rungs = 2"
    write(first=f"{HALVING}\n{grid}\nExperiment.train_steps = 3")
    run("first.gin", jobs=3)
    assert sorted(weights()) == [f"RATE=3,seed={seed},fold={fold}" for seed in (0, 200, 400) for fold in (0, 1)]
    assert [len(csv_rows(path)) for path in Path("runs/it").glob("out_of_fold/*/*.csv")] == [2] * 3


@pytest.mark.slow
def test_only_finished_trials_become_parents_and_a_child_can_halve_too(run):
    write(target=99.0, first=GRID, second=f"{CHILD}\n{GRID}\nsweep.rungs = 2\nsweep.reduction_factor = 9")
    run("second.gin")
    assert weights() == {"first/RATE=9": 81, "second/first.RATE=9,RATE=9": 162}


@pytest.mark.slow
@pytest.mark.bare("export")
def test_a_search_is_the_same_with_any_jobs_in_a_queue_and_after_kills(world, capsys):
    write(target=99.0, first=SEARCH)

    def outcome(*files, **options):
        shutil.rmtree("runs", ignore_errors=True)
        while True:
            try:
                expkit.run(["first.gin", *files], run_dir="runs/it", **options)
                assert world.drain() is None
                return told(), standing(), table(capsys), exported()
            except Killed:
                world.queue.clear()

    alone = outcome()
    assert [state for _, state, _, _ in alone[0]].count("COMPLETE") == 2
    assert outcome(jobs=3) == outcome("slurm.gin") == alone

    chance, kills = random.Random(0), []

    def dies(path):
        kills.append(draw := chance.random())
        if draw < 0.15:
            raise Killed
        return draw < 0.4

    world.dies = dies
    assert outcome(jobs=2) == outcome("slurm.gin") == alone
    assert min(kills) < 0.15 and any(0.15 < draw < 0.4 for draw in kills)


@pytest.mark.parametrize("pruning", [True, False])
@pytest.mark.slow
def test_raising_the_budget_in_the_middle_of_a_wave_gives_the_search_that_had_it_at_once(world, pruning):
    write(target=99.0, first=f"{SEARCH}\nsweep.wave = 6\nsweep.trials = 12\nsweep.pruning = {pruning}")
    expkit.run("first.gin", run_dir="runs/it")
    at_once = told(), {name: own for name, own in standing().items() if own[0] == "completed"}
    shutil.rmtree("runs")
    for budget in (1, 8, 12):
        expkit.run("first.gin", f"sweep.trials = {budget}", run_dir="runs/it")
    assert (told(), {name: own for name, own in standing().items() if own[0] == "completed"}) == at_once


@pytest.mark.slow
def test_a_search_moves_away_from_settings_that_diverge_and_they_are_no_failure(world):
    space = "sweep.search = {'RATE': ('log', 1, 1e8)}\nsweep.metric = 'loss'"  # Half of it diverges.
    write(first=f"{space}\nsweep.trials = 25\nExperiment.train_steps = 1")
    expkit.run("first.gin", run_dir="runs/it")
    assert sum(state == "FAIL" for _, state, _, _ in told()[10:]) <= 4


@pytest.mark.bare("export")
def test_a_grid_does_not_repeat_a_trial_that_has_diverged_and_fails_if_all_have(world, run):
    write(first=f"{HALVING}\nsweep.grid = {{'RATE': [10000, 1]}}")
    run("first.gin")
    before = Path("runs/it/RATE=10000/run.json").read_text()
    run("first.gin")
    assert (Path("runs/it/RATE=10000/run.json").read_text(), exported()) == (before, ["RATE=1"])
    with pytest.raises(expkit.RunError, match=r"No trial of .* has a finite loss"):
        run("first.gin", "sweep.grid = {'RATE': [10000]}")


@pytest.mark.slow
def test_a_run_that_is_always_killed_fails_in_the_end(world, run):
    write(first=f"{HALVING}\nsweep.grid = {{'RATE': [1, 2]}}\nExperiment.train_steps = 90")
    world.dies = lambda path: path.name == "RATE=1"
    with pytest.raises(expkit.RunError, match=r"1 run\(s\) failed"):
        run("first.gin")
    assert steps() == {"RATE=1": ("failed", 5), "RATE=2": ("completed", 90)}


def test_other_validation_data_decides_a_rung_anew(world):
    write(target=99.0, first=f"{HALVING}\nsweep.grid = {{'RATE': [1, 2, 3]}}\nsweep.rungs = 2")
    expkit.run("first.gin", run_dir="runs/it")
    write(target=3.0)
    expkit.run("first.gin", run_dir="runs/it")
    assert weight_of("runs/it/RATE=1") == weights()["RATE=1"] == 9


def test_a_wrong_metric_is_refused_after_the_first_run_of_a_wave(world):
    write(first=f"{SEARCH}\nsweep.metric = 'los'")
    with pytest.raises(expkit.UsageError, match="there is no 'los'"):
        expkit.run("first.gin")
    assert len(world.trained()) == 1


def test_a_folder_rounds_a_sampled_value_and_its_config_does_not(world):
    write(first=f"{SEARCH}\nsweep.trials = 1")
    expkit.run("first.gin", run_dir="runs/it")
    rate = drawn()[0].params["RATE"]
    assert repr(rate) in Path(f"runs/it/000-RATE={rate:.3g}/config.gin").read_text()
