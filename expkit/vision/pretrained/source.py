"""The interface for sources of pretrained weights, and the code that validates the weights and loads them."""

import abc
import dataclasses
import hashlib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import keras
import numpy as np

from expkit.augment.geometry import Size
from expkit.data.source import DataInfo
from expkit.errors import UsageError, abridged
from expkit.models import wiring
from expkit.models.layers import averaged

log = logging.getLogger(__name__)

BAND_MIXER = "band_mixer"


@dataclasses.dataclass(frozen=True)
class Weights:
    """The pretrained weights that `Pretrained.read` returns, and where they came from.

    Attributes:
        values: One array for each variable in the network's `weights`, in the same order, or None where the source
            lacks that variable.
        unused: The names of the source's other arrays, which are listed in the log.
        description: The name of the source in messages.
        record: JSON values that identify the source, such as a path and a hash. They are stored in run.json.
    """

    values: Sequence[np.ndarray | None]
    unused: Sequence[str]
    description: str
    record: dict[str, Any]


class Pretrained(abc.ABC):
    """Base class for a pretrained encoder: an architecture and a source of weights for it.

    A subclass sets `selector`, and implements `network` and `read`. Register it as a `model` to select it with
    `task.classification.pretrained`.

    A run that has a checkpoint must be able to resume without the source's files. `read` is skipped then, so it may use
    the files freely. `network` and `size` are always called, so they must get anything that they need from the files
    through `expkit.remembered`.

    Args:
        exclude: Regular expressions. Variables whose path matches one are not loaded, and keep their initial values.

    Attributes:
        selector: The component's name in gin files, such as 'model.timm_resnet', for error messages.
    """

    selector: ClassVar[str]

    def __init__(self, exclude: Sequence[str] = ()) -> None:
        try:
            self._exclude = [re.compile(pattern) for pattern in exclude]
        except re.error as error:
            raise UsageError(f"{self.selector}.exclude: {error.pattern!r} is no regular expression: {error}.") from None

    @property
    def size(self) -> Size | None:
        """The (height, width) of the images that the weights were trained on, or None if it is unknown."""
        return None

    @property
    def window(self) -> Mapping[str, Any] | None:
        """The `ImageTask.window` of the deep images that the weights were trained on, or None."""
        return None

    @property
    def rate_multiplier(self) -> float:
        """The share of the run's learning rate at which these weights train, unless a variable group says otherwise."""
        return 1.0

    @abc.abstractmethod
    def network(self, size: Size) -> keras.Model:
        """Returns an untrained functional model for images of `size`, (height, width), with values in [0, 1].

        The model must include its own input normalisation. It outputs either features [batch, width] or feature maps
        [batch, height, width, channels], which `build` average-pools.
        """

    @abc.abstractmethod
    def read(self, network: keras.Model) -> Weights:
        """Reads the weights for the model that `network` returned, without assigning them."""

    def read_classifier(self, class_names: Sequence[str]) -> dict[str, np.ndarray]:
        """Returns the `kernel` and `bias` of the source's classifier on these features, for exactly `class_names`.

        It is called for `task.classification.classifier = 'parent'`. The default raises `UsageError`.
        """
        raise UsageError(f"task.classification.classifier = 'parent' needs @model.from_run, not @{self.selector}.")

    def build(self, input_shape: Sequence[int]) -> keras.Model:
        """Returns the untrained encoder for images [height, width, channels], with every layer trainable.

        Greyscale images are repeated to three channels for an RGB network, and other numbers of bands are mixed into
        three by a new 1×1 convolution. Raises `UsageError` if the network cannot take this size or number of
        channels.
        """
        height, width, channels = input_shape
        try:
            self._network = self.network((height, width))
        except ValueError as error:
            raise UsageError(
                f"{self.selector} cannot take images of {height}×{width}. Change the task's image_size. "
                f"Keras says: {error}"
            ) from None
        # Assigning an unchanged value is skipped, so setting only True would leave frozen inner layers frozen.
        self._network.trainable = False
        self._network.trainable = True
        wanted = self._network.inputs[0].shape[-1]
        x = image = keras.Input((height, width, channels), name="image")
        if (channels, wanted) == (1, 3):
            x = keras.layers.Concatenate(name="grey_to_rgb")([x] * 3)
        elif channels not in (1, 3) and wanted == 3:
            mean = keras.initializers.Constant(1 / channels)
            x = keras.layers.Conv2D(3, 1, kernel_initializer=mean, name=BAND_MIXER)(x)
        elif channels != wanted:
            raise UsageError(
                f"{self.selector} takes images of {wanted} channel(s), and the data has {channels}. "
                "For a folder, set dataset.image_folder.channels."
            )
        x = self._network(x)
        return keras.Model(image, averaged(x, "pooled") if len(x.shape) == 4 else x, name="pretrained")

    def rates(self) -> list[tuple[keras.Layer, float]]:
        """Returns what a task's `rate_multipliers` should, after `build`."""
        return [] if self.rate_multiplier == 1 else [(self._network, self.rate_multiplier)]

    def initialize(self, classifier: keras.Layer | None, data: DataInfo, start: str) -> dict[str, Any]:
        """Loads the weights into the encoder from `build`, logs a report, and returns a JSON record for run.json.

        Raises `UsageError` if a variable that is not excluded is missing from the source, has another shape there or is
        not finite. It also raises if an `exclude` pattern matches nothing, or if nothing is left to load.

        Args:
            classifier: The task's classification layer, if it has one.
            data: The description of the training data.
            start: How the classifier is initialised: 'random', 'zeros' or 'parent'. Only 'parent' loads it from the
                source.
        """
        weights = self.read(self._network)
        pairs = list(zip(self._network.weights, weights.values, strict=True))
        unused, head = list(weights.unused), classifier.weights if classifier else []
        if start == "parent":
            values = self.read_classifier(data.class_names)
            pairs += [(variable, values.get(variable.name)) for variable in head]
            unused = [path for path in unused if path not in {variable.path for variable in head}]
        paths = [variable.path for variable, _ in pairs]
        for pattern in self._exclude:
            if not any(map(pattern.search, paths)):
                raise UsageError(
                    f"{self.selector}.exclude: {pattern.pattern!r} matches no variable. They are {_by_layer(paths)}."
                )

        loaded, excluded, missing = [], [], []
        for variable, value in pairs:
            if any(pattern.search(variable.path) for pattern in self._exclude):
                excluded.append(variable.path)
            elif fault := _fault(variable, value):
                missing.append(f"{variable.path} ({fault})")
            else:
                variable.assign(np.asarray(value, variable.dtype))
                loaded.append(variable.path)
        new = [] if start == "parent" else [variable.path for variable in head]
        frozen = [
            variable.path for layer in wiring.leaves(self._network) if not layer.trainable for variable in layer.weights
        ]
        lines = {
            "loaded": _by_layer(loaded),
            "excluded": _by_layer(excluded),
            "missing": abridged(missing, 8) or "none",
            f"new ({start})" if new else "new": _by_layer(new),
            "frozen": _by_layer(frozen),
            "left in the source": _by_layer(unused),
        }
        report = f"Weights from {weights.description}" + "".join(f"\n  {key}: {text}" for key, text in lines.items())
        if missing:
            raise UsageError(
                f"{report}\nTo train the missing variables from scratch, list them in {self.selector}.exclude."
            )
        if not loaded:
            raise UsageError(f"{report}\n{self.selector}.exclude leaves nothing to load.")
        log.info("%s", report)
        return {**weights.record, "loaded": len(loaded), "excluded": excluded}


def chosen(factory: Callable[[], Any] | None, task: str) -> Pretrained | None:
    """Calls the parameter `pretrained` of the task with this selector."""
    made = factory() if factory else None
    if factory and not isinstance(made, Pretrained):
        raise UsageError(f"{task}.pretrained must supply weights, and {factory!r} does not.")
    return made


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _fault(variable: keras.Variable, value: np.ndarray | None) -> str | None:
    if value is None:
        return "not in the source with this shape"
    if value.shape != tuple(variable.shape):
        return f"{list(variable.shape)} here, {list(value.shape)} in the source"
    return None if np.isfinite(value).all() else "not finite in the source"


def _by_layer(paths: Sequence[str]) -> str:
    layers = list(dict.fromkeys(path.rpartition("/")[0] or path for path in paths))
    return f"{len(paths)} variable(s), of {abridged(layers, 8)}" if paths else "none"
