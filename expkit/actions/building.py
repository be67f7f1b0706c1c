"""Builds the actions that a config lists."""

import contextlib
from collections.abc import Iterator

from expkit.actions.action import Action
from expkit.actions.keeping import KeepBest
from expkit.config.factory import Factory
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.experiment import MAIN_SET
from expkit.parameters import Role
from expkit.runs import choosing
from expkit.runs.directory import RunDirectory
from expkit.session.building import expect
from expkit.session.session import Session


def build(session: Session) -> dict[str, Action]:
    """Returns the experiment's actions, by the names under which their state is saved."""
    actions = {repr(factory): expect(factory, Action) for factory in session.experiment.actions}
    if len(actions) < len(session.experiment.actions):
        raise UsageError("Experiment.actions lists an action twice. Give each its own scope, as in @slow/action.name.")
    if sum(isinstance(action, KeepBest) for action in actions.values()) > 1:
        raise UsageError("Experiment.actions can have one @action.keep_best, since a run has one best checkpoint.")
    for (name, action), factory in zip(actions.items(), session.experiment.actions, strict=True):
        if action.metric:
            is_short = "/" not in action.metric and action.metric != "learning_rate"
            choosing.require_no_test(
                f"{name[1:]}.metric", f"{MAIN_SET}/" * is_short + action.metric, session.test_splits
            )
        vars(action)["can_steer"] = isinstance(factory, Factory) and factory.component.role is Role.TRAINING
    return actions


@contextlib.contextmanager
def attending(spec: Spec, run: RunDirectory) -> Iterator[None]:
    """Enters `during` of each action that has one."""
    with contextlib.ExitStack() as stack:
        for factory in spec.root.arguments["actions"].value:
            if (
                isinstance(factory, Factory)
                and getattr(factory.component.target, "during", Action.during) is not Action.during
            ):
                stack.enter_context(expect(factory, Action).during(run))
        yield
