"""Against the real Slurm that tests/with_slurm.sh starts."""

import os
import subprocess
import sys
import time

import pytest

from tests.engines.lab import write_project
from tests.runs_on_disk import assert_same_run, csv_rows, evaluated, holding, load, steps, toy
from tests.studies import project

pytestmark = pytest.mark.skipif(
    not os.environ.get("EXPKIT_TEST_SLURM"), reason="needs Slurm: run tests/with_slurm.sh make test, as root"
)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def until(condition, run):
    deadline = time.monotonic() + 240
    while not condition():
        logs = "\n".join(path.read_text() for path in run.glob("logs/slurm/*.out"))
        assert time.monotonic() < deadline, f"{slurm('squeue')}\n{logs}"
        time.sleep(0.2)


@pytest.mark.slow
def test_two_tasks_requeue_before_the_time_limit_and_finish(cli, workdir):
    run = workdir / "my run"
    settings = ("Experiment.train_steps=40", "Experiment.actions=[@action.gate]", "Experiment.keep_checkpoints=1")
    (workdir / "gate").write_text("12")
    (workdir / "job.gin").write_text("include 'slurm.gin'\nslurm.tasks_per_node = 2\nslurm.watcher = True\n")
    stderr = cli(*toy(*settings, run_dir=run), "--gin_file=job.gin").stderr
    job = stderr.split("Submitted job ")[1].split(".")[0]
    (workdir / "job.gin").write_text("LEARNING_RATE = 5\n")

    until(lambda: run.joinpath("metrics.jsonl").exists() and '"step": 12' in (run / "metrics.jsonl").read_text(), run)
    assert "--signal=USR2@120" in slurm("scontrol", "write", "batch_script", job, "-")
    slurm("scancel", "--signal=USR2", job)  # What Slurm sends before the time limit.
    until(lambda: load(run / "run.json")["attempts"][0]["status"] == "preempted", run)
    (workdir / "gate").write_text("1000")
    until(lambda: not slurm("squeue", "--noheader", f"--name={run.name},watch-{run.name}"), run)

    attempts = load(run / "run.json")["attempts"]
    assert [(a["status"], a["workers"], a["slurm_job"]) for a in attempts] == [
        ("preempted", 2, job),
        ("completed", 2, job),
    ]
    assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job)
    assert set(range(5, 41, 5)) <= set(evaluated(run))
    assert steps(run) == [40]
    assert "slurm" not in (run / "operative_config.gin").read_text()
    cli(*toy(*settings, run_dir="whole"), "--gin_file=local_workers.gin")
    assert_same_run(run, workdir / "whole")


@pytest.mark.slow
def test_what_would_fail_after_the_queue_fails_at_once(cli):
    submit = ("--gin_file=slurm.gin",)
    assert "invalid partition" in cli(*toy("slurm.partition='nope'"), *submit, code=2).stderr.lower()
    assert "12:00:00" in cli(*toy("slurm.time='12:00'"), *submit, code=2).stderr
    cli(*toy(mode="train_then_eval"))
    assert "--allow_changes" in cli(*toy("LEARNING_RATE=1"), *submit, code=2).stderr
    assert "nothing to launch" in cli(*toy(), *submit).stderr


def finished_job(cli, workdir, *bindings, **options):
    """Returns the job's batch script and the output of each task."""
    stderr = cli(*toy(*bindings), "--gin_file=slurm.gin", **options).stderr
    job = stderr.split("Submitted job ")[1].split(".")[0]
    until(lambda: not slurm("squeue", "--noheader", f"--job={job}"), workdir / "run")
    (script,) = workdir.glob("run/logs/slurm/*submission.sh")
    return script.read_text(), [path.read_text() for path in sorted(workdir.glob("run/logs/slurm/*.out"))]


