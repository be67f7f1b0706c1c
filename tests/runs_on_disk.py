"""Shorthand for making runs of the toy task and reading them, without expkit's own readers."""

import csv
import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import tensorflow as tf

import expkit

TOY = Path(__file__).with_name("toy.gin")
BLANK = TOY.with_name("blank.gin")
TWO_REPLICAS = ["Experiment.strategy = @strategy.mirrored", "strategy.mirrored.cpu_replicas = 2"]


def flags(*bindings):
    return [f"--gin_bindings={binding}" for binding in bindings]


def toy(*bindings, mode="train", run_dir="run"):
    """Returns the command line for the toy task."""
    where = [f"--run_dir={run_dir}"] if run_dir else []
    return [f"--gin_file={TOY}", f"--mode={mode}", *where, *flags(*bindings)]


def load(path):
    return json.loads(Path(path).read_text())


def csv_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def holding(text, folder="."):
    """Returns the files below `folder` that have `text` in their name or their bytes."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return sorted(str(path) for path in files if text in str(path) or text.encode() in path.read_bytes())


def settings(run):
    return {key: setting["value"] for key, setting in load(Path(run, "run.json"))["settings"].items()}


def trials(sweep):
    return [Path(sweep, entry["name"]) for entry in load(Path(sweep, "sweep.json"))["trials"]]


def exported(folder):
    """Returns the runs below `folder` that have an export."""
    return sorted(path.parent.parent for path in Path(folder).glob("**/export/saved_model"))


def steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("ckpt-*"))


def evaluated(folder):
    return sorted(int(path.stem[7:]) for path in Path(folder).glob("result_*.json"))


def rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def tensors(run, step=None):
    """Returns a checkpoint's arrays by variable name; by default the newest."""
    folder = Path(run, "checkpoints", f"ckpt-{steps(run)[-1] if step is None else step}")
    with tempfile.TemporaryDirectory() as plain:  # TensorFlow's reader takes brackets in a path for a pattern.
        reader = tf.train.load_checkpoint(shutil.copytree(folder, f"{plain}/copy"))
        return {
            f"{group}:{entry['name']}": reader.get_tensor(f"{group}/{index}")
            for group, entries in load(folder / "manifest.json")["variables"].items()
            for index, entry in enumerate(entries)
        }


def bits(run, step=None):
    return {name: array.tobytes() for name, array in tensors(run, step).items()}


def assert_same_run(run, reference):
    assert bits(run) == bits(reference)
    assert Path(run, "metrics.jsonl").read_text() == Path(reference, "metrics.jsonl").read_text()


def without_export():
    """Returns a context in which training in this process skips the export, which takes a fifth of a short run."""
    return mock.patch("expkit.training.trainer.Trainer.exports", False)


def assert_resumes_from(step, run, copy, files=(), bindings=()):
    """Takes a `copy` of a finished run back to its checkpoint at `step`, from where it must end with the same bits."""
    shutil.copytree(run, copy)
    for later in steps(copy)[steps(copy).index(step) + 1 :]:
        shutil.rmtree(Path(copy, "checkpoints", f"ckpt-{later}"))
    with without_export():
        expkit.run(files, bindings, "train", copy)
    assert load(Path(copy, "run.json"))["attempts"][-1]["first_step"] == step < steps(copy)[-1]
    assert_same_run(copy, run)


def assert_resumes_exactly(bindings, files=BLANK):
    """Trains in the working directory without a stop as `whole`, and from its step 5 again as `resumed`."""
    bindings = ["import tests.toy", *bindings, "Experiment.log_every = 1", "Experiment.checkpoint_every = 5"]
    expkit.run(files, [*bindings, "Experiment.keep_checkpoints = None"], "train", "whole")
    assert_resumes_from(5, "whole", "resumed", files, bindings)


def weights(run):
    return expkit.load(run).model.get_weights()
