"""The `dask.` bindings: which cluster to use, and what one job asks of a host."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Collection
from pathlib import Path

from expkit import registry
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.parameters import NonNegativeFloat, PositiveFloat, PositiveInt, Role

_OF_A_JOB = ("cores", "gpus", "memory_gb")
_PASSED_ON = ("AWS_*", "FSSPEC_*", "GOOGLE_*", "NO_GCE_CHECK", "MLFLOW_*", "WANDB_*", "TF_*")


@dataclasses.dataclass(frozen=True)
class Dask:
    """Runs each job on one of several machines.

    Attributes:
        hosts: The machines, as names that ssh reaches without a password. 'localhost' needs no ssh.
        address: The scheduler of a running cluster, in place of `hosts`.
        scheduler_file: Dask's file that names such a scheduler.
        cores: The cores that one job needs. By default it gets the same part of a host's cores as of its GPUs, or all
            cores of a host without GPUs.
        gpus: The GPUs that one job needs, by default one. With 0.25, four jobs share each GPU.
        memory_gb: The memory that one job needs. A host takes only as many jobs as fit.
        python: The Python that has expkit on each host, such as '~/venv/bin/python'. The default is the path of this
            one.
        ssh_options: Further words for ssh, such as ['-p', '2222']. Your ~/.ssh/config applies too.
        environment: The environment variables that jobs get from the command.
        timeout: The seconds of silence after which a host counts as lost.
        wait: How many seconds the command waits while no suitable host is there.
    """

    hosts: tuple[str, ...] = ()
    address: str | None = None
    scheduler_file: Path | None = None
    cores: PositiveInt | None = None
    gpus: NonNegativeFloat | None = None
    memory_gb: PositiveFloat | None = None
    python: str | None = None
    ssh_options: tuple[str, ...] = ()
    environment: tuple[str, ...] = _PASSED_ON
    timeout: PositiveFloat = 60.0
    wait: NonNegativeFloat = 3600.0

    def __post_init__(self) -> None:
        if sum(map(bool, (self.hosts, self.address, self.scheduler_file))) > 1:
            raise UsageError("Set only one of dask.hosts, dask.address and dask.scheduler_file.")
        if odd := [host for host in self.hosts if not re.fullmatch(r"\w[\w.@:/%\[\]-]*", host)]:
            raise UsageError(f"dask.hosts: {odd[0]!r} is not a name that ssh takes, such as 'gpu1' or 'me@gpu1'.")
        if twice := [host for host in self.hosts if self.hosts.count(host) > 1]:
            raise UsageError(f"dask.hosts has {twice[0]!r} twice. For several jobs on a host, lower dask.cores.")
        if self.address and not re.fullmatch(r"((tcp|tls)://)?[^\s/]+:\d+", self.address):
            raise UsageError(f"dask.address must be like 'tls://scheduler:8786', not {self.address!r}.")
        if self.gpus and self.gpus > 1 and self.gpus % 1:
            raise UsageError(f"dask.gpus must be a whole number or a share of one GPU, not {self.gpus:g}.")

    @property
    def names_a_cluster(self) -> bool:
        return bool(self.hosts or self.address or self.scheduler_file)

    def request(self) -> str:
        """Returns what a job asks for, as gin text."""
        return ", ".join(f"dask.{name} = {getattr(self, name):g}" for name in _OF_A_JOB if getattr(self, name))

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that the hosts get."""
        chosen = {name for pattern in self.environment for name in fnmatch.filter(os.environ, pattern)}
        return {name: os.environ[name] for name in chosen - {"TF_CONFIG"}}


def of(spec: Spec) -> Dask | None:
    """Returns None for a config that is to run without Dask. It may still say what its job would ask for."""
    if "dask" not in spec.launchers:
        return None
    if (settings := spec.launchers["dask"]()).names_a_cluster:
        if "slurm" in spec.launchers:
            raise UsageError(f"{spec.origin} has slurm settings and names a Dask cluster. Choose one of them.")
        return settings
    if any(own.binding for name, own in spec.launchers["dask"].arguments.items() if name not in _OF_A_JOB):
        raise UsageError(
            "Name the machines, as in --gin_bindings=\"dask.hosts=['gpu1', 'gpu2']\", or your own cluster with "
            "dask.address or dask.scheduler_file."
        )
    return None


def common(specs: Collection[Spec]) -> Dask | None:
    """Returns the cluster of these configs, which must all have the same."""
    clusters = {(own := of(spec)) and dataclasses.replace(own, cores=None, gpus=None, memory_gb=None) for spec in specs}
    if len(clusters) > 1:
        raise UsageError("All runs need the same dask settings, apart from dask.cores, dask.gpus and dask.memory_gb.")
    return next(iter(clusters), None)


registry.add(registry.Component("dask", Dask, role=Role.LAUNCH))
