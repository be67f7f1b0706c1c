"""Builds the actions that a config lists."""

import contextlib
import logging
from collections.abc import Iterator

from expkit.actions.action import Action
from expkit.actions.keeping import KeepBest
from expkit.config.factory import Factory
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.parameters import Role
from expkit.runs import choosing
from expkit.runs.directory import RunDirectory
from expkit.session.building import expect
from expkit.session.session import Session

log = logging.getLogger(__name__)


def build(session: Session) -> dict[str, Action]:
    """Returns the experiment's actions, by the names under which their state is saved.

    Any that watches a test split is left out, so that a stored run which has one still opens. See `require_no_test`.
    """
    return {name: action for name, action in _all(session).items() if not watches_test(action, session)}


def watches_test(action: Action, session: Session) -> bool:
    return bool(action.metric and choosing.is_test(action.metric, session.test_splits))


def require_no_test(session: Session, is_new: bool) -> None:
    """Refuses an action that watches a test split. A run that is not new may keep one that cannot steer, unused."""
    for name, action in _all(session).items():
        if is_new or action.can_steer:
            choosing.require_no_test(f"{name[1:]}.metric", action.metric, session.test_splits)
        elif watches_test(action, session):
            log.warning("%s is not called, since %s is a score of a test split.", name[1:], action.metric)


def _all(session: Session) -> dict[str, Action]:
    actions = {repr(factory): expect(factory, Action) for factory in session.experiment.actions}
    if len(actions) < len(session.experiment.actions):
        raise UsageError("Experiment.actions lists an action twice. Give each its own scope, as in @slow/action.name.")
    if sum(isinstance(action, KeepBest) for action in actions.values()) > 1:
        raise UsageError("Experiment.actions can have one @action.keep_best, since a run has one best checkpoint.")
    for action, factory in zip(actions.values(), session.experiment.actions, strict=True):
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