@pytest.mark.slow
def test_tasks_divide_the_nodes_gpus_and_stop_if_cuda_does_not_load(cli, workdir):
    (workdir / "telling.py").write_text("import os\nprint('Sees', os.getenv('CUDA_VISIBLE_DEVICES'), flush=True)\n")
    script, outputs = finished_job(cli, workdir, "import telling", "slurm.gpus_per_node=4", "slurm.tasks_per_node=2")
    assert "--gpus-per-node=4" in script
    assert "per-task" not in script
    assert [output.split("Sees ")[1].split()[0] for output in outputs] == ["0,1", "2,3"]
    for output in outputs:
        assert "Slurm has given this job GPUs, but TensorFlow cannot use them" in output
    assert "Exited with exit code 2" in "".join(outputs)
    assert not (workdir / "run/run.json").exists()


@pytest.mark.slow
def test_a_job_that_submits_another_does_not_pass_on_its_own_shape(cli, workdir):
    parent = {
        "SLURM_JOB_ID": "999",
        "SLURM_GPUS_ON_NODE": "1",
        "SLURM_CPU_BIND": "mask_cpu:0x8000",
        "SLURM_NTASKS": "3",
    }
    finished_job(cli, workdir, environment=parent)
    (attempt,) = load(workdir / "run/run.json")["attempts"]
    assert (attempt["status"], attempt["workers"]) == ("completed", 1)


@pytest.mark.slow
def test_one_submission_runs_a_study_and_a_failed_parent_leaves_nothing_pending(cli, workdir):
    project.write()
    paper, command = workdir / "runs/second", ("--gin_file=second.gin", "--gin_file=slurm.gin")
    (workdir / "fail-LEARNING_RATE=0.01").touch()
    array = cli(*command).stderr.split("Submitted job ")[1].split(".")[0]
    assert slurm("squeue", "--noheader", "--array", f"--job={array}", "--format=%i").split() != [array]
    project.replace("tuning.py", "model.set_weights(", "list(")
    assert "Slurm still has jobs" in cli(*command, code=2).stderr
    until(lambda: not slurm("squeue", "--noheader", "--name=first,second"), paper)

    assert "2 done, 1 failed, 1 waiting." in cli(f"--run_dir={paper}", "--mode=status").stdout
    assert load(paper / "second/LEARNING_RATE=0.02/result.json")["eval/error"] == project.expected(0.02, 0.03)
    assert [row["status"] for row in csv_rows(paper / "report.csv")] == [
        "failed",
        "completed",
        "not started",
        "completed",
    ]


@pytest.mark.slow
def test_a_queued_job_gets_its_secrets_from_the_environment_and_no_file_has_them(cli, workdir):
    (workdir / "private.py").write_text(
        "import os, expkit\nfrom tests.toy import blobs\n\n"
        "@expkit.register('dataset')\n"
        "def private(token: str):\n"
        "    assert token == 'CANARY'.lower() + '1' and os.environ.get('HF_TOKEN', 'x')[-1] == 'x'\n"
        "    assert 'HF_TOKEN' in os.environ or 'SLURM_JOB_ID' not in os.environ\n"
        "    return blobs()\n"
    )
    bindings = ["import private", "Experiment.train_data=@dataset.private", "dataset.private.token='canary1'"]
    bindings += ["slurm.setup=[\"export HF_TOKEN='canary2 $(x'\"]", "Experiment.train_steps=2", "sweep.seeds=1"]
    cli(*toy(*bindings), "--gin_file=slurm.gin")
    until(lambda: not slurm("squeue", "--noheader", "--name=run"), workdir / "run")
    assert (
        load(next(workdir.glob("run/*/run.json")))["status"] == "completed" and (workdir / "run/report.html").exists()
    )
    assert holding("canary", workdir / "run") == []


