"""Existing scripts as jobs: their words, inputs, scores, output and signals."""

import math
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import expkit
from expkit import report
from expkit.jobs import scores
from expkit.runs import score_names
from expkit.runs.events import Events
from tests.jobs.project import ran
from tests.runs_on_disk import holding, load, rows
from tests.studies.project import replace

SCRIPT = """
import json, sys
import script_model

def unused():
    return 1

def main():
    print("script", file=open("ran.log", "a"))
    out, rate = (word.partition("=")[2] for word in sys.argv[1:3])
    score = script_model.score(float(rate)) + float(open("offset.txt").read())
    with open(out + "/metrics.jsonl", "w") as file:
        file.writelines(json.dumps({"epoch": n, "loss": 1 / n, "val_acc": score - 1 / n}) + "\\n" for n in (1, 2))
    json.dump({"val_acc": score, "test_acc": -score, "name": "text"}, open(out + "/result.json", "w"))
    print("Trained with", rate)

if __name__ == "__main__":
    main()
"""
SWEEP = """Job.command = ['python', 'train.py', '--out={output}', '--lr={LR}', '--notes=notes.txt']
sweep.grid = {'LR': [0.1, 0.3]}
sweep.metric = 'val_acc'
"""


def shell(script, *words, bindings=(), **options):
    Path("job.sh").write_text(script)
    Path("job.gin").write_text(f"Job.command = {['sh', 'job.sh', '{output}', *words]!r}\n")
    return expkit.run("job.gin", bindings, **{"run_dir": "run", **options})


def test_a_python_script_is_swept_ranked_and_rerun_by_what_it_reaches(here, capsys):
    files = {"train.py": SCRIPT, "offset.txt": "0", "notes.txt": "a", "sweep.gin": SWEEP}
    files["script_model.py"] = "def score(rate):\n    return 1 - (rate - 0.3) ** 2\n\ndef spare():\n    return 0\n"
    for name, text in files.items():
        Path(name).write_text(text)
    assert expkit.run("sweep.gin", run_dir="it")["LR=0.1/val_acc"] == pytest.approx(0.96) and len(ran()) == 2
    assert "Trained with 0.1" in Path("it/LR=0.1/logs/command.log").read_text()
    (ranking,) = report.read(Path("it")).rankings
    assert (ranking.goal.metric, ranking.run.name) == ("eval/acc", "LR=0.3")
    assert ranking.run.curves["train/loss"].values.tolist() == [1, 0.5] and ranking.run.last["test/acc"].value == -1

    replace("train.py", "return 1", "return 2")
    replace("script_model.py", "return 0", "return 2")
    assert expkit.run("sweep.gin", mode="status", run_dir="it")["done"] == 2
    for name, old, new, reason in [
        ("script_model.py", "** 2", "** 4", "code of script_model (score)"),
        ("train.py", "Trained", "Done", "code of train (main)"),
        ("offset.txt", "0", "1", "content of offset.txt"),
        ("notes.txt", "a", "b", "content of notes.txt"),
    ]:
        replace(name, old, new)
        assert expkit.run("sweep.gin", mode="status", run_dir="it")["to do"] == 2 and reason in capsys.readouterr().out
        Path(name).write_text(files[name])


def test_values_arrive_as_text(workdir):
    odd = """a "b" 'c' $(touch pwned) `id`; * {LR} \\n"""
    words = ["{ODD}", "--x={ODD}", "{LIST}", "{{LR}}", "${HOME}", '{"a": {LR}}', "{seed}", "--api-key", "canary-12"]
    bindings = [f"ODD = {odd!r}", "LIST = [1, 'b c']", "LR = 1e-3", "Job.seed = 4"]
    shell('out=$1; shift; for word; do printf "%s\\n" "$word"; done | tee "$out/words"', *words, bindings=bindings)
    expected = [odd, f"--x={odd}", "1", "b c", "{LR}", "${HOME}", '{"a": 0.001}', "4", "--api-key", "canary-12"]
    assert Path("run/output/words").read_text().splitlines() == expected and not Path("pwned").exists()
    assert holding("canary", "run") == ["run/output/words"]


