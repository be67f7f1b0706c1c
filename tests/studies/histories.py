"""Random edits, failures and kills of a study of fake jobs, each followed by a comparison with plain arithmetic."""

import contextlib
import dataclasses
import random
from pathlib import Path

import pytest

import expkit
from expkit import report
from expkit.storage import atomic
from tests.studies.fakes import Killed, weight_after, weight_of, write

CHOICES = {
    "rates": [(1, 2), (2, 3), (1,)],
    "seeds": [1, 2],
    "steps": [1, 2],
    "child_rate": [1, 0.5],
    "gain": [1.0, 2.0],
    "data": [1.0, 0.75],
    "target": [4.9, 0.1],
}


@dataclasses.dataclass(frozen=True)
class Project:
    rates: tuple = (1, 2)
    seeds: int = 1
    steps: int = 2
    child_rate: float = 1
    gain: float = 1.0
    data: float = 1.0
    target: float = 4.9

    def write(self):
        first = f"sweep.grid = {{'RATE': {list(self.rates)}}}\nsweep.seeds = {self.seeds}\nsweep.metric = 'loss'"
        child = f"RATE = {self.child_rate}\ntask.adding.parent = %PARENT\nstudy.{{}} = {{{{'PARENT': 'first.gin'}}}}"
        write(
            self.gain,
            self.data,
            self.target,
            first=f"{first}\nExperiment.train_steps = {self.steps}",
            second=child.format("after"),
            final=child.format("after_best"),
            paper="study.parts = ['second.gin', 'final.gin']",
        )

    def weights(self):
        """Returns each run's weight by its stage, the rate of its first stage, and its seed."""
        shared = {"gain": self.gain, "data": self.data}
        first = {
            (rate, seed): weight_after(rate, steps=self.steps, seed=seed, **shared)
            for rate in self.rates
            for seed in range(self.seeds)
        }
        best = min(self.rates, key=lambda rate: sum(abs(first[rate, s] - self.target) for s in range(self.seeds)))
        children = {key: weight_after(self.child_rate, own, seed=key[1], **shared) for key, own in first.items()}
        finals = {key: own for key, own in children.items() if key[0] == best}
        stages = {"first": first, "second": children, "final": finals}
        return {(stage, *key): own for stage, runs in stages.items() for key, own in runs.items()}


def live_through(world, seed, events=6):
    """After each event the command runs undisturbed, and must give the right runs without training any step twice."""
    chance, project, seen = random.Random(seed), Project(), set()
    world.chance = chance

    def command():
        files = ["paper.gin", *chance.choice([[], ["slurm.gin"]])]
        expkit.run(files, jobs=chance.choice([1, 3]))
        if error := world.drain():
            raise error

    def edit():
        name = chance.choice(list(CHOICES))
        (edited := dataclasses.replace(project, **{name: chance.choice(CHOICES[name])})).write()
        return edited

    for _ in range(events):
        project = edit()
        if (fault := chance.choice([None, "failure", "kill"])) == "failure":
            world.fails = lambda path: chance.random() < 0.3
        with contextlib.suppress(expkit.RunError, Killed), _killed_at(chance.randrange(60) if fault == "kill" else -1):
            command()
        world.fails, world.queue = lambda path: False, {}
        if fault and chance.random() < 0.5:
            project = edit()
        trained = len(world.steps)
        command()
        assert len(world.steps) == trained or project not in seen, "Runs of an earlier state were trained again."
        seen.add(project)
        _require_right(project)
    for run in set(world.steps):
        assert world.steps.count(run) <= 2, f"{run} has trained a step twice."


def _require_right(project):
    expected, found = project.weights(), {}
    for run in report.read(Path("runs/paper")).runs:
        key = run.stage, int(run.swept.get("first:RATE") or run.swept["RATE"]), int(run.value("Experiment.seed"))
        assert key not in found and run.is_verified
        found[key] = weight_of(run.path)
        assert run.last["eval/loss"].value == pytest.approx(abs(expected[key] - project.target))
    assert found == pytest.approx(expected)
    assert expkit.run("paper.gin", mode="status")["done"] == len(expected)


@contextlib.contextmanager
def _killed_at(write_number):
    """Ends the command before that write, unless the write is one of the two with which the fake job saves a step."""
    staged, left = atomic.staged, write_number

    def counted(target):
        nonlocal left
        if target.name not in ("variables.json", "run.json"):
            if not left:
                raise Killed
            left -= 1
        return staged(target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atomic, "staged", counted)
        yield
