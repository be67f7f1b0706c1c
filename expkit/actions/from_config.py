"""Builds the actions that a config lists, and checks the metrics that they watch."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping

from expkit.actions.action import Action
from expkit.actions.monitors import Monitor
from expkit.actions.save_models import KeepBest
from expkit.config.factory import Factory
from expkit.config.spec import Spec
from expkit.errors import UsageError, suggest
from expkit.experiment import MAIN_SET, Experiment, instantiate
from expkit.parameters import Role
from expkit.runs import choosing, directions
from expkit.runs.directory import RunDirectory

log = logging.getLogger(__name__)


def build(experiment: Experiment) -> dict[str, Action]:
    """Returns the experiment's actions, by the names under which their state is saved."""
    actions = {repr(factory): instantiate(factory, Action) for factory in experiment.actions}
    if len(actions) < len(experiment.actions):
        raise UsageError("Experiment.actions lists an action twice. Give each its own scope, as in @slow/action.name.")
    if sum(isinstance(action, KeepBest) for action in actions.values()) > 1:
        raise UsageError("Experiment.actions can have one @action.keep_best, since a run has one best checkpoint.")
    for action, factory in zip(actions.values(), experiment.actions, strict=True):
        vars(action)["can_steer"] = isinstance(factory, Factory) and factory.component.role is Role.TRAINING
    return actions


def without_tests(actions: Mapping[str, Action], sets: choosing.Sets) -> dict[str, Action]:
    """Leaves out the actions that watch a test split, so that a stored run which has one still opens."""
    return {name: one for name, one in actions.items() if not (one.metric and choosing.is_test(one.metric, sets))}


def require_no_test(actions: Mapping[str, Action], sets: choosing.Sets, is_new: bool) -> None:
    """Refuses an action that watches a test split. A run that is not new may keep one that cannot steer, unused."""
    for name, action in actions.items():
        if is_new or action.can_steer:
            choosing.require_no_test(f"{name[1:]}.metric", action.metric, sets)
        elif action.metric and choosing.is_test(action.metric, sets):
            log.warning("%s is not called, since %s is a score of a test split.", name[1:], action.metric)


def check_metrics(actions: Mapping[str, Action], available: Collection[str], declared: directions.Declared) -> None:
    """Completes each action's metric, where it leaves out the main set, and refuses one that will never come.

    An action that compares scores also learns their direction.
    """
    for name, action in actions.items():
        if action.metric and action.metric not in available:
            if (full := f"{MAIN_SET}/{action.metric}") not in available:
                raise UsageError(
                    f"{name[1:]}.metric: there is no metric '{action.metric}'.{suggest(full, available)} "
                    f"There are: {', '.join(sorted(available))}."
                )
            action.metric = full
        if isinstance(action, Monitor):
            action.learn_direction(name[1:], declared)


@contextlib.contextmanager
def during_command(spec: Spec, run: RunDirectory) -> Iterator[None]:
    """Enters `during` of each action that has one."""
    with contextlib.ExitStack() as stack:
        for factory in spec.root.arguments["actions"].value:
            if (
                isinstance(factory, Factory)
                and getattr(factory.component.target, "during", Action.during) is not Action.during
            ):
                stack.enter_context(instantiate(factory, Action).during(run))
        yield
