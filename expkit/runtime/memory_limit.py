"""Finds how much more memory this process may take."""

import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of control groups: the files with the limit and the use, and the prefix of the statistics.
_VERSION_2 = ("memory.max", "memory.current", "")
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def available_bytes(root: Path = Path("/")) -> int:
    """Returns the least that the machine, the process's limit, control groups and Slurm job have left.

    Args:
        root: The folder that holds Linux's proc/ and sys/, which describe the control groups.
    """
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return shared_bytes(root)
    return max(0, min(shared_bytes(root), limit - psutil.Process().memory_info().vms))


def shared_bytes(root: Path = Path("/")) -> int:
    """Returns what this process and its children have left together."""
    return max(0, min([psutil.virtual_memory().available, *_control_groups(root), *_slurm()]))


def _control_groups(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limit_file, use_file, prefix = _VERSION_1 if controllers else _VERSION_2
        own = Path(group.lstrip("/"))
        for folder in (mount / part for part in (own, *own.parents)):
            if (limit := _number(folder / limit_file)) is not None:
                # The use includes the page cache, which the kernel gives back.
                cached = (_number(folder / "memory.stat", f"{prefix}{age}_file") for age in ("active", "inactive"))
                yield limit - (_number(folder / use_file) or 0) + sum(size or 0 for size in cached)


def _slurm() -> Iterator[int]:
    def setting(name: str) -> int:
        value = os.environ.get(f"SLURM_{name}", "")
        return int(value) if value.isdecimal() else 0

    # Not every cluster enforces its allocations with control groups. Zero means the whole node.
    if megabytes := setting("MEM_PER_NODE") or setting("MEM_PER_CPU") * (setting("CPUS_ON_NODE") or 1):
        share = megabytes * 2**20 // (setting("NTASKS_PER_NODE") or 1)
        yield share - psutil.Process().memory_info().rss


def _number(path: Path, key: str = "") -> int | None:
    found = re.search(rf"^{key}\s*(\d+)\b", _text(path), re.MULTILINE)
    return int(found[1]) if found else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
