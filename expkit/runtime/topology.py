"""Which workers a job has, as TF_CONFIG or Slurm describes them."""

import dataclasses
import ipaddress
import json
import os
import re
import subprocess
from collections.abc import Mapping

import psutil

from expkit.errors import UsageError

_ROLES = ("chief", "worker")


@dataclasses.dataclass(frozen=True)
class Topology:
    """The `host:port` of each worker, chief first, this process's index among them, and where that was read."""

    addresses: tuple[str, ...]
    index: int
    source: str

    @property
    def is_local(self) -> bool:
        """Whether every worker has a loopback address."""
        return all(_loopback_host(address) for address in self.addresses)

    @property
    def loopback(self) -> tuple[str, int]:
        """This worker's IP address and port, given that `is_local`."""
        address = self.addresses[self.index]
        return _loopback_host(address), int(address.rpartition(":")[2])

    def tf_config(self) -> str:
        return json.dumps({"cluster": {"worker": self.addresses}, "task": {"type": "worker", "index": self.index}})


def detect(environment: Mapping[str, str] = os.environ) -> Topology | None:
    """Returns None unless this process is one of several workers."""
    if text := environment.get("TF_CONFIG", "").strip():
        topology = _from_tf_config(text)
    else:
        # The step's variables, not the job's: a batch script that asked for four tasks is itself one process.
        has_peers = int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not _is_typed(environment)
        topology = _from_slurm(environment) if has_peers else None
    return topology if topology and len(topology.addresses) > 1 else None


def untrusted(reason: str) -> UsageError:
    """Returns the refusal of workers that would listen on the network."""
    return UsageError(
        f"{reason}, so TensorFlow would listen on all interfaces, where anyone who reaches the port can run code as "
        "you. If you trust everyone on this network, set Experiment.trusted_network = True."
    )


def _loopback_host(address: str) -> str:
    host = address.rpartition(":")[0].strip("[]").lower()
    try:
        return host if ipaddress.ip_address(host).is_loopback else ""
    except ValueError:
        return "127.0.0.1" if host == "localhost" else ""


def _from_tf_config(text: str) -> Topology | None:
    try:
        config = json.loads(text)
        if not config.get("cluster"):
            return None
        cluster, role, index = config["cluster"], config["task"]["type"], int(config["task"]["index"])
        if role == "evaluator" or set(cluster) - {*_ROLES, "evaluator"}:
            raise ValueError("only chief and worker tasks train; run an evaluator with --mode=eval")
        addresses = tuple(address for name in _ROLES for address in cluster.get(name, []))
        if bad := [address for address in addresses if not re.fullmatch(r"\S+:\d+", address)]:
            raise ValueError(f"{bad[0]!r} is not host:port")
        if len(set(addresses)) < len(addresses) or not 0 <= index < len(cluster[role]):
            raise ValueError(f"an address is listed twice, or there is no {role} {index}")
        return Topology(addresses, addresses.index(cluster[role][index]), "TF_CONFIG")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"The environment variable TF_CONFIG cannot be used: {problem}.") from None


def _is_typed(environment: Mapping[str, str]) -> bool:
    """True at the prompt of `srun -n4 --pty bash`, whose other tasks have no terminal and run nothing."""
    if "SLURM_PTY_PORT" not in environment:
        return False
    try:  # An srun that is typed there inherits the variable, but its tasks have something to run.
        words = psutil.Process(int(environment["SLURM_TASK_PID"])).cmdline()
    except (KeyError, psutil.Error):
        return True
    return all(word.startswith("-") for word in words[1:])


def _from_slurm(environment: Mapping[str, str]) -> Topology:
    command = ["scontrol", "show", "hostnames", environment["SLURM_STEP_NODELIST"]]
    hosts = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    hosts = hosts if len(hosts) > 1 else ["127.0.0.1"]  # The tasks of one node need no network.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    # Jobs that share a node need ports of their own, below the range that the kernel hands out.
    step = int(environment["SLURM_JOB_ID"]) * 7 + int(environment.get("SLURM_STEP_ID", 0))
    port = 12000 + step * max(counts) % 20000
    addresses = [f"{host}:{port + slot}" for host, count in zip(hosts, counts, strict=True) for slot in range(count)]
    # By node and local rank, since --distribution can hand out global ranks in any order.
    index = sum(counts[: int(environment["SLURM_NODEID"])]) + int(environment["SLURM_LOCALID"])
    return Topology(tuple(addresses), index, "Slurm")
