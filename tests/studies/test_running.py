"""Sweeps through the command line, with real processes."""

import signal

import optuna
import psutil
import pytest
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

from tests.runs_on_disk import assert_same_run, evaluated, load, toy

ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1"}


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
def test_a_grid_runs_survives_a_failure_grows_and_is_evaluated(cli, workdir):
    sweep = workdir / "run"
    failed = cli(*grid(1e38, 0.02), code=1, environment=ONE_THREAD).stderr
    assert "1 of 2 trials failed" in failed
    assert "LEARNING_RATE=1e+38: The loss is nan" in failed
    cli(*toy(run_dir="alone"), environment=ONE_THREAD)
    assert_same_run(sweep / "LEARNING_RATE=0.02", workdir / "alone")

    grown = cli(*grid(0.02, 0.05), environment=ONE_THREAD).stderr
    assert "2 trials: 1 to run, 1 finished" in grown
    assert len(load(sweep / "LEARNING_RATE=0.02/run.json")["attempts"]) == 1
    assert "0 to run" in cli(*grid(0.02, 0.05), "--gin_bindings=sweep.seeds=1").stderr
    assert "task.toy.width: 8 -> 3" in cli(*grid(0.02, 0.05), "--gin_bindings=toy.width=3", code=2).stderr

    assert "eval/accuracy" in cli(*grid(0.02, 0.05, mode="eval"), "--checkpoint=10").stdout
    assert [evaluated(sweep / f"LEARNING_RATE={rate}") for rate in (0.02, 0.05)] == [[10], [10]]
    settings, metrics = hparams_view(sweep)["LEARNING_RATE=0.05"]
    assert settings["LEARNING_RATE"].number_value == 0.05
    assert {"eval/accuracy", "train/total_loss"} <= set(metrics) and "learning_rate" not in metrics
    assert list(hparams_view(sweep)) == ["LEARNING_RATE=0.02", "LEARNING_RATE=0.05", "LEARNING_RATE=1e+38"]


@pytest.mark.slow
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

    cli("--run_dir=run", "--mode=export", "--checkpoint=5", "--jobs=2")
    assert [load(trial / "export/saved_model/export.json")["step"] for trial in trials] == [5] * 3


@pytest.mark.slow
def test_check_lists_the_trials_and_writes_nothing(cli, workdir):
    checked = cli(*grid(0.1, 0.2, mode="check"))
    assert "LEARNING_RATE=0.2  LEARNING_RATE = 0.2" in checked.stdout
    assert not list(workdir.iterdir())


@pytest.mark.slow
def test_a_search_keeps_to_its_budget_across_launches_and_prunes(cli, workdir):
    folder = workdir / "a? 100%"
    search = ["sweep.metric='loss'", "sweep.direction='min'", "sweep.pruning=True", "Experiment.eval_every=2"]
    fewer_random_trials = "from expkit.studies import search; search._RANDOM_TRIALS = 2"

    def launch(trials, rates, *more, code=0):
        space = f"sweep.search={{'LEARNING_RATE': {rates}, 'Experiment.optimizer': [@optimizer.adam]}}"
        command = toy(*search, space, f"sweep.trials={trials}", *more, run_dir=folder)
        return cli(*command, "--jobs=2", setup=fewer_random_trials, code=code)

    launch(2, ("log", 0.02, 0.05))
    assert "width: 8 -> 3" in launch(3, ("log", 0.02, 0.05), "toy.width=3", code=2).stderr
    (workdir / "gate").write_text("6")  # The third trial goes no further unless it is pruned.
    printed = launch(3, ("log", 1e-9, 1e-8), "Experiment.actions=[@action.gate]").stdout

    (workdir / "search.db").write_bytes((folder / "search.db").read_bytes())
    study = optuna.load_study(study_name="sweep", storage="sqlite:///search.db")
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "COMPLETE", "PRUNED"]
    entries = load(folder / "sweep.json")["trials"]
    assert [entry["outcome"] for entry in entries] == [None, None, "pruned"]
    assert study.trials[0].params != study.trials[1].params
    assert study.trials[0].value == load(folder / entries[0]["name"] / "result.json")["eval/loss"]
    assert "pruned" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("memory", "overlaps"), [(2**50, True), (2**20, False)])
def test_the_next_trial_starts_beside_an_export_if_memory_allows(cli, workdir, memory, overlaps):
    setup = f"""
        import pathlib, time
        from expkit.export.saved_model import Exporter
        from expkit.runtime import memory_limit
        memory_limit.available_bytes, write = lambda: {memory}, Exporter.write
        def held(*arguments):
            while {overlaps} and not pathlib.Path("run/seed=1/run.json").exists():
                time.sleep(0.01)
            write(*arguments)
        Exporter.write = held
    """
    log = cli(*toy("sweep.seeds=2"), setup=setup).stderr
    assert (log.index("Started seed=1") < log.index("Finished seed=0")) == overlaps
    assert len(list(workdir.glob("run/*/export/saved_model/saved_model.pb"))) == 2
