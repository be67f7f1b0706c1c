"""Lets a trial use the graphs that an earlier trial in its process has traced.

Each trial builds its own task, model and optimizer, as it would alone. Their variables then move into the memory that
the earlier graphs use. The seed and the learning rate are such variables, so no graph holds either as a constant.
"""

import dataclasses
import logging
import math
import re
from collections.abc import Sequence

import keras
import tensorflow as tf

from expkit.evaluation.batch_step import BatchStep
from expkit.runs.directions import Declared
from expkit.runtime import internals
from expkit.session.session import Session
from expkit.task import Task
from expkit.training import python_state
from expkit.training.stepper import Block
from expkit.training.updater import Updater

log = logging.getLogger(__name__)

# Beside the latest trial's graphs, those of small models stay, for the trials that return after a rung.
_MOST_KEPT, _MOST_SPARE_BYTES = 12, 64 * 2**20
_GRAPH_INPUTS = re.compile(r"Experiment\.(seed|learning_rate)|(.*/)?dataset\.cross_validation\.fold")
_SHOWN_BY_PREVIEWS = re.compile(r"augment|dataset\.|image_size|Experiment\.task")


@dataclasses.dataclass
class Traced:
    """What is the same for all trials with the same graphs. The first of them fills it in.

    Attributes:
        directions: What the rehearsal has found.
        description: The files that describe the model, by name.
        previews: Whether to draw the first batch, which no earlier trial with this data and augmentation has done.
    """

    task: Task
    variables: Sequence[keras.Variable]
    block: Block | None = None
    evaluation: BatchStep | None = None
    directions: Declared | None = None
    description: dict[str, str] | None = None
    previews: bool = True


_kept: dict[str, Traced] = {}
_previewed: set[str] = set()


def share(session: Session, updater: Updater) -> Traced:
    """Returns what an earlier trial has left for this one, or else an empty record that is kept for later ones."""
    built = session.built
    groups = (session.model.variables, *updater.variables.values(), updater.inputs)
    own = Traced(built.task, [variable for group in groups for variable in group])
    inputs = session.provenance.config_inputs
    shown = repr([(key, own["value"]) for key, own in inputs.items() if _SHOWN_BY_PREVIEWS.search(key)])
    own.previews = shown not in _previewed
    _previewed.add(shown)
    if built.experiment.eager or any(isinstance(v.value, tf.distribute.DistributedValues) for v in own.variables):
        return own
    key = _key(session, updater, own.variables)
    earlier = _kept.pop(key, None)
    # A task that has read the seed in Python may have made a constant of it.
    if earlier and (vars(earlier.task).get("_seed_if_read") in (None, built.experiment.seed)):
        log.info("The graphs of an earlier trial serve this one.", extra={"file_only": True})
        for new, old in zip(own.variables, earlier.variables, strict=True):
            internals.move_into(new, old)
        own = earlier
    while len(_kept) >= _MOST_KEPT or sum(map(_bytes, _kept.values())) > _MOST_SPARE_BYTES:
        del _kept[next(iter(_kept))]
    _kept[key] = own
    return own


def _key(session: Session, updater: Updater, variables: Sequence[keras.Variable]) -> str:
    """Covers the settings, and all that the task and its layers hold, such as the statistics of a fold."""
    built, inputs = session.built, session.provenance.config_inputs
    settings = {key: entry["value"] for key, entry in inputs.items() if not _GRAPH_INPUTS.fullmatch(key)}
    held = built.task, internals.all_layers(built.model), built.data, built.budget.total_steps, updater.constant_rate
    return python_state.digest((settings, held), variables)


def _bytes(traced: Traced) -> int:
    return sum(math.prod(variable.shape) * tf.as_dtype(variable.dtype).size for variable in traced.variables)
