"""Checks before the first step, for errors that would otherwise appear only after hours of training."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from expkit.data.pipeline import has_one_shape
from expkit.errors import UsageError, suggest
from expkit.experiment import MAIN_SET, TRAINING_SET
from expkit.runs import directions
from expkit.runtime import internals, replica
from expkit.session import graph_checks
from expkit.session.session import Session

if TYPE_CHECKING:
    from expkit.actions import Action
    from expkit.evaluation.evaluator import Evaluator
    from expkit.training.cadence import Cadence
    from expkit.training.stepper import Stepper

log = logging.getLogger(__name__)


def check_before_training(
    session: Session,
    cadence: Cadence,
    evaluator: Evaluator,
    actions: Mapping[str, Action],
    stepper: Stepper,
    will_evaluate: bool,
) -> None:
    """Evaluates one batch, and checks the actions' metrics, the bindings and the traced step. No weight changes."""
    spec = session.spec
    needs_scores = will_evaluate or cadence.eval_every or actions or session.experiment.metrics or spec.unconsumed()
    scores = _sample(session, evaluator) if needs_scores else {}
    # The logs of a step that is not traced are known only once it has run.
    unknown = [a.metric for a in actions.values() if not stepper.traced and a.metric and a.metric.startswith("train/")]
    check_metrics(actions, [*stepper.names, *unknown, *scores], session.directions)
    _warn_of_skipped_prepare(session)
    for name, action in actions.items():
        if action.metric in scores and not cadence.eval_every and not action.follows_watcher:
            raise UsageError(f"{name[1:]}.metric is {action.metric}, which needs Experiment.eval_every to be set.")
    if not stepper.traced:
        log.warning("Experiment.eager is slow, and skips the checks of the traced step. Turn it off for real runs.")
        return
    if spec.unconsumed():  # The export may be the only code that reads those bindings.
        _ = session.exporter
    if idle := spec.unconsumed():
        raise UsageError("\n".join(idle))
    if idle := stepper.step.unreached():
        log.warning("The loss does not depend on %d trainable variable(s): %s.", len(idle), ", ".join(idle[:5]))
    uses_onednn = internals.uses_onednn() and "CPU" in session.devices[0]
    if uses_onednn and (ops := graph_checks.faulty_convolutions(stepper.graph)):
        log.warning(
            "oneDNN can give wrong gradients for a strided 1×1 convolution on few channels, as in %s. Use Keras's own "
            "Conv layers, or set TF_ENABLE_ONEDNN_OPTS=0.",
            ops[0],
        )
    session.workers.check_signals()
    if ops := graph_checks.stateful_random_ops(stepper.traced):
        log.warning(
            "The step uses %s, so a resume will not repeat it exactly. %s", ", ".join(ops), graph_checks.USE_RANDOM
        )


def check_metrics(
    actions: Mapping[str, Action], available: Collection[str], declared: directions.Declared | None = None
) -> None:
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
        if learn := getattr(action, "learn_direction", None):
            learn(name[1:], declared or {})


def _warn_of_skipped_prepare(session: Session) -> None:
    classes = type(session.task).__mro__
    overriding, deciding = (next(c for c in classes if name in vars(c)) for name in ("prepare", "always_prepare"))
    if session.task.always_prepare or "always_prepare" in vars(session.task) or issubclass(deciding, overriding):
        return
    sets = {TRAINING_SET: session.train_source, **session.eval_sources}
    if skipped := [repr(name) for name, source in sets.items() if has_one_shape(source)]:
        log.warning(
            "%s.prepare is not called for %s, whose examples have one shape. Give the class `always_prepare = True` "
            "to call it, or `always_prepare = False` if that is as intended.",
            *(overriding.__name__, ", ".join(skipped[:4])),
        )


def _sample(session: Session, evaluator: Evaluator) -> dict[str, float]:
    statistics = [variable for variable in session.model.non_trainable_variables if not replica.is_seed_state(variable)]
    before = [variable.value.read_value() for variable in statistics]
    scores = evaluator.sample()
    pairs = zip(statistics, before, strict=True)
    if altered := [new.path for new, old in pairs if not np.array_equal(new.numpy(), old)]:
        log.warning(
            "%s.evaluate changes the model (%s), so its scores depend on the batches, and training on when it is "
            "evaluated. Call the model with training=False.",
            *(type(session.task).__name__, altered[0]),
        )
    return scores
