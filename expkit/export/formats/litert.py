"""LiteRT, formerly TensorFlow Lite, with its built-in ops alone."""

import re
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from expkit.errors import extra
from expkit.export.formats import isolated
from expkit.export.formats.format import Format, Unconvertible
from expkit.export.formats.isolated import Arrays


class LiteRt(Format):
    title, suffix = "LiteRT", ".tflite"

    def __init__(self) -> None:
        self._runtime = extra("ai_edge_litert.interpreter", "litert", "--format=litert")

    def convert(self, saved_model: Path, inputs: Sequence[Arrays], network: str) -> bytes:
        try:
            return tf.lite.TFLiteConverter.from_saved_model(str(saved_model)).convert()
        except Exception as error:  # The class of the converter's errors is not public.
            if ops := set(re.findall(r"'tf\.(\w+)' op", str(error))):
                raise Unconvertible(f"LiteRT has no built-in op for {', '.join(sorted(ops))}") from None
            raise


class LiteRtInt8(LiteRt):
    """The network's weights and activations are 8-bit. Inputs and outputs keep their types.

    Preprocessing stays in float, since its ranges depend on the image's size, and so does each op that gives an output.
    """

    is_quantised = True

    def convert(self, saved_model: Path, inputs: Sequence[Arrays], network: str) -> bytes:
        (file := saved_model.with_name("float.tflite")).write_bytes(super().convert(saved_model, inputs, network))
        with isolated.runner(file) as run:  # Calibration runs the same ops in this process, which must not crash.
            run(**inputs[0])
        plain = self._runtime.Interpreter(str(file))
        outside = [tensor["name"] for tensor in plain.get_tensor_details() if f"{network}/" not in tensor["name"]]
        converter = tf.lite.TFLiteConverter.from_saved_model(str(saved_model))
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: (("serving_default", one) for one in inputs)
        # The debugger is the only public way to leave some ops out.
        options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=outside)
        debugger = tf.lite.experimental.QuantizationDebugger(converter=converter, debug_options=options)
        return debugger.get_nondebug_quantized_model()
