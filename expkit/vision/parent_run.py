"""A pretrained encoder from another expkit run, called the parent run."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import keras
import numpy as np

from expkit.augment.geometry import Size
from expkit.build_facts import remembered
from expkit.data.source import DataInfo
from expkit.errors import UsageError
from expkit.export.trained import Trained, load, rebuild
from expkit.models import wiring
from expkit.models.class_order import class_order
from expkit.parameters import NonNegativeInt, Range
from expkit.registry import register
from expkit.vision.classifier import CLASSIFIER
from expkit.vision.pretrained.source import Pretrained, Weights
from expkit.vision.task import ImageTask

log = logging.getLogger(__name__)


@register("model", "from_run")
class FromRun(Pretrained):
    """The encoder of another run with its weights, for task.classification.pretrained.

    Args:
        run_dir: The directory of the parent run.
        checkpoint: The parent's checkpoint to load: 'latest', 'best' or a step number.
        feature_layer: The layer of the parent's model that gives the features. 0 is the encoder's output, k is the
            output of SimCLR's projection layer k, and -1 is the final projection. For a task of your own, give the name
            of a layer.
        exclude: Regular expressions. Variables whose path matches one are not loaded, and keep their initial values.
    """

    selector = "model.from_run"

    def __init__(
        self,
        run_dir: Path,
        checkpoint: Literal["latest", "best"] | NonNegativeInt = "latest",
        feature_layer: Annotated[int, Range(at_least=-1)] | str = 0,
        exclude: Sequence[str] = (),
    ) -> None:
        super().__init__(exclude)
        self._run_dir = run_dir
        self._checkpoint = checkpoint
        self._feature_layer = feature_layer

    @property
    def size(self) -> Size | None:
        return wiring.fixed_size(self._untrained)

    @property
    def window(self) -> Mapping[str, Any] | None:
        return getattr(self._rebuilt[0], "window", None)

    def network(self, size: Size) -> keras.Model:
        return wiring.resized(self._untrained, size)

    def read(self, network: keras.Model) -> Weights:
        parent = self._parent
        # Paths need not be unique, so variables are matched by identity to the rebuilt model, and by position from
        # there to the parent's model.
        values = {id(own): other for own, other in zip(self._rebuilt[1].weights, parent.model.weights, strict=True)}
        return Weights(
            values=[values.pop(id(variable)).numpy() for variable in network.weights],
            unused=[variable.path for variable in values.values()],
            description=f"step {parent.step} of {parent.run_dir}",
            record={"run_dir": str(parent.run_dir), "run_id": parent.run_id, "step": parent.step},
        )

    def initialize(self, classifier: keras.Layer | None, data: DataInfo, start: str) -> dict[str, Any]:
        if self._checkpoint == "latest" and not self._parent.run_is_complete:
            log.warning(
                "%s is unfinished. This run starts from its step %d, and is outdated once it has trained on.",
                *(self._run_dir, self._parent.step),
            )
        return super().initialize(classifier, data, start)

    def read_classifier(self, class_names: Sequence[str]) -> dict[str, np.ndarray]:
        task, model = self._parent.task, self._parent.model
        if not isinstance(task, ImageTask) or "logits" not in model.output:
            problem = "has none"
        elif (
            isinstance(self._feature_layer, str)
            or task.stages[self._feature_layer] is not task.stages[task.feature_layer]
        ):
            problem = f"has it on feature_layer {task.feature_layer}"
        else:
            subject = f"task.classification.classifier is 'parent', but {self._run_dir}"
            order = class_order(self._parent.class_names, class_names, subject)
            return {variable.name: variable.numpy()[..., order] for variable in model.get_layer(CLASSIFIER).weights}
        raise UsageError(f"task.classification.classifier is 'parent', but {self._run_dir} {problem}. Use 'zeros'.")

    @functools.cached_property
    def _parent(self) -> Trained:
        try:
            return load(self._run_dir, self._checkpoint)
        except UsageError as error:
            raise UsageError(f"model.from_run.run_dir: {error}") from None

    @functools.cached_property
    def _rebuilt(self) -> tuple[Any, keras.Model]:
        return rebuild(remembered(self.selector, lambda: self._parent.blueprint))

    @functools.cached_property
    def _untrained(self) -> keras.Model:
        task, model = self._rebuilt
        if isinstance(self._feature_layer, str):
            return wiring.cut(model, self._feature_layer, "model.from_run.feature_layer")
        if not isinstance(task, ImageTask):
            raise UsageError(
                f"{self._run_dir} is a run of {type(task).__name__}, so model.from_run.feature_layer must name the "
                f"layer that gives the features: one of {', '.join(layer.name for layer in model.layers[-12:])}."
            )
        if self._feature_layer >= len(task.stages):
            raise UsageError(
                f"model.from_run.feature_layer is {self._feature_layer}, but {self._run_dir} has "
                f"{len(task.stages) - 1} projection layer(s)."
            )
        return keras.Model(model.input, task.stages[self._feature_layer], name="parent")
