"""Writes SimCLR's steps for CIFAR-10 and ImageNet as StableHLO, with TensorFlow's first losses to check them by.

    python -m benchmarks.accelerator.lower FOLDER

It needs TensorFlow, but no accelerator and no data.
"""

import argparse
import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accelerator.workloads import WORKLOADS, Workload, initial_value
from expkit.runtime import process_state, startup

startup.load()

import tensorflow as tf  # noqa: E402

from expkit import experiment  # noqa: E402
from expkit.config import spec, syntax  # noqa: E402
from expkit.session.session import Session  # noqa: E402
from expkit.training.step import TrainStep  # noqa: E402
from expkit.training.updater import Updater  # noqa: E402

_CHECKED_BATCH, _CHECKED_STEPS, _CHECKED_RATE = 8, 2, 0.01
_EVALUATED_BATCH = 100


class Lowering:
    """One build of an experiment. Its *state* is the variables of the model and the optimizer, and the random keys."""

    def __init__(self, session: Session, workload: Workload) -> None:
        self.session, self.workload, self.update = session, workload, Updater(session.built, session.datasets.training)
        self.state = [*session.model.variables, *self.update.variables["optimizer"], *session.built.keys.values()]

    def describe_state(self) -> list[dict[str, Any]]:
        values = (variable.numpy() for variable in self.state)
        return [
            {
                "shape": v.shape,
                "dtype": v.dtype.name,
                "mean": float(v.mean()),
                "deviation": float(np.ptp(v) and v.std()),
            }
            for v in values
        ]

    def step(self, path: Path) -> dict[str, list[int]]:
        """Writes the step, from images, labels, the step's number, the rate and state to logs and state."""
        step = TrainStep(self.session.built, self.update, xla=True)
        return self._write(path, step.parts[0].on_replica, self._batch(0), tf.constant(0, tf.int64), tf.zeros([]))

    def logits(self, path: Path) -> dict[str, list[int]]:
        """Writes the evaluation. It takes images and state, and returns the probe's logits."""
        task, model = self.session.task, self.session.model
        serve = tf.function(lambda image: task.serve(model, {"image": image})["logits"], jit_compile=True)
        return self._write(path, serve, tf.constant(self.workload.images(_EVALUATED_BATCH)[0]))

    def first_losses(self, described: list[dict[str, Any]]) -> list[float]:
        """They are computed without XLA, and so independently of the lowered program."""
        for index, (variable, entry) in enumerate(zip(self.state, described, strict=True)):
            variable.assign(initial_value(index, entry))
        step = tf.function(TrainStep(self.session.built, self.update, xla=False), autograph=False)
        rate = tf.constant(_CHECKED_RATE)
        return [float(step(self._batch(n), tf.constant(n, tf.int64), rate)[0][0]) for n in range(_CHECKED_STEPS)]

    def _batch(self, seed: int) -> dict[str, tf.Tensor]:
        images, labels = self.workload.images(self.session.built.budget.batch_size, seed)
        return {"image": tf.constant(images), "label": tf.constant(labels)}

    def _write(self, path: Path, function: Any, *arguments: Any) -> dict[str, list[int]]:
        """Returns which variables of the state the program `reads`, and which it `updates`, in its order."""

        def lower() -> None:
            path.write_text(function.experimental_get_compiler_ir(*arguments)("stablehlo"))
            reads.extend(places[id(handle)] for handle in function.get_concrete_function(*arguments).captured_inputs)

        places = {id(variable.value.handle): index for index, variable in enumerate(self.state)}
        reads: list[int] = []
        self.session.built.devices.strategy.run(lower)
        aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", path.read_text())
        first = len(tf.nest.flatten(arguments))
        updates = [reads[int(parameter) - first] for parameter, _ in sorted(aliases, key=lambda alias: int(alias[1]))]
        return {"reads": reads, "updates": updates}


@contextlib.contextmanager
def _built(name: str, bindings: list[str]) -> Iterator[Lowering]:
    data = [
        "import benchmarks.accelerator.described",
        "Experiment.train_data = @dataset.described_images",
        f"dataset.described_images.workload = {name!r}",
        "Experiment.eval_data = None",
        "Experiment.strategy = @strategy.one_device",
        "strategy.one_device.device = 'CPU'",
    ]
    source = syntax.read([WORKLOADS[name].config], [*data, *bindings])
    with process_state.restored(), spec.load(source, experiment.COMPONENT) as checked:
        yield Lowering(Session.of(checked), WORKLOADS[name])


def lower(name: str, folder: Path, batch_size: int, bindings: list[str]) -> None:
    """Writes one workload's programs, and description.json."""
    folder.mkdir(parents=True, exist_ok=True)
    programs = {}
    timed = [*bindings, f"Experiment.batch_size = {batch_size}"]
    with _built(name, timed) as built:
        state, precision = built.describe_state(), built.session.built.devices.precision
        programs["step"] = built.step(folder / "step.mlir")
        rates = []
        if name == "cifar10":
            programs["logits"] = built.logits(folder / "logits.mlir")
            steps = tf.range(built.session.built.budget.total_steps, dtype=tf.int64)
            rates = tf.map_fn(built.update.rates(), steps, fn_output_signature=tf.float32).numpy().tolist()
    with _built(name, [*timed, "Experiment.deterministic_ops = False"]) as built:
        programs["nondeterministic"] = built.step(folder / "nondeterministic.mlir")
    with _built(name, [*bindings, f"Experiment.batch_size = {_CHECKED_BATCH}"]) as built:
        programs["checked"] = built.step(folder / "checked.mlir")
        check = {"batch_size": _CHECKED_BATCH, "rate": _CHECKED_RATE, "losses": built.first_losses(state)}
    description = {
        "workload": name,
        "batch_size": batch_size,
        "evaluated_batch_size": _EVALUATED_BATCH,
        "precision": precision,
        "programs": programs,
        "state": state,
        "check": check,
        "rates": rates,
    }
    (folder / "description.json").write_text(json.dumps(description))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batch_size", type=int, help="By default 512 for CIFAR-10, and 128 for ImageNet.")
    parser.add_argument("--precision", default="mixed_bfloat16", choices=["float32", "mixed_bfloat16"])
    parser.add_argument("--epochs", type=int, default=500, help="For benchmarks.accelerator.train, on 10,000 images.")
    parser.add_argument("--bindings", nargs="+", default=[], help="The PyTorch side does not follow them.")
    arguments = parser.parse_args()
    bindings = [f"Experiment.precision = {arguments.precision!r}", f"Experiment.train_epochs = {arguments.epochs}"]
    for name in arguments.workloads:
        batch_size = arguments.batch_size or WORKLOADS[name].batch_size
        lower(name, arguments.folder / name, batch_size, [*bindings, *arguments.bindings])
        print(f"Wrote {arguments.folder / name}.")


if __name__ == "__main__":
    main()
