"""Gives an exported model the call interface of the SavedModels from google-research/simclr."""

from typing import Any

import keras
import tensorflow as tf

from expkit.data.source import Features
from expkit.models import wiring
from expkit.models.resnet import ENDPOINTS


def attach(module: Any, model: keras.Model, encoder: keras.Layer, encoded: keras.KerasTensor) -> None:
    """Adds `module(images, trainable)` and `module.trainable_variables_list`.

    The call takes float32 [batch, height, width, channels] in [0, 1], does not crop it, and returns tensors under the
    reference implementation's names. With `trainable`, batch normalisation uses the batch's statistics and updates its
    moving statistics. Only a ResNet encoder has the endpoints before `final_avg_pool` and accepts images of any size.

    Args:
        encoded: The output of `encoder` within `model`.
    """
    shape = model.input.shape
    tapped = None
    if {layer.name for layer in getattr(encoder, "layers", ())}.issuperset(ENDPOINTS):
        tapped, shape = wiring.tapped(encoder, ENDPOINTS, (None, None)), (None, None, None, shape[-1])
    heads = keras.Model(encoded, dict(model.output))

    @tf.function
    def call(inputs: tf.Tensor, trainable: bool = False) -> Features:
        tensors = (
            tapped(inputs, training=trainable) if tapped else {"final_avg_pool": encoder(inputs, training=trainable)}
        )
        outputs = heads(tensors["final_avg_pool"], training=trainable)
        tensors |= {"proj_head_input": tensors["final_avg_pool"], "proj_head_output": outputs["projection"]}
        return tensors | ({"logits_sup": outputs["logits"]} if "logits" in outputs else {})

    for trainable in (False, True):
        call.get_concrete_function(tf.TensorSpec(shape, tf.float32), trainable)
    module.__call__ = call
    module.trainable_variables_list = [variable.value for variable in model.trainable_variables]
