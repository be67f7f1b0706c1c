"""Self-supervised gradient steps as pure functions of the weights. Nothing here changes a variable."""

import keras
import tensorflow as tf

from expkit.data.source import Features
from expkit.experiments.mt3.network import byol_loss

Weights = list[tf.Tensor]  # One for each of a model's trainable variables.

# The training loop applies loss scaling only to the outer loss. This fixed scale keeps the inner gradients from
# underflowing in float16. It allows entries of up to about 500, and meta-training clips each tensor to a norm of 10.
_FLOAT16_SCALE = 128.0


def read(model: keras.Model) -> Weights:
    """Returns the model's current weights as tensors. Gradients flow through them to the variables."""
    return [tf.convert_to_tensor(variable.value) for variable in model.trainable_variables]


def forward(model: keras.Model, weights: Weights, images: tf.Tensor) -> Features:
    """Returns the outputs that the model would give with `weights`."""
    fixed = [variable.value for variable in model.non_trainable_variables]
    return model.stateless_call(weights, fixed, images, training=False)[0]


def adapt(
    model: keras.Model,
    weights: Weights,
    views: tf.Tensor,
    rate: float,
    *,
    targets: tf.Tensor | None = None,
    clip_norm: float | None = None,
    second_order: bool = False,
) -> tuple[Weights, tf.Tensor]:
    """Takes one step of plain gradient descent on the BYOL loss, and returns the new weights and the targets used.

    The classifier's weights do not affect that loss, and are returned unchanged.

    Args:
        views: All first views, then all second views.
        rate: The learning rate of the step.
        targets: The projections of `views` to predict. None uses the projections from this step's own forward pass.
        clip_norm: The maximum norm of each gradient tensor.
        second_order: Whether an outer tape can differentiate through the gradient. Otherwise the gradient is treated as
            a constant.
    """
    scale = _FLOAT16_SCALE if model.compute_dtype == "float16" else 1.0
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        outputs = forward(model, weights, views)
        targets = outputs["projection"] if targets is None else targets
        loss = scale * byol_loss(outputs["prediction"], targets)

    def moved(weight: tf.Tensor, gradient: tf.Tensor | None) -> tf.Tensor:
        if gradient is None:
            return weight
        if clip_norm:
            gradient = tf.clip_by_norm(gradient, scale * clip_norm)
        return weight - rate / scale * (gradient if second_order else tf.stop_gradient(gradient))

    return list(map(moved, weights, tape.gradient(loss, weights))), targets


def adapted_logits(
    model: keras.Model, weights: Weights, image: tf.Tensor, views: tf.Tensor, rate: float, steps: int
) -> tf.Tensor:
    """Adapts to the views of one float image, and returns its logits after each step, [steps, classes].

    Every step uses the same views, and the targets that `weights` gave them.
    """

    def step(weights: Weights, targets: tf.Tensor | None) -> tuple[Weights, tf.Tensor, tf.Tensor]:
        weights, targets = adapt(model, weights, views, rate, targets=targets)
        # The image is duplicated because, for a batch of one, oneDNN falls back to a much slower convolution.
        return weights, targets, forward(model, weights, tf.stack([image, image]))["logits"][:1]

    weights, targets, first = step(weights, None)
    logits, later_step = [first], tf.function(step, autograph=False)  # Traced once, however many steps follow.
    for _ in range(steps - 1):
        weights, _, after = later_step(weights, targets)
        logits.append(after)
    return tf.concat(logits, axis=0)
