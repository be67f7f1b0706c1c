"""Times studies of jobs that do nothing: what expkit adds to each, and how fast it finds them current.

python -m benchmarks.jobs [--dvc=PATH]

With the path of a `dvc` program, it also times `dvc repro` on the same chain, with its analytics and update check off.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "DVC_NO_ANALYTICS": "1", "DVC_TEST": "true"}
STEPS = """
import expkit

@expkit.register("job")
def note(output, /, number=0):
    (output / "number.txt").write_text(str(number))
    return {"loss": number}
"""
LINK = 'cat "$1" > "$2"; echo more >> "$2"\n'


def seconds(command: list[str], folder: Path) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True, capture_output=True)
    return time.perf_counter() - start


def again(command: list[str], folder: Path) -> float:
    """Returns the median of three runs, after one that lets files settle and caches fill."""
    time.sleep(2)
    return statistics.median([seconds(command, folder) for _ in range(4)][1:])


def expkit(*flags: str) -> list[str]:
    return [sys.executable, str(ROOT / "run.py"), *flags]


def sweep(folder: Path, count: int) -> None:
    (folder / "steps.py").write_text(STEPS)
    (folder / "tensorflow.py").write_text("raise SystemExit('TensorFlow was imported.')")
    for size in (1, count):
        grid = f"sweep.grid = {{'job.note.number': {list(range(size))}}}"
        (folder / f"{size}.gin").write_text(f"import steps\nJob.function = @job.note\n{grid}\n")
    one, many = (seconds(expkit(f"--gin_file={n}.gin", f"--run_dir=runs/{n}"), folder) for n in (1, count))
    print(f"Each of {count:,} jobs adds {1000 * (many - one) / (count - 1):.0f} ms, its part of the report included.")
    flags = f"--gin_file={count}.gin", f"--run_dir=runs/{count}"
    print(f"--mode=status finds them current in {again(expkit(*flags, '--mode=status'), folder):.2f} s.")
    print(f"The command itself, with its table, takes {again(expkit(*flags), folder):.2f} s.")


def chain(folder: Path, length: int, dvc: str | None) -> None:
    (folder / "link.sh").write_text(LINK)
    (folder / "0.txt").write_text("start\n")
    stages = ["stages:"]
    for n in range(1, length + 1):
        before = f"study.after = {{'BEFORE': ('s{n - 1}.gin', 'text')}}" if n > 1 else "BEFORE = '0.txt'"
        command = "Job.command = ['sh', 'link.sh', '{BEFORE}', '{output}/text']"
        (folder / f"s{n}.gin").write_text(f"{command}\n{before}\n")
        files = f"deps: [link.sh, {n - 1}.txt], outs: [{n}.txt]"
        stages.append(f"  s{n}: {{cmd: sh link.sh {n - 1}.txt {n}.txt, {files}}}")
    commands = {"expkit": expkit(f"--gin_file=s{length}.gin")}
    if dvc:
        (folder / "dvc.yaml").write_text("\n".join(stages) + "\n")
        for words in ("init --no-scm", "config core.analytics false", "config core.check_update false"):
            seconds([dvc, *words.split()], folder)
        commands["dvc"] = [dvc, "repro"]
    for name, command in commands.items():
        first = seconds(command, folder)
        print(f"A chain of {length}, {name}: {first:.2f} s at first, and {again(command, folder):.2f} s unchanged.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--chains", type=int, nargs="*", default=[10, 100])
    parser.add_argument("--dvc")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ENVIRONMENT["XDG_CACHE_HOME"] = ENVIRONMENT["DVC_SITE_CACHE_DIR"] = f"{scratch}/cache"
        for name in ("sweep", *map(str, options.chains)):
            Path(scratch, name).mkdir()
        if options.jobs:
            sweep(Path(scratch, "sweep"), options.jobs)
        for length in options.chains:
            chain(Path(scratch, str(length)), length, options.dvc)


if __name__ == "__main__":
    main()
