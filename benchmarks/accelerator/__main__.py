"""Times expkit's lowered steps under JAX against the same training in PyTorch, in turns, on a GPU if there is one.

    python -m benchmarks.accelerator FOLDER

FOLDER is what `python -m benchmarks.accelerator.lower` wrote. This needs jax, torch and torchvision, and no TensorFlow.
"""

import argparse
import concurrent.futures
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_OWN = "expkit"
_TARGETS = {"PyTorch, eager, with its loader": 2.0, "torch.compile, on a constant batch": 0.9}
_NONDETERMINISTIC = "expkit without determinism"


def seconds_per_step(steps: Iterator[Any], count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        logs = next(steps)
    if not np.isfinite(float(logs[0])):  # This waits for the device.
        raise SystemExit("A loss is not finite.")
    return (time.perf_counter() - started) / count


def compare(sides: dict[str, Iterator[Any]], rounds: int, seconds: float, queued: int) -> dict[str, np.ndarray]:
    """Returns each side's steps per second in each round, after it has warmed up.

    Args:
        queued: How many batches PyTorch's loader prepares while the others have their turns. They are not timed.
    """
    counts = {}
    for name, steps in sides.items():
        seconds_per_step(steps, 3)
        counts[name] = max(1, round(seconds / seconds_per_step(steps, 3)))
    rates: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, steps in sides.items():
            if "loader" in name:  # Its workers deliver in waves, so a turn takes whole waves.
                seconds_per_step(steps, queued)
                rates[name].append(1 / seconds_per_step(steps, queued))
                time.sleep(min(seconds, queued / rates[name][-1]))  # It refills its queue, on every core.
            else:
                rates[name].append(1 / seconds_per_step(steps, counts[name]))
    return {name: np.array(values) for name, values in rates.items()}


def matrix_rate(precision: str) -> float:
    """Returns the floating-point operations per second of a large product of random matrices."""
    import jax

    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), "float32" if precision == "float32" else "bfloat16")
    product = jax.jit(lambda x: x @ x)
    product(matrix).block_until_ready()
    started = time.perf_counter()
    jax.block_until_ready([product(matrix) for _ in range(20)])
    return 20 * 2 * side**3 / (time.perf_counter() - started)


def measure(lowered: Any, programs: dict[str, Any], rounds: int, seconds: float) -> None:
    from benchmarks.accelerator import peer

    workload, size, precision = lowered.workload, lowered.batch_size, lowered.description["precision"]
    print(f"\n{workload.config}, {precision}, {size} pairs in a batch")
    checked = lowered.check(programs["checked"])
    print("  First losses, and TensorFlow's:", ", ".join(f"{own:.4f} ({theirs:.4f})" for own, theirs in checked))
    data = workload.images(4 * max(size, 512))
    eager, compiled = _TARGETS
    sides = {
        _OWN: lowered.steps(programs["step"], *data),
        _NONDETERMINISTIC: lowered.steps(programs["nondeterministic"], *data),
        eager: peer.steps(workload, peer.loaded(workload, *data, size), precision, compiles=False),
        compiled: peer.steps(workload, peer.constant(workload, size), precision, compiles=True),
    }
    rates = compare(sides, rounds, seconds, peer.QUEUED)
    for name, values in rates.items():
        print(f"  {name}: {size * np.median(values):,.1f} pairs/s")
    for name, target in _TARGETS.items():
        ratios = rates[_OWN] / rates[name]
        verdict = f"target {target:g} {'met' if np.median(ratios) >= target else 'missed'}"
        print(f"  Against {name}: {np.median(ratios):.2f} ({ratios.min():.2f}–{ratios.max():.2f}), {verdict}")
    print(f"  Determinism adds {np.median(rates[_NONDETERMINISTIC] / rates[_OWN]) - 1:.1%} to a step's time")
    own, most = peer.operations_per_pair(workload) * size * np.median(rates[_OWN]), matrix_rate(precision)
    print(f"  {own / 1e12:.3g} TFLOP/s, which is {own / most:.0%} of a matrix product's {most / 1e12:.3g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="Or one workload's folder in it.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2.0, help="The length of a turn.")
    arguments = parser.parse_args()
    import jax  # Late, since the loader's workers import this module too.

    from benchmarks.accelerator.lowered import Lowered, Program

    started = time.monotonic()
    workloads = [Lowered(path.parent) for path in sorted(arguments.folder.rglob("description.json"))]
    if not workloads:
        raise SystemExit(f"{arguments.folder} has no workload. Write it with: python -m benchmarks.accelerator.lower")
    cores = len(os.sched_getaffinity(0))
    print(f"{jax.devices()[0].device_kind}, {cores} cores", flush=True)
    names = ("checked", "step", "nondeterministic")
    with concurrent.futures.ThreadPoolExecutor(cores) as pool:
        pending = [{name: pool.submit(Program, lowered, name) for name in names} for lowered in workloads]
    for lowered, programs in zip(workloads, pending, strict=True):
        measure(lowered, {name: programs.pop(name).result() for name in names}, arguments.rounds, arguments.seconds)
    print(f"\nAll of this took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
