"""The frozen model of another run, as a layer."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from expkit.build_facts import remembered
from expkit.errors import UsageError
from expkit.export.trained import Trained, load, rebuild
from expkit.models.class_order import class_order
from expkit.parameters import NonNegativeInt
from expkit.protocols import unadapted
from expkit.registry import register
from expkit.runtime.tracing import graph, user_code

log = logging.getLogger(__name__)


@register("model", "teacher")
class Teacher(keras.Layer):
    """The frozen model of another run, for distillation or pseudo-labels.

    Make it in `Task.build` from the `DataInfo`, and keep it in the model. Its weights are then in this run's
    checkpoints, so the other run is needed only at the start. Called on a batch, it returns what the other run's export
    returns, in inference mode and without gradients. So a model that adapts to each input teaches unadapted.

    Its classes are put in this run's order by name: in `class_id`, and in each output but `features` whose last axis
    has a value for each class. A teacher that predicts other classes is refused.

    Args:
        run_dir: The directory of the teacher's run.
        checkpoint: The checkpoint to load: 'latest', 'best' or a step number.
    """

    def __init__(
        self, data: Any, /, run_dir: Path, checkpoint: Literal["latest", "best"] | NonNegativeInt = "latest"
    ) -> None:
        super().__init__(autocast=False)
        weights = []

        def read() -> dict[str, Any]:
            parent = _load(data, run_dir, checkpoint)
            weights.extend(parent.model.get_weights())
            return {
                "blueprint": parent.blueprint,
                "inputs": list(parent.inputs),
                "run_id": parent.run_id,
                "step": parent.step,
            }

        # The name tells several teachers apart, and is the same in every build.
        facts = remembered(f"model.teacher/{self.name}", read)
        task, self.model = rebuild(facts["blueprint"])
        self._serve, self._input_names = user_code(unadapted(task).serve), facts["inputs"]
        theirs, own = facts["blueprint"]["data"]["class_names"], list(data.class_names)
        is_reordered = theirs != own and sorted(theirs) == sorted(own)
        self._order = tuple(class_order(theirs, own, f"model.teacher: {run_dir}")) if is_reordered else None
        if weights:  # On a resume, the checkpoint has the weights.
            self.model.set_weights(weights)
        self.trainable, self.built = False, True

    def call(self, batch: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Takes the raw inputs of the teacher's export by name, and ignores other features."""
        if missing := [name for name in self._input_names if name not in batch]:
            raise UsageError(f"model.teacher takes {', '.join(missing)}, and the batch has {', '.join(batch)}.")
        outputs = self._serve(self.model, {name: batch[name] for name in self._input_names})
        if self._order:
            outputs = {name: _reordered(name, values, self._order) for name, values in outputs.items()}
        return {name: tf.stop_gradient(values) for name, values in outputs.items()}


def _is_by_class(name: str, values: tf.Tensor, classes: int) -> bool:
    return name != "features" and values.shape.rank > 1 and values.shape[-1] == classes


def _reordered(name: str, values: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    """`order` has the teacher's index of each of this run's classes."""
    if name == "class_id":
        return tf.gather(tf.constant(np.argsort(order), values.dtype), values)
    if len(order) == 2 and name in ("logits", "output") and values.shape[1:].num_elements() == 1:
        raise UsageError(
            f"model.teacher has the two classes in the other order, and its {name!r} is one number for its second "
            "class. Give this run's data the teacher's order of classes."
        )
    return tf.gather(values, list(order), axis=-1) if _is_by_class(name, values, len(order)) else values


def _predicts_classes(parent: Trained) -> bool:
    """An encoder that was trained without labels still knows its data's classes, and can teach on any others."""
    serve = graph(lambda inputs: user_code(parent.task.serve)(parent.model, inputs))
    outputs = serve.get_concrete_function(parent.inputs).structured_outputs
    classes = len(parent.class_names)
    return "class_id" in outputs or any(_is_by_class(name, values, classes) for name, values in outputs.items())


def _load(data: Any, run_dir: Path, checkpoint: int | str) -> Trained:
    try:
        parent = load(run_dir, checkpoint)
    except UsageError as error:
        raise UsageError(f"model.teacher.run_dir: {error}") from None
    log.info("The teacher is step %d of %s.", parent.step, parent.run_dir)
    if checkpoint == "latest" and not parent.run_is_complete:
        log.warning("%s is unfinished, so this run is outdated once the teacher has trained on.", run_dir)
    if unadapted(parent.task) is not parent.task:
        log.warning("%s adapts to each input, which a frozen teacher cannot. It teaches unadapted.", run_dir)
    if data.class_names and parent.class_names not in ((), data.class_names) and _predicts_classes(parent):
        class_order(parent.class_names, data.class_names, f"model.teacher: {run_dir}")
    return parent
