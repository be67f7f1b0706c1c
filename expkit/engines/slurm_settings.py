"""The `slurm.` settings, and what they become in a job's script."""

import dataclasses
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from expkit import redaction, registry
from expkit.config import secrets
from expkit.errors import UsageError
from expkit.parameters import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Role

_FOR_TRAINING = ("gres", "exclusive", "gpus", "ntasks")
_NEVER_FROM_THE_SHELL = ("array", "error", "job-name", "open-mode", "output", "signal", "wait")
# The variables that are not named after their option, and the options that contradict another.
_COUNTS_AS = {
    "timelimit": "time",
    "array-inx": "array",
    "no-requeue": "requeue",
    **dict.fromkeys(("mem-per-node", "mem-per-cpu", "mem-per-gpu"), "mem"),
    **dict.fromkeys(("gpus-per-node", "gpus-per-task"), "gpus"),
}


@dataclasses.dataclass(frozen=True)
class Slurm:
    """Submits training as a Slurm job instead of running it here. None leaves a setting to the cluster.

    Attributes:
        partition: The partition to submit to.
        account: The account to charge.
        nodes: Several nodes need `Experiment.trusted_network`.
        tasks_per_node: Each task is one worker.
        gpus_per_node: They are requested for the node, and divided among its tasks by their local rank.
        cpus_per_task: The cores of each worker.
        memory_gb: The memory of each node.
        time: The time limit, in minutes or as 'HH:MM:SS' or 'D-HH:MM:SS'. It always has a value, so `SBATCH_TIMELIMIT`
            never applies.
        signal_seconds: How many seconds before the time limit the job saves.
        most_requeues: How many times the job may requeue itself.
        setup: Shell lines before the run, such as 'module load cuda'.
        options: Further options of sbatch, such as {'qos': 'long'}.
        watcher: Also submits a job that runs `--mode=eval`.
        watcher_gpus: The GPUs of that job, and of the job that ends a sweep or study.
        watcher_timeout: How many seconds the watcher waits while the training job is back in the queue.
    """

    partition: str | None = None
    account: str | None = None
    nodes: PositiveInt = 1
    tasks_per_node: PositiveInt = 1
    gpus_per_node: NonNegativeInt = 0
    cpus_per_task: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    time: PositiveInt | str = 240
    signal_seconds: PositiveInt = 120
    most_requeues: NonNegativeInt = 100
    setup: tuple[str, ...] = ()
    options: Mapping[str, str | int | bool] | None = None
    watcher: bool = False
    watcher_gpus: NonNegativeInt = 0
    watcher_timeout: NonNegativeFloat = 3600.0

    def __post_init__(self) -> None:
        if self.signal_seconds >= _seconds(self.time):
            raise UsageError("slurm.time must be longer than slurm.signal_seconds, or the job would never train.")
        if given := [name for name, value in (self.options or {}).items() if redaction.secret_parts(f"{name}={value}")]:
            raise UsageError(
                f"slurm.options: {given[0]!r} holds a secret, and the job's script is stored. Export it in your "
                "shell instead, since a job gets the environment of the command that submits it."
            )
        if self.gpus_per_node % self.tasks_per_node:
            raise UsageError("slurm.gpus_per_node must be a multiple of slurm.tasks_per_node.")

    def with_options(self, **options: str) -> "Slurm":
        return dataclasses.replace(self, options={**(self.options or {}), **options})

    def beside(self, **options: str) -> "Slurm":
        """Returns the settings for a job of one task that does not train."""
        kept = {key: value for key, value in (self.options or {}).items() if _option(key) not in _FOR_TRAINING}
        alone = dataclasses.replace(_Beside(**vars(self)), nodes=1, tasks_per_node=1, watcher=False)
        return dataclasses.replace(alone, gpus_per_node=self.watcher_gpus, options=kept | options)

    def overruled(self) -> dict[str, str]:
        """Returns the SBATCH_ variables that these settings replace. sbatch would prefer them to the job's script."""
        parameters = self.parameters("")
        given = [*(name for name, value in parameters.items() if value), *parameters["additional_parameters"]]
        given += [*(self.options or {}), *_NEVER_FROM_THE_SHELL, *(_FOR_TRAINING if isinstance(self, _Beside) else ())]
        options = set(map(_option, given))
        variables = ((name, value) for name, value in os.environ.items() if re.fullmatch(r"SBATCH_\w+", name))
        return {name: value for name, value in variables if _option(name.removeprefix("SBATCH_")) in options}

    def parameters(self, name: str) -> dict[str, Any]:
        """Returns what submitit calls these settings."""
        # A checkout need not be installed.
        importable = shlex.quote(str(Path(registry.__file__).parent.parent))
        return {
            "job_name": name,
            "partition": self.partition,
            "account": self.account,
            "nodes": self.nodes,
            "ntasks_per_node": self.tasks_per_node,
            # Not for each task: control groups would hide its peers' GPUs from it, and NCCL needs to reach them.
            "gpus_per_node": self.gpus_per_node or None,
            "cpus_per_task": self.cpus_per_task,
            "mem": self.memory_gb and f"{round(self.memory_gb * 1024)}M",
            "signal_delay_s": self.signal_seconds,
            "stderr_to_stdout": True,
            "setup": [f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{importable}', *map(script_line, self.setup)],
            # Since Slurm 22.05, srun no longer takes this from the job.
            "srun_args": [f"--cpus-per-task={self.cpus_per_task}"] if self.cpus_per_task else [],
            "additional_parameters": {
                "time": self.time,
                "requeue": True,
                **{option.lstrip("-"): value for option, value in (self.options or {}).items() if value is not False},
            },
        }


class _Beside(Slurm):
    """The settings of a job that does not train."""


def script_line(line: str) -> str:
    """Returns a line for the job's script, which is stored. A line with a secret comes from the environment."""
    if redaction.redact(line) == line:
        return line
    return f'eval "${{{secrets.stash(line)}:?a line of slurm.setup has a secret, so the job needs --export=ALL}}"'


def _option(name: str) -> str:
    plain = name.lstrip("-").lower().replace("_", "-")
    return _COUNTS_AS.get(plain, plain)


def _seconds(limit: int | str) -> int:
    """Reads minutes, or Slurm's [days-]hours:minutes:seconds."""
    if parts := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", str(limit)):
        return sum(int(part or 0) * unit for part, unit in zip(parts.groups(), (86400, 3600, 60, 1), strict=True))
    if not str(limit).isdecimal():
        # Slurm reads '12:00' as twelve minutes, which is rarely what was meant.
        raise UsageError(f"slurm.time must be a number of minutes, or like '12:00:00' or '2-00:00:00', not {limit!r}.")
    return 60 * int(limit)


registry.add(registry.Component("slurm", Slurm, role=Role.LAUNCH))
