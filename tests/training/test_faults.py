"""No kill, damaged file or failed write costs work that was saved."""

import shutil

import pytest
import tensorflow as tf

import expkit
from benchmarks import faults
from tests.processes import Process
from tests.runs_on_disk import TOY, assert_same_run, bits, evaluated, load, rows, steps, toy
from tests.training.short_runs import EAGER, LINE, line

pytestmark = pytest.mark.bare

KILL_AT = """
    import os, signal
    from expkit.storage import atomic
    original = atomic.{function}
    def hook(*arguments):
        if "{marker}" in str(arguments[0]) and {condition}:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)
    atomic.{function} = hook
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    Process(*line(mode="train_then_eval"), cwd=folder).wait(0)
    return folder / "run"


@pytest.fixture
def run(workdir, whole):
    return shutil.copytree(whole, workdir / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "marker", "condition"),
    [
        ("_flush", ".ckpt-10.", "True"),
        ("_delete", ".ckpt-10.", "True"),
        ("_delete", ".ckpt-5.", "arguments[0].exists()"),
        ("_flush", ".run.json.", "'\"step\": 10' in arguments[0].read_text()"),
        ("_flush", ".saved_model.", "True"),
        ("_flush", ".result_20.json.", "True"),
    ],
    ids=["written", "renamed", "pruning", "record", "export", "result"],
)
@pytest.mark.bare("export", "description", "pictures")
def test_a_kill_in_each_phase_of_writing(cli, workdir, whole, function, marker, condition):
    command = line("Experiment.keep_checkpoints=1", mode="train_then_eval")
    cli(*command, setup=KILL_AT.format(function=function, marker=marker, condition=condition), code=-9)
    run = workdir / "run"
    assert steps(run)
    assert load(run / "run.json")["format_version"] == 2
    cli(*command)
    assert_same_run(run, whole)
    assert load(run / "result.json") == load(run / "result_20.json") == load(whole / "result.json")
    assert not list(run.rglob("*.draft"))


@pytest.mark.slow
@pytest.mark.bare("export")
def test_a_kill_during_an_export_leaves_the_previous_one(cli, run):
    setup = KILL_AT.format(function="_flush", marker=".saved_model.", condition=True)
    cli("--run_dir=run", "--mode=export", "--checkpoint=5", setup=setup, code=-9)
    assert load(run / "export/saved_model/export.json")["step"] == 20
    assert tf.saved_model.load(run / "export/saved_model").signatures["serving_default"]


def flip_a_bit(folder):
    path = next(folder.glob("variables.data*"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "truncated": lambda folder: next(folder.glob("variables.data*")).write_bytes(b"short"),
    "flipped": flip_a_bit,
    "no index": lambda folder: (folder / "variables.index").unlink(),
    "empty manifest": lambda folder: (folder / "manifest.json").write_text(""),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_falls_back_loudly(run, whole, damage, capsys):
    DAMAGE[damage](run / "checkpoints/ckpt-20")
    expkit.run(TOY, LINE, "train", "run")
    stderr = capsys.readouterr().err
    assert "ckpt-20 is damaged" in stderr
    assert "Resuming from step 15" in stderr
    assert_same_run(run, whole)
    assert (run / "set_aside/1-damaged/checkpoints/ckpt-20").is_dir()


def test_without_a_sound_checkpoint_the_run_does_not_start_over(cli, run):
    for step in steps(run):
        DAMAGE["truncated"](run / f"checkpoints/ckpt-{step}")
    assert "no sound checkpoint" in cli(*line(), code=1).stderr
    assert steps(run) == [5, 10, 15, 20]


@pytest.mark.slow
def test_a_failed_background_write_exits_1_and_deletes_nothing(cli, workdir):
    # A limit on file size makes the operating system refuse writes, as a full disk does.
    setup = """
        import resource, signal
        from expkit.session.checkpoint import Checkpoint
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        write = Checkpoint.write
        def limited(self, folder):
            if self.step == 10:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
            write(self, folder)
        Checkpoint.write = limited
    """
    command = toy(EAGER, "Experiment.keep_checkpoints=1", "Experiment.train_steps=10", "task.toy.width=4000")
    stderr = cli(*command, setup=setup, code=1).stderr
    assert "ckpt-10 could not be written" in stderr
    assert "Traceback" not in stderr
    assert [path.name for path in (workdir / "run/checkpoints").iterdir()] == ["ckpt-5"]
    assert load(workdir / "run/run.json")["status"] == "failed"
    assert "Resuming from step 5" in cli(*command).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("poison", "message"),
    [("loss + tf.where(step.number == 12, float('nan'), 0.0)", "The loss is nan at step 13"),
     ("loss + tf.sqrt(tf.where(step.number == 14, 0.0, 1.0) * loss)", "is not finite at step 15")],
    ids=["loss", "weights"],
)  # fmt: skip
def test_non_finite_numbers_stop_the_run_and_spare_the_good_checkpoint(cli, workdir, poison, message):
    setup = f"""
        import tensorflow as tf
        from tests.training.linear import Linear
        sound = Linear.loss
        def poisoned(self, model, batch, step):
            loss, logs = sound(self, model, batch, step)
            return {poison}, logs
        Linear.loss = poisoned
    """
    assert message in cli(*line("Experiment.keep_checkpoints=1"), setup=setup, code=1).stderr
    assert steps(workdir / "run") == [10]
    assert load(workdir / "run/run.json")["status"] == "failed"


@pytest.mark.slow
def test_going_back_sets_the_later_work_aside(run, whole):
    changed = [*LINE, EAGER, "LEARNING_RATE=0.5", "Experiment.train_steps=14"]
    expkit.run(TOY, changed, "train", "run", checkpoint=10, allow_changes=True)
    aside = run / "set_aside/1-after-step-10"
    assert (steps(run), steps(aside)) == ([5, 10, 14], [15, 20])
    assert bits(aside) == bits(whole)
    assert (evaluated(run), evaluated(aside)) == ([], [20])
    assert not (run / "result.json").exists()
    assert rows(aside) == rows(whole)
    assert [row["step"] for row in rows(run)] == [2, 4, 6, 8, 10, 12, 14]


@pytest.mark.slow
def test_changed_settings_stop_a_resume_until_they_are_allowed(cli, run, whole):
    command = line(EAGER, "LEARNING_RATE=0.5", "Experiment.train_steps=24")
    stderr = cli(*command, code=2).stderr
    assert "Experiment.learning_rate: 0.02 -> 0.5" in stderr
    assert "Experiment.train_steps: 20 -> 24" in stderr
    assert load(run / "run.json") == load(whole / "run.json")

    cli(*command, "--allow_changes")
    assert [row["learning_rate"] for row in rows(run)[-3:]] == pytest.approx([0.02, 0.5, 0.5])
    change = {"key": "Experiment.learning_rate", "old": "0.02", "new": "0.5", "role": "training"}
    assert change in load(run / "run.json")["attempts"][-1]["changes"]
    assert "LEARNING_RATE = 0.5" in (run / "config.gin").read_text()
    assert "nothing to train" in cli(*command).stderr


@pytest.mark.slow
def test_a_changed_model_is_refused_with_the_variables_named(workdir):
    expkit.run(TOY, [EAGER, "Experiment.train_steps=1"], "train", "run")
    before = load("run/run.json")
    with pytest.raises(expkit.UsageError, match=r"hidden/kernel is float32\[4, 9\], but was saved as float32\[4, 8\]"):
        expkit.run(TOY, "task.toy.width=9", "train", "run", allow_changes=True)
    assert load("run/run.json") == before


@pytest.mark.slow
def test_a_second_trainer_is_refused(start, cli):
    command = line(EAGER, "Experiment.train_steps=100000", "Experiment.actions=[@action.pause]")
    first = start(*command).until("step 2/")
    assert "Another trainer is running" in cli(*command, code=2).stderr
    assert first.code is None


@pytest.mark.slow
def test_eight_launches_at_once_get_eight_directories(start, workdir):
    commands = [line(EAGER, f"Experiment.seed={seed}", "Experiment.train_steps=1", run_dir=None) for seed in range(8)]
    for process in [start(*command) for command in commands]:
        process.wait(0)
    assert [steps(run) for run in workdir.glob("runs/toy-*")] == [[1]] * 8


def test_a_folder_with_other_files_is_refused(cli, workdir):
    (workdir / "run").mkdir()
    (workdir / "run/thesis.tex").touch()
    assert "is not a run directory" in cli(*line(), code=2).stderr
    assert [path.name for path in (workdir / "run").iterdir()] == ["thesis.tex"]


@pytest.mark.slow
def test_saves_can_be_timed(cli, workdir):
    timed = ["checkpoint_every=None", "checkpoint_every_minutes=0.002", "keep_checkpoints=None"]
    cli(*line(EAGER, *(f"Experiment.{binding}" for binding in timed), "Experiment.actions=[@action.pause]"))
    assert len(steps(workdir / "run")) >= 3


@pytest.mark.slow
def test_random_kills_of_trainer_and_watcher(tmp_path):
    tally = faults.survive(tmp_path, kills=5, seed=5)
    assert tally["trainer"] and tally["watcher"]
    assert tally["checkpoints, each evaluated once"] == 25
