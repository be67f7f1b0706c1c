"""Runs the programs that `lower` wrote, through JAX's XLA client."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.extend
import numpy as np

from benchmarks.accelerator.workloads import WORKLOADS, initial_value

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs memory on the same GPU.
jax.config.update("jax_enable_x64", True)  # The step's number is 64 bits wide.


class Lowered:
    """One workload's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.description = folder, json.loads((folder / "description.json").read_text())
        self.workload, self.batch_size = WORKLOADS[self.description["workload"]], self.description["batch_size"]

    def initial_state(self) -> list[jax.Array]:
        return [jax.device_put(initial_value(index, entry)) for index, entry in enumerate(self.description["state"])]

    def check(self, program: "Program") -> list[tuple[float, float]]:
        """Takes the first steps on a small batch, and returns each loss beside TensorFlow's. Raises if they differ."""
        state, (size, rate, expected) = self.initial_state(), self.description["check"].values()
        losses = [float(program.step(state, *self.workload.images(size, n), n, rate)[0]) for n in range(len(expected))]
        np.testing.assert_allclose(losses, expected, rtol=3e-3 if self.description["precision"] == "float32" else 3e-2)
        return list(zip(losses, expected, strict=True))

    def steps(self, program: "Program", images: np.ndarray, labels: np.ndarray) -> Iterator[jax.Array]:
        """Takes a step on a shuffled batch from the host for each item, and yields its logs without waiting."""
        state, rng, number = self.initial_state(), np.random.default_rng(0), 0
        while True:
            rows = rng.integers(len(images), size=self.batch_size)
            yield program.step(state, images[rows], labels[rows], number, 0.1)
            number += 1


class Program:
    """Compiles the program `name`. All but 'nondeterministic' get XLA's deterministic GPU ops."""

    def __init__(self, lowered: Lowered, name: str) -> None:
        device, self._places = jax.devices()[0], lowered.description["programs"][name]
        flags = {"xla_gpu_deterministic_ops": name != "nondeterministic"}
        options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1, env_options_overrides=flags)
        self._compiled = device.client.compile_and_load(
            (lowered.folder / f"{name}.mlir").read_text(), [device], options
        )

    def __call__(self, state: list[jax.Array], *inputs: np.ndarray | np.generic) -> jax.Array:
        """Returns the first output, and puts the others into `state`."""
        output, *updated = self._compiled.execute([*jax.device_put(inputs), *(state[i] for i in self._places["reads"])])
        for index, value in zip(self._places["updates"], updated[-len(self._places["updates"]) :], strict=True):
            state[index] = value
        return output

    def step(
        self, state: list[jax.Array], images: np.ndarray, labels: np.ndarray, number: int, rate: float
    ) -> jax.Array:
        """Returns the logs, of which the first is the loss."""
        return self(state, images, labels, np.int64(number), np.float32(rate))
