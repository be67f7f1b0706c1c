"""Strikes studies on two hosts with random faults, and compares each with the same study on one machine.

python -m benchmarks.dask_faults [--faults=50] [--seed=0]

The hosts are those of tests/engines/lab.py: network namespaces with an sshd and a folder each, and S3 as the mirror.
It needs root. A fault comes a random moment after a job has started.
"""

import argparse
import collections
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.engines import lab
from tests.engines.lab import Lab, until

FAULTS = ("worker", "launcher", "host", "scheduler", "command", "cut", "freeze")
TIMEOUT = 5
NOTES = """
import time
import expkit

@expkit.register("job")
def note(output, /, number=0):
    time.sleep(1.5)
    (output / "square.txt").write_text(str(number**2))
    return {"loss": number**2}
"""
FILES = lab.FILES | {
    "notes.py": NOTES,
    "notes.gin": "import notes\nJob.function = @job.note\nsweep.grid = {'job.note.number': [0, 1, 2, 3, 4, 5, 6, 7]}\n",
    "paper.gin": "study.parts = ['notes.gin', 'compare.gin']\n",
}


def strike(hosts: Lab, fault: str, command: subprocess.Popen, chance: random.Random) -> None:
    host = chance.choice(hosts.hosts)
    if fault == "command":
        command.kill()
        command.wait()
    elif fault == "scheduler":
        lab.send(hosts.scheduler())
    elif fault in ("worker", "host"):
        lab.send(host.processes("expkit.engines.dask" + (".node" if fault == "worker" else "")))
    elif fault == "launcher":
        family = host.processes("launcher.main")
        lab.send(own for own in family if lab.is_alive(own) and own.ppid() not in {other.pid for other in family})
    else:
        lab.send(frozen := host.processes("expkit.engines.dask") if fault == "freeze" else [], signal.SIGSTOP)
        hosts.connect(host, False)
        time.sleep(chance.uniform(0.5, 2) * TIMEOUT)
        hosts.connect(host)
        lab.send(frozen, signal.SIGCONT)


def outcome(folder: Path, printed: str) -> dict[str, object]:
    """Returns the table, and the bytes of all last checkpoints, curves, scores and outputs."""
    patterns = ("checkpoints/ckpt-20/variables.*", "metrics.jsonl", "result.json", "output/*")
    files = (path for pattern in patterns for path in folder.glob(f"*/*/{pattern}"))
    table = printed.rpartition("\nFiles\n")[0].rpartition("\n\nnotes:")[2]
    assert table, printed
    return {"table": table, **{str(path.relative_to(folder)): path.read_bytes() for path in files}}


def repeated(folder: Path, printed: str) -> list[str]:
    """Returns the runs that were started after a command had seen them finish, or that have completed twice."""
    found, lines = [], printed.splitlines()
    for number, line in enumerate(lines):
        if line.startswith("Finished "):
            name = line.removeprefix("Finished ").removesuffix(".")
            found += [name for later in lines[number:] if later.startswith(f"Started {name} on")]
    for record in folder.glob("*/*/run.json"):
        statuses = [attempt["status"] for attempt in json.loads(record.read_text())["attempts"]]
        found += [str(record.parent)] * (statuses.count("completed") - 1)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if reason := lab.why_impossible():
        sys.exit(f"This benchmark {reason}.")
    chance, struck, root = random.Random(arguments.seed), collections.Counter[str](), Path(tempfile.mkdtemp())
    print(f"The logs are in {root}.", flush=True)
    with Lab(root, files=FILES) as hosts:
        alone = hosts.start("--gin_file=paper.gin", "--run_dir=runs/alone", "--jobs=2", is_local=True)
        alone.wait()
        expected, studies = outcome(hosts.project / "runs/alone", alone.log.read_text()), 0
        hosts.environment["LAB_PAUSE"] = "0.2"
        while struck.total() < arguments.faults:
            studies += 1
            mirror = f"--gin_bindings=*:Experiment.mirror='{lab.MIRROR}/{studies}'"
            flags = ("--gin_file=paper.gin", f"--run_dir=runs/{studies}", mirror)
            commands, seen = [hosts.start(*flags, timeout=TIMEOUT)], 0
            while (command := commands[-1]).poll() is None:
                time.sleep(0.2)
                if struck.total() == arguments.faults or command.log.read_text().count("Started ") == seen:
                    continue
                time.sleep(chance.expovariate(1 / 4))
                if command.poll() is None:
                    seen, fault = command.log.read_text().count("Started "), chance.choice(FAULTS)
                    strike(hosts, fault, command, chance)
                    struck[fault] += 1
                    if fault == "command":
                        commands, seen = [*commands, hosts.start(*flags, timeout=TIMEOUT)], 0
            printed, folder = "".join(own.log.read_text() for own in commands), hosts.project / f"runs/{studies}"
            assert command.returncode == 0, command.log.read_text()
            found = outcome(folder, printed)
            assert found == expected, [key for key in found | expected if found.get(key) != expected.get(key)]
            assert not repeated(folder, printed), repeated(folder, printed)
            until(lambda: not hosts.leftovers(), 90)
            print(f"Study {studies} is right, after {struck.total()} faults in all: {dict(struck)}", flush=True)
    print(f"All {studies} studies equal the one on one machine. No finished job ran again, and no process stayed.")


if __name__ == "__main__":
    main()
