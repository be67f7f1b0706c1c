"""Divides the cores, GPUs and memory of a host among its jobs."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from expkit.engines.dask.settings import Dask

_ROUNDING = 1e-9


class Share(NamedTuple):
    """What one job has. `gpus` has its part of each device, by the device's name."""

    cores: float
    gpus: dict[str, float]
    memory_gb: float

    def environment(self) -> dict[str, str]:
        threads = str(max(1, math.floor(self.cores + _ROUNDING)))
        return {
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpus) or "-1",
            "TF_NUM_INTRAOP_THREADS": threads,
            "OMP_NUM_THREADS": threads,
        }


@dataclasses.dataclass(frozen=True)
class Capacity:
    """What a worker offers. The workers of one `machine` may see the same GPUs."""

    machine: str
    cores: int
    gpus: tuple[str, ...]
    memory_gb: float

    def __str__(self) -> str:
        return f"{self.cores} core(s), {len(self.gpus)} GPU(s) and {self.memory_gb:.0f} GB"

    def share(self, asked: Dask, taken: Iterable[Share] = (), beside: Iterable[Share] = ()) -> Share | None:
        """Returns None if the job does not fit.

        By default it gets one GPU if there are any, and the same part of the cores as of the GPUs.

        Args:
            taken: What this worker's jobs have.
            beside: What the jobs of other workers on its machine have.
        """
        taken = list(taken)
        gpus = min(1, len(self.gpus)) if asked.gpus is None else asked.gpus
        part, using = min(1.0, gpus), [*taken, *beside]
        used = {name: sum(own.gpus.get(name, 0) for own in using) for name in self.gpus}
        # The fullest first, so that small jobs leave whole devices free.
        free = sorted((name for name in self.gpus if used[name] + part <= 1 + _ROUNDING), key=lambda name: -used[name])
        cores = asked.cores or self.cores * (gpus or 1) / max(1, len(self.gpus))
        share = Share(cores, dict.fromkeys(free[: math.ceil(gpus)], part), asked.memory_gb or 0)
        fits = (
            len(free) >= gpus
            and sum(own.cores for own in (*taken, share)) <= self.cores + _ROUNDING
            and sum(own.memory_gb for own in (*taken, share)) <= self.memory_gb
        )
        return share if fits else None