def test_a_command_keeps_its_output_between_attempts_unless_its_inputs_change(workdir):
    script = 'echo x >> "$1/attempts"; echo "$1/attempts" > "$1/where"; test $(wc -l < "$1/attempts") = 3 || exit 9'
    for text in (f"{script} ", script, script):
        with pytest.raises(expkit.RunError, match="The command exited with 9"):
            shell(text)
        assert not Path("run/output").exists()
    shell(script)
    assert Path(Path("run/output/where").read_text().strip()).read_text() == "x\n" * 3
    assert [path.read_text() for path in Path("run/set_aside").rglob("attempts")] == ["x\n"]


def test_declared_inputs_count_and_may_not_be_written(workdir):
    Path("table.txt").write_text("1")
    script, declared = 'echo "{\\"n\\": $(cat table.txt)}" > "$1/result.json"', ["Job.inputs = ['table.txt']"]
    assert shell(script, bindings=declared)["n"] == 1
    Path("table.txt").write_text("2")
    assert shell(script, bindings=declared)["n"] == 2
    with pytest.raises(expkit.RunError, match=r"content of table.txt changed while the job ran"):
        shell('echo 3 > "$2"', "table.txt")
    shell('echo 4 > "$2"', "table.txt", bindings=["Job.ignored = ['table.txt']"])
    with pytest.raises(expkit.RunError, match="PermissionError: A job may not change its inputs"):
        shell(f"{sys.executable} -c \"open('table.txt', 'w')\"", "table.txt")
    assert Path("table.txt").read_text() == "4\n"


def test_what_a_command_creates_under_one_of_its_words_is_no_input(workdir):
    for _ in range(2):
        shell('echo x >> ran.log; mkdir -p "$2"; date +%N > "$2/file"', "cache")
    assert ran() == ["x"]


