"""A small paper of jobs. Each job adds its name to ran.log."""

from pathlib import Path

STEPS = """
import json
from pathlib import Path

import expkit
from paper_util import caption, scaled


def ran(name):
    with open("ran.log", "a") as log:
        log.write(name + "\\n")


@expkit.register("job")
def clean(output: Path, /, raw: Path):
    ran("clean")
    numbers = [scaled(float(word)) for word in raw.read_text().split()]
    (output / "numbers.json").write_text(json.dumps(numbers))
    (output / "count.txt").write_text(str(len(numbers)))


@expkit.register("job")
def fit(output: Path, /, table: Path, guess: float = 0.0, shift: float = 0.0, seed: int = 7):
    ran("fit")
    numbers = json.loads(table.read_text())
    return {"loss": abs(sum(numbers) / len(numbers) - guess - shift) + seed / 100, "test_loss": -guess}


@expkit.register("job")
def draw(output: Path, /, runs: list[Path]):
    ran("draw")
    losses = expkit.results(runs).runs["eval/loss"]
    (output / "figure.txt").write_text(caption(Path("title.txt").read_text()) + str(losses.round(2).tolist()))
"""
UTIL = """
def scaled(number):
    return number * 1


def caption(text):
    return text.upper()


def unused():
    return 1
"""
FILES = {
    "paper_steps.py": STEPS,
    "paper_util.py": UTIL,
    "raw.txt": "1 2 3",
    "title.txt": "loss",
    "clean.gin": "import paper_steps\nJob.function = @job.clean\njob.clean.raw = 'raw.txt'\n",
    "fit.gin": (
        "import paper_steps\nJob.function = @job.fit\njob.fit.table = %TABLE\njob.fit.guess = %GUESS\nGUESS = 0\n"
        "study.after = {'TABLE': ('clean.gin', 'numbers.json')}\n"
    ),
    "search.gin": "include 'fit.gin'\nsweep.grid = {'GUESS': [1, 2, 5]}\nsweep.metric = 'loss'\n",
    "final.gin": "include 'fit.gin'\nstudy.best_of = 'search.gin'\nsweep.seeds = 2\n",
    "draw.gin": (
        "import paper_steps\nJob.function = @job.draw\njob.draw.runs = %RUNS\nstudy.after_all = {'RUNS': 'final.gin'}\n"
    ),
}


def write(**more):
    for name, text in {**FILES, **{f"{name}.gin": text for name, text in more.items()}}.items():
        Path(name).write_text(text)


def ran():
    """Returns the jobs that have run since the last call."""
    names = Path("ran.log").read_text().split() if Path("ran.log").exists() else []
    Path("ran.log").unlink(missing_ok=True)
    return names
