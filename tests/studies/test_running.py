"""Sweeps through the command line, with real processes."""

import os
import signal

import psutil
import pytest
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

import expkit
from expkit.runtime import machine
from tests.runs_on_disk import assert_same_run, csv_rows, exported, load, settings, toy, trials

pytestmark = pytest.mark.bare


def grid(*rates, **options):
    return [*toy(f"sweep.grid={{'LEARNING_RATE': {list(rates)}}}", **options), "--jobs=2"]


def hparams_view(folder):
    """Returns what TensorBoard's HParams view lists: for each trial its settings and its metrics."""
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload()
    provider = data_provider.MultiplexerDataProvider(events, str(folder))
    context = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(slice_size=99, allowed_statuses=api_pb2.Status.values())
    groups = list_session_groups.Handler(RequestContext(), context, "", request).run().session_groups
    return {g.name: (dict(g.hparams), {value.name.tag: value.value for value in g.metric_values}) for g in groups}


@pytest.mark.slow
@pytest.mark.bare("description")
def test_a_grid_survives_a_failure_reports_and_is_evaluated(cli, workdir):
    sweep = workdir / "run"
    failed = cli(*grid(1e38, 0.02), code=1).stderr
    assert "1 run(s) failed:\n  LEARNING_RATE=1e+38: The loss is nan" in failed
    assert [row["status"] for row in csv_rows(sweep / "report.csv")] == ["failed", "completed"]

    printed = cli(*grid(0.02, mode="eval"), "--checkpoint=10").stdout
    accuracy = load(sweep / "LEARNING_RATE=0.02/result_10.json")["eval/accuracy"]
    assert f"LEARNING_RATE=0.02  global_step 10  eval/accuracy {accuracy:.4g}" in printed
    view = hparams_view(sweep)
    settings, metrics = view["LEARNING_RATE=0.02"]
    assert settings["LEARNING_RATE"].number_value == 0.02
    assert "train/total_loss" in metrics and "learning_rate" not in metrics
    assert list(view) == ["LEARNING_RATE=0.02", "LEARNING_RATE=1e+38"]


@pytest.mark.slow
def test_a_trial_on_local_workers_equals_the_same_run_alone(cli, workdir):
    settings = ["Experiment.train_steps=2", "local_workers.count=2"]
    alone = cli(*toy(*settings, mode="train_then_eval", run_dir="alone"))
    cli(*toy(*settings, "sweep.seeds=1", mode="train_then_eval"))
    assert load("run/seed=0/run.json")["attempts"][0]["workers"] == 2
    assert_same_run("run/seed=0", "alone")
    assert load("run/seed=0/result.json") == load("alone/result.json") and alone.stdout.count("Result") == 1


@pytest.mark.slow
@pytest.mark.bare("export")
def test_ctrl_c_saves_every_trial_and_edits_do_not_reach_queued_ones(start, cli, workdir):
    config = workdir / "sweep.gin"
    config.write_text("sweep.seeds = 3\nExperiment.actions = [@action.gate]\n")
    (workdir / "gate").write_text("4")
    trials = [workdir / f"run/seed={seed}" for seed in range(3)]
    never_hand_over = "from expkit.runtime import handover; handover.announce = lambda: None"  # So the third waits.
    sweep = start(*toy(), "--gin_file=sweep.gin", "--jobs=2", setup=never_hand_over)
    sweep.until(lambda: sum("step 4/" in log.read_text() for log in workdir.glob("run/*/logs/train.log")) == 2)
    children = psutil.Process(sweep.pid).children()
    sweep.send(signal.SIGINT)
    sweep.wait(75)
    assert len(children) == 2
    assert not any(child.is_running() for child in children)
    assert [load(trial / "run.json")["status"] for trial in trials[:2]] == ["preempted"] * 2

    config.write_text("LEARNING_RATE = 9\n")
    (workdir / "gate").write_text("99")
    cli("--run_dir=run", "--mode=train", "--jobs=2")
    records = [load(trial / "run.json") for trial in trials]
    assert [len(record["attempts"]) for record in records] == [2, 2, 1]
    assert {record["settings"]["Experiment.learning_rate"]["value"] for record in records} == {"0.02"}

    assert [load(trial / "export/saved_model/export.json")["step"] for trial in trials] == [20] * 3

    cli("--run_dir=run", "--mode=export", "--checkpoint=5", "--jobs=2")
    assert [load(trial / "export/saved_model/export.json")["step"] for trial in trials] == [5] * 3