STEPS = """
import os, sys, time
import expkit

@expkit.register("job")
def note(output, /, number=0):
    while os.path.exists("hold"):
        open("held", "a").write(".") if os.path.getsize("held") <= int(os.getenv("SLURM_RESTART_COUNT", 0)) else 0
        time.sleep(0.02)
    (output / "number.txt").write_text(str(number))
    return {"loss": number}

@expkit.register("job")
def total(output, /, notes: list):
    return {"sum": sum(int(open(f"{note}/number.txt").read()) for note in notes)}
"""
DESCENT = """
import json, sys
output, rate, steps = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
json.dump({"loss": abs(1 - rate) ** steps}, open(f"{output}/result.json", "w"))
"""
JOBS = {
    "steps.py": STEPS,
    "descent.py": DESCENT,
    "note.gin": "import steps\nJob.function = @job.note\n",
    "notes.gin": "include 'note.gin'\nsweep.grid = {'job.note.number': [1, 2, 3, 4]}\n",
    "total.gin": "import steps\nJob.function = @job.total\nstudy.after_all = {'N': 'notes.gin'}\njob.total.notes = %N",
    "search.gin": """Job.command = ['python', 'descent.py', '{output}', '{RATE}', '{steps}']
Job.steps = 4
RATE = 1
sweep.search = {'RATE': ('uniform', 0.1, 1.9)}
sweep.trials = 4
sweep.metric = 'loss'
sweep.pruning = True
sweep.rungs = 2
sweep.reduction_factor = 2
""",
    "paper.gin": "study.parts = ['search.gin', 'total.gin']\n",
}


@pytest.mark.slow
def test_a_search_with_halving_and_jobs_that_do_not_train_run_from_one_submission(cli, workdir):
    """It has more jobs in a stage than the cluster's MaxArraySize, and the shell names a partition that is missing."""
    write_project(workdir, JOBS)
    queue = ("--gin_file=slurm.gin", "--gin_bindings=slurm.partition='main'")
    cli("--gin_file=paper.gin", "--run_dir=queued", *queue, environment={"SBATCH_PARTITION": "missing"})
    table = cli("--gin_file=paper.gin", "--run_dir=here").stdout.partition("\nFiles")[0]
    until(lambda: not slurm("squeue", "--noheader", "--name=queued,search,notes,total"), workdir / "queued")
    assert "2 pruned" in table and load(workdir / "queued/total/base/result.json")["sum"] == 10
    assert any(table in output.read_text() for output in workdir.glob("queued/logs/slurm/*.out"))
    queued, here = ([run.name for run in sorted(workdir.glob(f"{own}/search/0*"))] for own in ("queued", "here"))
    assert queued == here and len(here) == 4


@pytest.mark.slow
def test_a_preempted_job_requeues_itself_and_a_cancelled_one_does_not(cli, workdir):
    write_project(workdir, JOBS | {"hold": "", "held": ""})
    job = cli("--gin_file=note.gin", "--gin_file=slurm.gin", "--run_dir=run").stderr.split("job ")[1].split(".")[0]
    preemptions = int(os.environ.get("EXPKIT_TEST_PREEMPTIONS", 1))
    for starts in range(1, preemptions + 1):
        until(lambda starts=starts: len((workdir / "held").read_text()) == starts, workdir / "run")
        slurm("srun", "--partition=urgent", "--exclusive", "true")
    until(lambda: len((workdir / "held").read_text()) > preemptions, workdir / "run")
    slurm("scancel", job)
    until(lambda: not slurm("squeue", "--noheader", f"--job={job}"), workdir / "run")
    (output,) = workdir.glob("run/logs/slurm/*.out")
    assert output.read_text().count("Saved before being preempted. Requeueing.") == preemptions


@pytest.mark.slow
def test_a_command_that_is_typed_in_an_interactive_step_has_no_peers(workdir):
    probe = f"{sys.executable} -c 'from expkit.runtime import topology as t; print(\"Alone:\", not t.detect())'"
    ours, theirs = os.openpty()
    with subprocess.Popen(["srun", "-n2", "--pty", "sh"], stdin=theirs, stdout=theirs) as shell:
        (workdir / "typed.sh").write_text(f"{probe} >typed\nsrun --overlap -n2 {probe} >nested\n")
        # srun may discard what was typed before its prompt.
        until(lambda: (workdir / "typed").exists() or not os.write(ours, b"sh typed.sh; exit\n"), workdir)
        shell.wait(240)
    os.close(ours), os.close(theirs)
    assert [(workdir / name).read_text() for name in ("typed", "nested")] == ["Alone: True\n", "Alone: False\n" * 2]
