"""The command line and `expkit.run`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import expkit
from expkit import registry
from expkit.commands.cli import execute
from expkit.runtime import startup
from tests.data import pictures
from tests.runs_on_disk import TOY, assert_same_run, toy
from tests.shrunk import CONVNET

pytestmark = pytest.mark.bare

RUN = Path(__file__).parents[2] / "run.py"
SHORT = "Experiment.train_steps=2"

OWN = """
import gin
import expkit
from tests import toy

@gin.configurable
def noise(scale=0.0):
    return scale

@expkit.register("task", "own")
class Own(toy.Toy):
    def __init__(self, unused=None):
        super().__init__(noise=noise(0.5))

    def evaluate(self, model, batch, rng):
        return {"noise": noise() + 0 * batch["point"][:, 0]}
"""


def cold(*arguments, cwd, python=()):
    """Runs run.py in a new interpreter, without the settings that this one has made for TensorFlow."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    command = [sys.executable, *python, RUN, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name an experiment"),
        (["simclr.gin"], "Unexpected argument 'simclr.gin'"),
        (["--gin_files=simclr.gin"], "Did you mean '--gin_file'?"),
        (["--gin_file"], "Missing value"),
        (["--gin_file=simclr"], "Did you mean 'simclr.gin'?"),
        (["--gin_file="], "there is no gin file"),
        (["--run_dir=absent"], "absent"),
        ([*toy(), "--run_dir="], "--run_dir is empty"),
        ([*toy(), "--model_dir="], "--run_dir is empty"),
        ([*toy(), "--mode=trian"], "Did you mean 'train'?"),
        ([*toy(), "--checkpoint=last"], "latest, best or"),
        ([*toy(), "--eval_timeout=soon"], "eval_timeout"),
        ([*toy(), "--gin_bindings=Experiment.seed", "=", "1"], "put quotes around"),
        (toy("task.toy.widht=3"), "Did you mean 'width'?"),
        (toy("Experiment.train_data=@dataset.npz"), "dataset.npz.path is required"),
        (toy("Experiment.eval_data={'eval': @dataset.npz}", mode="train_then_eval"), "dataset.npz.path is required"),
        (toy("Experiment.train_data=@dataset.npz", "npz.path='absent.npz'", run_dir=None), "absent.npz"),
        (toy("Experiment.profile_steps=[90, 99]"), '--gin_bindings="Experiment.profile_steps=[90, 99]": '),
    ],
)
@pytest.mark.bare("export", "description", "pictures")
def test_a_wrong_request_exits_2_and_leaves_nothing(workdir, capsys, arguments, message):
    assert execute(arguments) == 2
    printed = capsys.readouterr().err
    assert message in printed
    assert "Traceback" not in printed
    assert set(workdir.rglob("*")) <= {workdir / "runs"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        (["typo/noise.scale=0.1"], "never calls typo/own.noise"),
        (["task.own.unused=@dataset.digits", "digits.split='test'"], "never calls dataset.digits"),
    ],
)
def test_a_binding_that_no_call_receives_stops_the_run_before_its_first_step(cli, workdir, bindings, message):
    (workdir / "own.py").write_text(OWN)
    printed = cli(*toy("import own", "Experiment.task=@task.own", *bindings), code=2).stderr
    assert f'--gin_bindings="{bindings[-1]}"' in printed
    assert message in printed
    assert "Traceback" not in printed
    assert not (workdir / "run").exists()


@pytest.mark.slow
def test_a_binding_for_another_mode_is_fine_and_the_run_finds_its_module_from_anywhere(cli, workdir):
    (workdir / "project").mkdir()
    (workdir / "project/own.py").write_text(OWN)
    (workdir / "project/own.gin").write_text(f"include '{TOY}'\nimport own\nExperiment.task = @task.own\n{SHORT}")
    cli("--gin_file=project/own.gin", "--gin_bindings=noise.scale=0.25", "--mode=train", "--model_dir=run")
    evaluation = cli("--run_dir=.", "--mode=eval", "--checkpoint=latest", cwd=workdir / "run")
    assert re.search(r"eval/noise +0.25", evaluation.stdout)


