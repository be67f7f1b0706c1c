"""Trains with the program that `lower` wrote, through JAX's XLA client."""

import json
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.extend
import numpy as np

jax.config.update("jax_enable_x64", True)  # The step's number is 64 bits wide.


class LoweredStep:
    def __init__(self, folder: Path) -> None:
        self.description = json.loads((folder / "step.json").read_text())
        self.device = jax.devices()[0]
        with np.load(folder / "state.npz") as stored:
            self._images, self._labels = stored["image"], stored["label"]
            self._state = [jax.device_put(stored[f"arr_{index}"]) for index in range(len(stored) - 2)]
        self.batch_size = self._images.shape[1]
        options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
        self._program = self.device.client.compile_and_load((folder / "step.mlir").read_text(), [self.device], options)
        self._number = 0

    def __call__(self, images: np.ndarray, labels: np.ndarray, rate: float) -> jax.Array:
        """Takes a step on a uint8 batch from the host, and returns its logs without waiting for them."""
        inputs = jax.device_put([images, labels, np.int64(self._number), np.float32(rate)])
        logs, *updated = self._program.execute([*inputs, *self._state])
        for index, value in zip(self.description["updates"], updated, strict=True):
            self._state[index] = value
        self._number += 1
        return logs

    def check(self) -> list[tuple[float, float]]:
        """Takes the first steps, and returns each one's loss beside TensorFlow's. Raises if they disagree."""
        steps = zip(self._images, self._labels, self.description["rates"], strict=False)
        losses = [float(self(*step)[0]) for step in steps]
        tolerance = 1e-3 if self.description["precision"] == "float32" else 3e-2
        np.testing.assert_allclose(losses, self.description["losses"], rtol=tolerance)
        return list(zip(losses, self.description["losses"], strict=True))

    def laps(self, images: np.ndarray, labels: np.ndarray, steps: int) -> Iterator[float]:
        """Yields the loss after every `steps` steps on shuffled batches."""
        rng = np.random.default_rng(0)
        while True:
            for _ in range(steps):
                rows = rng.integers(len(images), size=self.batch_size)
                logs = self(images[rows], labels[rows], 0.1)
            yield float(logs[0])
