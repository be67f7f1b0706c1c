"""Writes the whole step of simclr_cifar10.gin as StableHLO, with its initial weights and TensorFlow's first losses.

    python -m benchmarks.accelerator.lower FOLDER

It needs TensorFlow but no accelerator and no data: the images are random.
"""

import argparse
import dataclasses
import json
import re
import tempfile
from pathlib import Path

import numpy as np

from expkit.runtime import startup


def lower(folder: Path, bindings: list[str], checked_steps: int) -> None:
    """Writes step.mlir, step.json and state.npz.

    The program takes images, labels, the step number, the learning rate and the state. It returns the logs, followed by
    the parts of the state that `updates` in step.json lists.
    """
    startup.load()
    import tensorflow as tf

    from expkit import experiment
    from expkit.config import spec, syntax
    from expkit.session.session import Session
    from expkit.training.loop import Loop
    from expkit.training.stepper import Stepper

    source = syntax.read(["simclr_cifar10.gin"], [*bindings, "Experiment.xla = True"])
    with spec.load(source, experiment.COMPONENT) as checked:
        loop = Loop(Session(checked), None)
        program = loop.stepper.lowered("stablehlo")
        batches = list(loop.stepper.batches(0, tf.distribute.InputContext()).take(max(checked_steps, 1)))
        arguments = batches[0], tf.constant(0, tf.int64), tf.zeros([])
        traced = loop.session.strategy.run(lambda: [loop.stepper.step.whole.get_concrete_function(*arguments)])[0]
        variables = {id(variable.handle): variable for variable in traced.variables}
        state = [variables[id(handle)].numpy() for handle in traced.captured_inputs]

        # The reference losses are computed without XLA, so that they are independent of the lowered program.
        loop.session.experiment = dataclasses.replace(loop.session.experiment, xla=False)
        plain = Stepper(loop.session, loop.update, 0)
        logs = [plain.run(step, 1, 1.0) for step in range(checked_steps)]

    aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", program)
    description = {
        "updates": [int(parameter) - 4 for parameter, _ in sorted(aliases, key=lambda alias: int(alias[1]))],
        "precision": loop.session.precision,
        "rates": [row["learning_rate"] for row in logs],
        "losses": [row["train/total_loss"] for row in logs],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "step.mlir").write_text(program)
    (folder / "step.json").write_text(json.dumps(description))
    first = {name: np.stack([batch[name] for batch in batches]) for name in ("image", "label")}
    np.savez_compressed(folder / "state.npz", *state, **first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch_size", type=int, default=512)
    parser.add_argument("--precision", default="mixed_bfloat16", choices=["float32", "mixed_bfloat16"])
    parser.add_argument("--checked_steps", type=int, default=3, help="TensorFlow takes these too, for comparison.")
    parser.add_argument("--bindings", nargs="+", default=[])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        images = np.random.default_rng(0).integers(256, size=(2048, 32, 32, 3), dtype=np.uint8)
        np.savez(path := f"{scratch}/images.npz", x_train=images, y_train=np.arange(len(images)) % 10)
        bindings = [
            "Experiment.train_data = @dataset.npz",
            f"dataset.npz.path = {path!r}",
            "Experiment.eval_data = None",
            "Experiment.schedule = @schedule.constant",
            f"Experiment.batch_size = {arguments.batch_size}",
            f"Experiment.precision = {arguments.precision!r}",
        ]
        lower(arguments.folder, [*bindings, *arguments.bindings], arguments.checked_steps)


if __name__ == "__main__":
    main()