@pytest.mark.slow
def test_run_can_be_called_repeatedly(workdir):
    first = expkit.run(TOY, SHORT, run_dir="first")
    other = expkit.run([TOY], [SHORT, "LEARNING_RATE = 0.5", "Experiment.precision = 'mixed_bfloat16'"])
    with pytest.raises(expkit.UsageError, match="gin text"):
        expkit.run(TOY, [("Experiment.seed", 1)])
    assert expkit.run(TOY, SHORT) == first != other
    assert (first["global_step"], first["eval/examples"]) == (2, 103)
    assert len(list(workdir.glob("runs/toy-*"))) == 2
    assert expkit.run(run_dir="first") == first
    expkit.run("first/operative_config.gin", mode="train", run_dir="again")
    assert_same_run(workdir / "again", workdir / "first")


def test_list_shows_every_name_with_the_users_own(workdir, capsys):
    assert execute(toy(mode="list", run_dir=None)) == 0
    printed = capsys.readouterr().out
    assert all(f"{selector}: " in printed for selector in registry.components())
    assert "task.toy: Classifies points.\n  width = 8" in printed
    assert re.search(r"log_every = None +# a whole number \(at least 1\) or None \[operating\]", printed)
    assert "  simclr.gin: SimCLR" in printed
    assert set(workdir.rglob("*")) <= {workdir / "runs"}


def test_version(capsys):
    assert execute(["--version"]) == 0
    assert capsys.readouterr().out == f"expkit {expkit.__version__}\n"


@pytest.mark.slow
def test_the_final_scores_are_printed_once_and_all_are_logged(cli, workdir):
    def scores(process):
        return (process.stdout + process.stderr).count("eval/accuracy")

    assert scores(cli(*toy("Experiment.eval_every=10", mode="train_then_eval"))) == 2  # Steps 10 and 20.
    assert "step 20  eval/accuracy" in (workdir / "run/logs/train.log").read_text()
    assert scores(cli("--run_dir=run", "--mode=eval")) == 4  # One for each checkpoint.
    assert scores(cli("--run_dir=run", "--mode=eval", "--checkpoint=10")) == 1
    assert scores(cli(*toy("Experiment.eval_every=20", run_dir="only-trained"))) == 1


@pytest.mark.parametrize("size", [None, 16])
@pytest.mark.slow
@pytest.mark.bare("description")
def test_only_the_message_is_printed_about_a_damaged_image(cli, workdir, size):
    pictures.classes(workdir / "photos", lambda place: (20, 30), cat=20, dog=20)
    damaged = sorted(workdir.glob("photos/cat/*"))[3]
    damaged.write_bytes(damaged.read_bytes()[:60])
    bindings = ["DATA_DIR='photos'", "Experiment.batch_size=2", f"dataset.image_folder.size={size}", *CONVNET]
    printed = cli("--gin_file=classify_folder.gin", *(f"--gin_bindings={b}" for b in bindings), code=2).stderr
    *log, message = printed.splitlines()
    assert message.startswith(f"Error: {damaged} cannot be read")
    assert all(
        line.startswith(("Run directory", "Found no GPU", "Data:", "  train:", "  eval:", "Training", "step"))
        for line in log
    ), printed


@pytest.mark.slow
def test_list_works_in_an_ascii_locale(cli):
    assert "3\\xd73" in cli("--mode=list", setup="import sys; sys.stdout.reconfigure(encoding='ascii')").stdout


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["--help"], 0), (["--version"], 0), (toy("DATA_DIR=/data"), 2), (["--gin_file=absent.gin"], 2)],
)
@pytest.mark.slow
def test_help_and_syntax_errors_do_not_load_tensorflow(workdir, arguments, code):
    process = cold(*arguments, cwd=workdir, python=["-X", "importtime"])
    imported = set(re.findall(r"\| +(\w+)$", process.stderr, re.MULTILINE))
    assert process.returncode == code
    assert "gin" in imported
    assert not imported & {"tensorflow", "keras"}