@pytest.mark.slow
@pytest.mark.parametrize(("sweeps", "sent"), [(False, signal.SIGTERM), (True, signal.SIGINT), (False, signal.SIGKILL)])
def test_a_signal_reaches_the_script_and_no_process_stays(start, sweeps, sent):
    Path("job.sh").write_text(
        'test -e "$1/saved" && exit\ntrap \'touch "$1/saved"; exit 0\' TERM\nsleep 100 &\necho $! > pid\nwait'
    )
    Path("job.gin").write_text("Job.command = ['sh', 'job.sh', '{output}', '{seed}']\n" + "sweep.seeds = 1" * sweeps)
    command, deadline = start("--gin_file=job.gin", "--run_dir=run"), time.monotonic() + 60
    while not (Path("pid").exists() and Path("pid").read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    sleeper = psutil.Process(int(Path("pid").read_text()))
    command.send(sent)
    command.wait(-9 if sent == signal.SIGKILL else 75)
    while sleeper.is_running() and sleeper.status() != "zombie":
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list(Path().glob("run/**/[!.]*/output")) and not Path("run/output").exists()
    if sent != signal.SIGKILL:
        start("--gin_file=job.gin", "--run_dir=run").wait(0)
        assert len([path for path in Path().glob("run/**/output/saved") if ".expkit" not in path.parts]) == 1


def test_curves_come_from_tensorboards_events(workdir):
    import tensorflow as tf

    Events(Path("made/train")).scalars(3, {"epoch_loss": 0.5})
    with tf.summary.create_file_writer("made/validation").as_default():
        tf.summary.scalar("epoch_accuracy", 0.25, 3)
        tf.summary.text("config", "no number", 3)
        tf.summary.flush()
    shell('cp -r made/* "$1"')
    assert rows("run") == [{"step": 3, "train/loss": 0.5, "eval/accuracy": 0.25}] and load("run/run.json")["step"] == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_scores_are_read_as_any_program_writes_them(workdir, encoding):
    Path("result.json").write_text('{"a": 1, "b": {"c": NaN}, "d": true, "e": [1]}\r\n', encoding)
    Path("metrics.jsonl").write_text('{"step": 1, "a": 2}\r\n\r\n{"step": 1, "a": 3}\r\n{"step": 2, "a', encoding)
    found = scores.in_file(workdir)
    assert found.keys() == {"a", "b/c"} and math.isnan(found["b/c"])
    assert scores.curves(workdir, found) == {1: {"eval/a": 3}}


def test_numbers_in_quotes_are_numbers(workdir):
    Path("result.json").write_text('{"a": "0.9", "b": {"c": "-1e-3"}, "model": "r50", "day": "2024_01", "d": "1,5"}')
    Path("metrics.jsonl").write_text('{"step": "10", "a": "0.5", "note": "x\u2028y"}', "utf-8")
    assert scores.in_file(workdir) == {"a": 0.9, "b/c": -0.001}
    assert scores.curves(workdir, {}) == {10: {"eval/a": 0.5}}


def test_lines_that_give_no_curve_are_counted(workdir, caplog):
    Path("metrics.jsonl").write_text('{"a": 1}\n\n{"a": 2,}\n[{"a": 3}]\n')
    assert scores.curves(workdir, {}) == {1: {"eval/a": 1}}
    assert "2 line(s) of metrics.jsonl, first line 3" in caplog.text


@pytest.mark.parametrize("text", ["", "{'a': 1}", "[1]", '{"a": 1, "a": 2}', '{"a": 0,9}'])
def test_scores_that_cannot_be_read_fail_the_job(workdir, text):
    Path("result.json").write_text(text)
    with pytest.raises(expkit.RunError, match=r"result.json"):
        scores.in_file(workdir)


def test_a_score_of_a_test_split_is_known_in_any_spelling():
    names = ["test_f1", "f1_test", "f1/test", "Test/f1", "test.f1", "val_f1", "f1", "latest_f1", "ood/f1"]
    assert list(map(score_names.full, names)) == [*["test/f1"] * 5, "eval/f1", "eval/f1", "eval/latest_f1", "ood/f1"]


RESUMING = """
step=$(cat "$1/step" 2>/dev/null || echo 0)
while [ "$step" -lt "$2" ]; do step=$((step + 1)); echo "$3" >> steps.log; done
echo "$step" > "$1/step"
echo "{\\"accuracy\\": $((step * $3))}" > "$1/result.json"
"""
HALVING = "sweep.grid = {'GAIN': [1, 3, 2]}\nsweep.metric = 'accuracy'\nsweep.pruning = True\nsweep.rungs = 2\n"


def test_a_command_that_resumes_by_itself_takes_part_in_halving(here):
    Path("job.sh").write_text(RESUMING)
    Path("job.gin").write_text(
        HALVING + "Job.command = ['sh', 'job.sh', '{output}', '{steps}', '{GAIN}']\nJob.steps = 6"
    )
    for _ in range(2):
        assert expkit.run("job.gin", run_dir="run") == {"GAIN=3/global_step": 6, "GAIN=3/accuracy": 18}
        assert sorted(Path("steps.log").read_text().split()) == ["1"] * 2 + ["2"] * 2 + ["3"] * 6
    assert [path.parent.name for path in Path("run").glob("*/output")] == ["GAIN=3"]


def test_the_score_of_a_rung_never_passes_for_the_final_one(here):
    Path("job.sh").write_text(f'[ -e "$1/step" ] && exit 0\n{RESUMING}')
    Path("job.gin").write_text(
        HALVING + "Job.command = ['sh', 'job.sh', '{output}', '{steps}', '{GAIN}']\nJob.steps = 6"
    )
    with pytest.raises(expkit.UsageError, match="there is no 'eval/accuracy'"):
        expkit.run("job.gin", run_dir="run")


@pytest.mark.parametrize(
    ("words", "message"),
    [("", "needs a training run, or a command that resumes"), (", '{steps}'", "each needs the other")],
)
def test_halving_needs_a_budget_to_pass(here, words, message):
    Path("job.gin").write_text(f"{HALVING}Job.command = ['true', '{{GAIN}}'{words}]")
    with pytest.raises(expkit.UsageError, match=message):
        expkit.run("job.gin", run_dir="run")
