"""The two workloads, and the arrays that both hosts derive from a seed so that they need not be copied."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Workload:
    """A shipped config, and what the PyTorch side needs to repeat it. Images have `side` pixels, and views `view`."""

    config: str
    examples: int
    classes: int
    side: int
    view: int
    batch_size: int
    temperature: float
    jitter: float

    def images(self, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Returns random uint8 images, and int32 labels."""
        rng = np.random.RandomState(seed)  # Its streams are the same in every version of NumPy.
        pixels = rng.randint(256, size=(count, self.side, self.side, 3), dtype=np.uint8)
        return pixels, rng.randint(self.classes, size=count, dtype=np.int32)


WORKLOADS = {
    "cifar10": Workload("simclr_cifar10.gin", 10_000, 10, 32, 32, 512, temperature=0.5, jitter=0.5),
    "imagenet": Workload("simclr_imagenet.gin", 1_281_167, 1000, 256, 224, 128, temperature=0.1, jitter=1.0),
}


def initial_value(index: int, entry: dict) -> np.ndarray:
    """Returns variable number `index`: normal with its initializer's `mean` and `deviation`, or else constant."""
    noise = np.random.RandomState(index).standard_normal(entry["shape"]) if entry["deviation"] else 0.0
    return np.full(entry["shape"], entry["mean"] + entry["deviation"] * noise, entry["dtype"])
