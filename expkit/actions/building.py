"""Builds the actions that a config lists."""

from expkit.actions.action import Action
from expkit.actions.keeping import KeepBest
from expkit.errors import UsageError
from expkit.session.building import expect
from expkit.session.session import Session


def build(session: Session) -> dict[str, Action]:
    """Returns the experiment's actions, by the names under which their state is saved."""
    actions = {repr(factory): expect(factory, Action) for factory in session.experiment.actions}
    if len(actions) < len(session.experiment.actions):
        raise UsageError("Experiment.actions lists an action twice. Give each its own scope, as in @slow/action.name.")
    if sum(isinstance(action, KeepBest) for action in actions.values()) > 1:
        raise UsageError("Experiment.actions can have one @action.keep_best, since a run has one best checkpoint.")
    return actions