@pytest.mark.slow
def test_a_cold_start_prints_only_the_log_and_real_warnings(workdir):
    (workdir / "careful.py").write_text("import tensorflow as tf\ntf.get_logger().warning('Mind the gap.')")
    process = cold(*toy(SHORT, "import careful", mode="train_then_eval"), cwd=workdir)
    assert process.returncode == 0, process.stderr
    logged = "".join(path.read_text() for path in workdir.glob("run/logs/*"))
    others = [line for line in process.stderr.splitlines() if line not in logged]
    assert len(others) == 1, process.stderr
    assert "Mind the gap." in others[0]
    assert process.stdout.startswith("\nResult\n")


@pytest.mark.slow
def test_a_run_outlives_the_reader_of_its_output(cli, workdir):
    closed = """
        import os, sys
        reader, writer = os.pipe()
        os.close(reader)
        sys.stdout, sys.stderr = (open(os.dup2(writer, number), "w") for number in (1, 2))
    """
    cli(*toy(SHORT, mode="train_then_eval"), setup=closed)
    assert (workdir / "run/result_2.json").exists()
    cli("--mode=report", "--run_dir=run", setup=closed)
    assert (workdir / "run/report.html").exists()


SLOW_READER = """
import time, tensorflow as tf, expkit, expkit.data

@expkit.register("dataset", "slow")
class Slow(expkit.data.IndexedSource):
    info = expkit.DataInfo(50, {"point": tf.TensorSpec([4]), "label": tf.TensorSpec([], tf.int32)})

    def read(self, index):
        for _ in range(50):
            time.sleep(0.001)
        return {"point": [float("nan")] * 4, "label": 0}
"""


@pytest.mark.slow
def test_the_process_ends_although_files_are_still_being_read(workdir):
    (workdir / "slow.py").write_text(SLOW_READER)
    process = cold(*toy("import slow", "Experiment.train_data=@dataset.slow"), cwd=workdir)
    assert process.returncode == 1
    assert "The loss is nan at step 1" in process.stderr


@pytest.mark.slow
@pytest.mark.bare("export")
def test_edited_code_is_named_and_leaves_the_result_alone(cli, workdir):
    code = "import expkit\nfrom tests.toy import Toy\n@expkit.register('task', 'own')\nclass Own(Toy):\n    pass\n"
    (workdir / "own.py").write_text(code)
    command = toy(SHORT, "import own", "Experiment.task=@task.own", mode="train_then_eval")
    assert "been edited" not in cli(*command).stderr
    result = (workdir / "run/result_2.json").read_text()
    (workdir / "own.py").write_text(
        f"{code}    edited = True\n    def evaluate(self, model, batch, rng):\n        return {{'x': batch['label']}}"
    )
    assert "code of own (" in cli(*command, code=2).stderr
    for flags in ([*command, "--mode=export"], ["--mode=eval", "--checkpoint=latest"]):
        printed = cli(*flags, "--run_dir=run").stderr
        assert "The code of own has been edited" in printed
        assert "cuInit" not in printed
    assert (workdir / "run/result_2.json").read_text() == result
    assert "eval/x" in next(workdir.glob("run/evals/*/result_2.json")).read_text()


def test_start_up_output_is_dropped_only_if_every_start_prints_it():
    noise = "I0000 00:00:1 port.cc:153] oneDNN custom operations are on.\nTo turn them off, set a variable.\n"
    driver = "E0000 00:00:1 cuda_platform.cc:52] failed call to cuInit: UNKNOWN ERROR (303)"
    real = "W0000 00:00:1 allocator.cc:1] Allocation exceeds free memory."
    assert startup.real_warnings(f"{noise}{driver}\n{real}\n", has_gpu=False) == [real]
    assert startup.real_warnings(f"{noise}{driver}\n{real}\n", has_gpu=True) == [driver, real]