@pytest.mark.slow
def test_check_lists_the_trials_and_writes_nothing(cli, workdir):
    checked = cli(*grid(0.1, 0.2, mode="check"))
    assert "LEARNING_RATE=0.2  LEARNING_RATE = 0.2" in checked.stdout
    assert not list(workdir.iterdir())


@pytest.mark.slow
def test_the_next_trial_starts_while_the_last_one_finishes(cli, workdir):
    setup = """
        import pathlib, time
        from expkit.runs.results import Results
        from expkit.runtime import memory_limit
        memory_limit.available_bytes, write = lambda: 2**50, Results.write
        def held(*arguments):
            while not pathlib.Path("run/width=2/run.json").exists():
                time.sleep(0.01)
            return write(*arguments)
        Results.write = held
    """
    log = cli(*toy("sweep.grid={'toy.width': [1, 2]}", mode="train_then_eval"), setup=setup).stderr
    assert log.index("Started width=2") < log.index("Finished width=1")


@pytest.mark.slow
def test_a_trial_that_times_out_is_shown_so_and_resumes_without_the_timeout(cli, workdir):
    (workdir / "gate").write_text("2")
    sweep = ("sweep.seeds=1", "Experiment.train_steps=4", "Experiment.actions=[@action.gate]")
    assert "0 of 1 (timed out)" in cli(*toy(*sweep, "sweep.timeout=0.2"), code=1).stdout
    assert "timed out after sweep.timeout = 0.2 s" in cli("--mode=status", "--run_dir=run").stdout
    (workdir / "gate").write_text("1000")
    assert "1 of 1 runs done" in cli(*toy(*sweep)).stdout
    assert [path.name for path in (workdir / "run").glob("seed=*")] == ["seed=0"]


@pytest.mark.slow
@pytest.mark.bare("export", "pictures")
def test_a_search_with_halving_shares_a_process_and_its_winner_has_the_bits_of_a_run_alone(cli, workdir):
    folder = workdir / "a? 100%"
    (workdir / "base.gin").write_text(
        "include 'classify.gin'\ntask.classification.encoder = @model.mlp\ntask.classification.augment = None\n"
        "task.classification.dropout = 0.2\nExperiment.train_steps = 8\nExperiment.ema_decay = 0.9\n"
        "Experiment.actions = [@action.keep_best]\naction.keep_best.metric = 'loss'\n"
    )
    (workdir / "search.gin").write_text(
        "include 'base.gin'\nsweep.search = {'LEARNING_RATE': ('log', 1e-4, 1e-2)}\nsweep.metric = 'loss'\n"
        "sweep.trials = 3\nsweep.pruning = True\n"
    )
    shown = cli("--gin_file=search.gin", f"--run_dir={folder}").stdout
    assert shown.count("(pruned at step 1 of 8)") == 2
    (winner,) = exported(folder)
    assert [attempt["last_step"] for attempt in load(winner / "run.json")["attempts"]] == [1, 3, 8]
    assert len({own["pid"] for run in trials(folder) for own in load(run / "run.json")["attempts"]}) == 1
    assert '"matrix"' in (folder / "report.html").read_text() and not list(folder.rglob("confusion_matrix.png"))

    rate = settings(winner)["Experiment.learning_rate"]
    cli("--gin_file=base.gin", f"--gin_bindings=LEARNING_RATE={rate}", "--run_dir=alone", "--mode=train_then_eval")
    assert_same_run(winner, workdir / "alone")
    assert load(winner / "result.json") == load(workdir / "alone/result.json")


def test_the_threads_of_a_search_do_not_depend_on_its_jobs(workdir, monkeypatch):
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS")
    monkeypatch.setattr(machine, "cores", lambda: 6)
    report = """echo '{"threads": '$TF_NUM_INTRAOP_THREADS'}' > "$0/result.json" """
    job = f"Job.command = ['sh', '-c', {report!r}, '{{output}}', '{{X}}']\n"
    job += "sweep.metric = 'threads'\nsweep.direction = 'max'"
    sweeps = {
        "search": "sweep.search = {'X': ('uniform', 0, 1)}\nsweep.trials = 2",
        "grid": "sweep.grid = {'X': [0, 1]}",
    }
    for (name, sweep), threads in zip(sweeps.items(), (6, 3), strict=True):
        (workdir / f"{name}.gin").write_text(f"{job}\n{sweep}")
        expkit.run(f"{name}.gin", run_dir=name, jobs=2)
        assert [load(path)["threads"] for path in workdir.glob(f"{name}/*/output/result.json")] == [threads] * 2
    assert "TF_NUM_INTRAOP_THREADS" not in os.environ
