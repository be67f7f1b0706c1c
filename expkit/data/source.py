"""What a data set tells the framework, and how it is read."""

import abc
import dataclasses

import tensorflow as tf

Features = dict[str, tf.Tensor]


@dataclasses.dataclass(frozen=True)
class DataInfo:
    """Describes one split.

    Attributes:
        examples: The exact count.
        features: Shape and dtype of one example's features; a size that varies is None. By convention `image` is
            uint8 [height, width, channels] and `label` is an int32 index into `class_names`.
        class_names: Empty for data without labels.
        fingerprint: Changes when the data does, and not when it moves. Empty if unknown.
    """

    examples: int
    features: dict[str, tf.TensorSpec]
    class_names: tuple[str, ...] = ()
    fingerprint: str = ""


class Source(abc.ABC):
    """One split of a data set."""

    info: DataInfo
