"""Times expkit's lowered step under JAX against the same training in PyTorch, alternately, on a GPU if there is one.

    python -m benchmarks.accelerator FOLDER

FOLDER is what `python -m benchmarks.accelerator.lower` wrote. This needs jax, torch and torchvision, and no TensorFlow.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300, help="Steps in a round. Keep it far above twice the cores.")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory on the same GPU.
    from benchmarks.accelerator import lowered, peer

    step = lowered.LoweredStep(arguments.folder)
    precision = step.description["precision"]
    print(f"{step.device.device_kind}, {len(os.sched_getaffinity(0))} cores, {precision}, batch {step.batch_size}")
    print("First losses, and TensorFlow's:", ", ".join(f"{own:.4f} ({theirs:.4f})" for own, theirs in step.check()))

    images = np.random.default_rng(0).integers(256, size=(50_000, 32, 32, 3), dtype=np.uint8)
    work = images, np.arange(len(images), dtype=np.int32) % 10, arguments.steps
    sides = {"expkit": step.laps(*work), "PyTorch": peer.laps(*work, step.batch_size, precision != "float32")}
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + arguments.rounds):
        for name, laps in sides.items():
            started = time.perf_counter()
            if not np.isfinite(next(laps)):
                raise SystemExit(f"The loss of {name} is not finite.")
            rates[name].append(arguments.steps * step.batch_size / (time.perf_counter() - started))
    for name, values in rates.items():
        print(f"{name}: {statistics.median(values[1:]):,.1f} pairs/s")
    ratios = np.divide(*rates.values())[1:]
    print(f"Ratio: {np.median(ratios):.2f} ({ratios.min():.2f}–{ratios.max():.2f})")


if __name__ == "__main__":
    main()
