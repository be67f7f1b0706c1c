"""Shorthand for making runs of the toy task and reading them, without expkit's own readers."""

import csv
import json
import shutil
import tempfile
from pathlib import Path

import pytest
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


def assert_resumes_exactly(bindings, files=BLANK, step=7):
    """Trains in the working directory without a stop as `whole`, and with a crash after `step` as `resumed`."""
    bindings = ["import tests.toy", *bindings, "Experiment.log_every = 1", "Experiment.checkpoint_every = 5"]
    expkit.run(files, bindings, "train", "whole")
    with pytest.raises(expkit.RunError, match="power"):
        expkit.run(
            files, [*bindings, "Experiment.actions = [@action.crash]", f"crash.step = {step}"], "train", "resumed"
        )
    assert 0 < steps("resumed")[-1] < steps("whole")[-1]
    expkit.run(files, bindings, "train", "resumed")
    assert_same_run("resumed", "whole")


def weights(run):
    return expkit.load(run).model.get_weights()
