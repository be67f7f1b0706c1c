"""A user's script, which defines a component and then trains SimCLR. Its arguments are a run directory and bindings."""

import sys
from typing import Any

import expkit


@expkit.register("action", "own_lap")
class Lap(expkit.Action):
    def __call__(self, results: Any, control: Any) -> None:
        print("\nlap", flush=True)
        input()


endless = ["Experiment.actions = [@action.own_lap]", "Experiment.train_steps = 10000000"]
expkit.run("simclr_cifar10.gin", [*sys.argv[2:], *endless], "train", sys.argv[1])
