"""ONNX, through tf2onnx and ONNX Runtime."""

import logging
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from expkit.errors import extra
from expkit.export.formats.format import Format, Unconvertible
from expkit.export.formats.isolated import Arrays

_OPSET = 17


class Onnx(Format):
    title, suffix = "ONNX", ".onnx"

    def __init__(self) -> None:
        modules = ("tf2onnx", "onnx", "onnxruntime")
        self._tf2onnx, self._onnx, _ = (extra(module, "onnx", "--format=onnx") for module in modules)

    def convert(self, saved_model: Path, inputs: Sequence[Arrays], network: str) -> bytes:
        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        # The steps of tf2onnx's command line. Its functions in `convert` would lose lookup tables.
        frozen, ins, outs, tables, names = self._tf2onnx.tf_loader.from_saved_model(
            str(saved_model), None, None, return_initialized_tables=True, return_tensors_to_rename=True
        )
        _replace_erfc(frozen)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(frozen, name="")
            converted = self._tf2onnx.tfonnx.process_tf_graph(
                graph,
                continue_on_error=True,
                opset=_OPSET,
                input_names=ins,
                output_names=outs,
                initialized_tables=tables,
                tensors_to_rename=names,
            )
        model = self._tf2onnx.optimizer.optimize_graph(converted).make_model("")
        # tf2onnx leaves an op that it does not know in the graph.
        if ops := {node.op_type for node in model.graph.node if not self._onnx.defs.has(node.op_type, node.domain)}:
            raise Unconvertible(f"tf2onnx cannot convert the op {', '.join(sorted(ops))}")
        return model.SerializeToString()


def _replace_erfc(graph: tf.compat.v1.GraphDef) -> None:
    """TensorFlow's GELU uses 1 − erf as one op, which ONNX lacks."""
    for node in [node for node in graph.node if node.op == "Erfc"]:
        erf = graph.node.add(name=f"{node.name}/erf", op="Erf", input=node.input, attr=node.attr)
        one = graph.node.add(name=f"{node.name}/one", op="Const")
        one.attr["dtype"].type = node.attr["T"].type
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1.0, node.attr["T"].type))
        node.op, node.input[:] = "Sub", [one.name, erf.name]
