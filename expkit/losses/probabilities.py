"""Finds out whether a model's output stands for class probabilities, and converts it to them.

A loss can be a class, a function, a partial or a wrapper around any of those, so neither its name nor its attributes
tell whether it takes logits. Its values do: a cross-entropy is recognised by calling it on made-up outputs.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from expkit.losses.keras_losses import OutputLoss
from expkit.losses.loss import Loss

# The log-odds that the made-up outputs give the true class, from badly wrong to just right.
_LOG_ODDS = np.array([-12, -9, -6, -3, 0, 0.25])
_CHANCES = 1 / (1 + np.exp(-_LOG_ODDS))
_TINY = 1e-30
_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "EnsureShape")

# The losses of examples, from their targets and outputs as rows [examples, width].
_Losses = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Link:
    """How a float32 output [batch, ..., width] relates to probabilities.

    Attributes:
        exclusive: Whether the last axis holds classes of which one is true. Otherwise each value is a yes or a no.
        from_logits: Whether the output holds logits.
        after_sigmoid: Whether exclusive classes have each passed through a sigmoid, which Keras's losses undo.
    """

    exclusive: bool
    from_logits: bool
    after_sigmoid: bool = False

    def probabilities(self, output: tf.Tensor) -> tf.Tensor:
        """Returns values in [0, 1] of the same shape, which sum to 1 over exclusive classes."""
        if self.from_logits or self.after_sigmoid:
            return tf.nn.softmax(self.logits(output)) if self.exclusive else tf.sigmoid(output)
        if not self.exclusive:
            return tf.clip_by_value(output, 0.0, 1.0)
        positive = tf.maximum(output, _TINY)
        return positive / tf.reduce_sum(positive, axis=-1, keepdims=True)

    def logits(self, output: tf.Tensor) -> tf.Tensor:
        """Returns logits of the same shape, whose softmax or sigmoid is `probabilities`."""
        if self.from_logits:
            return output
        log_chance = tf.math.log(tf.maximum(output, _TINY))
        if self.exclusive and not self.after_sigmoid:
            return log_chance
        return log_chance - tf.math.log(tf.maximum(1 - output, _TINY))


def final_activation(output: tf.Tensor) -> str | None:
    """Returns 'Softmax' or 'Sigmoid' if that op computed a traced output, and None for any other or eager one."""
    if not tf.is_symbolic_tensor(output):
        return None
    source = output
    while source.op.type in _KEEP_VALUES:
        source = source.op.inputs[0]
    if source.op.type == "Softmax" and source.shape[-1] == output.shape[-1]:
        return "Softmax"
    return "Sigmoid" if source.op.type == "Sigmoid" else None


def find_link(
    loss: OutputLoss | None, target: tf.TensorSpec, output: tf.TensorShape, activation: str | None
) -> Link | None:
    """Returns None for an output that is no probability, such as a regression's or a margin. Call it outside a graph.

    Args:
        target: Describes a batch of targets.
        output: The shape of a batch of outputs.
        activation: The output's `final_activation`. It overrules the loss's `from_logits`, as it does in Keras.
    """
    width = output[-1] if output.rank > 1 else 1
    if activation == "Softmax":
        return Link(exclusive=width > 1, from_logits=False)
    link = _link_of_loss(loss, target.shape, output, width) if loss and width else None
    if activation != "Sigmoid":
        return link
    if link:
        return Link(link.exclusive, from_logits=False, after_sigmoid=link.exclusive)
    # With another loss, a sigmoid may only bound a regression.
    return None if target.dtype.is_floating else Link(exclusive=False, from_logits=False)


def _link_of_loss(loss: OutputLoss, target: tf.TensorShape, output: tf.TensorShape, width: int) -> Link | None:
    if isinstance(loss.loss, Loss) and "values" not in loss.loss.kinds:
        return Link(exclusive=True, from_logits=True)
    is_sparse = width > 1 and (target.rank < output.rank or target[-1] == 1)

    def as_batch(rows: np.ndarray, rank: int) -> tf.Tensor:
        """Gives each example one position, however many the model's output has."""
        shape = [len(rows), *[1] * (rank - 2), -1] if rank > 1 else [len(rows)]
        return tf.constant(rows.reshape(shape), tf.float32)

    def losses(targets: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        targets = targets.argmax(axis=1) if is_sparse else targets
        try:
            with tf.device("CPU:0"):
                return loss.terms(as_batch(targets, target.rank), as_batch(outputs, output.rank), None).values.numpy()
        except Exception:  # A user's loss may refuse made-up values with any error.
            return np.full(len(outputs), np.nan)

    for from_logits in (True, False):
        if not is_sparse and _is_binary_entropy(losses, width, from_logits):
            return Link(exclusive=False, from_logits=from_logits)
    for from_logits in (True, False):
        # The loss may ignore one class, such as padding.
        if width > 1 and any(_is_class_entropy(losses, width, from_logits, true) for true in (0, 1)):
            return Link(exclusive=True, from_logits=from_logits)
    return None


def _is_binary_entropy(losses: _Losses, width: int, from_logits: bool) -> bool:
    ones = np.ones((len(_LOG_ODDS), width))
    for_yes, for_no = (_LOG_ODDS, -_LOG_ODDS) if from_logits else (_CHANCES, 1 - _CHANCES)
    yes, no = losses(ones, ones * for_yes[:, None]), losses(0 * ones, ones * for_no[:, None])
    return _falls_like_entropy(yes) and _falls_like_entropy(no)


def _is_class_entropy(losses: _Losses, width: int, from_logits: bool, true: int) -> bool:
    """Only classes 0 and 1 compete, so that the test is the same for any number of classes."""
    targets, chances = np.zeros((len(_CHANCES), width)), np.full((len(_CHANCES), width), 1e-12)
    targets[:, true], chances[:, true], chances[:, 1 - true] = 1, _CHANCES, 1 - _CHANCES
    found = losses(targets, np.log(chances) if from_logits else chances)
    if not _falls_like_entropy(found):
        return False
    if from_logits:  # A softmax ignores a constant that is added to all logits. A margin or a distance does not.
        return np.allclose(losses(targets, np.log(chances) + 5), found, rtol=1e-3, atol=1e-4)
    return losses(targets, 10 * chances)[0] <= found[0] + 1e-3  # Poisson's loss also charges for the outputs' sum.


def _falls_like_entropy(losses: np.ndarray) -> bool:
    """Whether losses at `_LOG_ODDS` fall as −log p does: steadily at first, then more slowly, and still at the end.

    Label smoothing, class weights and a focal factor keep that shape. A hinge is straight, a square is never steady,
    and a distance from the label 0 rises again at the end.
    """
    if not np.isfinite(losses).all():
        return False
    drops = -np.diff(losses)
    is_steady = abs(drops[0] - drops[1]) < 0.25 * drops[1]
    return bool((drops > 0).all() and is_steady and drops[3] < 0.99 * drops[2])
