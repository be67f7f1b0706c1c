"""Looks in a traced function for ops that a GPU cannot run, or not deterministically. It needs no GPU."""

import dataclasses
import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from expkit.runtime import internals

# The GPU kernels that raise if op determinism is on. The registry of kernels does not say so, but their messages do.
_NONDETERMINISTIC = re.compile(
    r"AdjustContrast(v2)?|(Dense)?Bincount|CropAndResizeGrad(Boxes|Image)|Dilation2DBackprop(Filter|Input)"
    r"|FakeQuantWithMinMaxVars(PerChannel)?Gradient|MaxPoolGradWithArgmax|ResizeNearestNeighborGrad"
    r"|SparseTensorDenseMatMul|(Sparse)?SoftmaxCrossEntropyWithLogits|Timestamp"
)
# TensorFlow resolves these before it places any op.
_STRUCTURE = re.compile(
    r"(Stateless|Stateful)?(If|While|Case|PartitionedCall)|Const|Identity|IdentityN|NoOp|Placeholder"
)


@dataclasses.dataclass(frozen=True)
class Op:
    """A `NodeDef`, and whether XLA compiles it."""

    node: Any
    is_compiled: bool

    def has_kernel(self) -> bool:
        """Whether a GPU, or XLA for a GPU, has the op for these dtypes. XLA knows only once it has compiled."""
        return any(all(map(self._meets, kernel.constraint)) for kernel in _kernels(self.node.op, self.is_compiled))

    def _meets(self, constraint: Any) -> bool:
        allowed = constraint.allowed_values.list.type
        return not allowed or set(self._dtypes(constraint.name)) <= set(allowed)

    def _dtypes(self, attribute: str) -> list[int]:
        value = self.node.attr.get(attribute)
        return [] if value is None else [value.type] if value.type else list(value.list.type)

    def refuses_determinism(self) -> bool:
        if self.is_compiled or not self.has_kernel():
            return False
        if self.node.op.startswith("FusedBatchNormGrad"):
            return not self.node.attr["is_training"].b
        if self.node.op == "DenseBincount":
            return not self.node.attr["binary_output"].b
        return bool(_NONDETERMINISTIC.fullmatch(self.node.op))

    def describe(self, layers: Collection[str]) -> str:
        dtypes = [dtype for name in ("T", "Tparams", "dtype") for dtype in self._dtypes(name)]
        on = f" on {tf.as_dtype(dtypes[0]).name}" if dtypes else ""
        return f"{self.node.op}{on} {place(self.node.name, layers)}"


@functools.cache  # A look into the registry takes a millisecond, and a step has thousands of ops.
def _kernels(op_type: str, is_compiled: bool) -> list[Any]:
    devices = ("XLA_GPU_JIT",) if is_compiled else ("GPU", "DEFAULT")
    return [one for one in internals.registered_kernels(op_type) if one.device_type in devices and not one.label]


def place(node_name: str, layers: Collection[str]) -> str:
    """Says where an op is, such as "in the gradient of layer 'stem_pool'"."""
    scopes = node_name.split("/")
    # The scope of a layer is its name and a number.
    names = (name for scope in reversed(scopes[:-1]) for name in (re.sub(r"_\d+$", "", scope), scope))
    if layer := next((name for name in names if name in layers), None):
        is_gradient = any(scope.startswith("gradient") for scope in scopes)
        return f"in {'the gradient of ' if is_gradient else ''}layer '{layer}'"
    return f"outside the model ({node_name})"


def of_function(function: Any) -> list[Op]:
    """Returns the ops that a concrete function runs, in the functions that it calls too."""
    library = {inner.signature.name: inner for inner in function.graph.as_graph_def().library.function}
    return list(_ops(function.function_def, library, is_compiled=False))


def _ops(definition: Any, library: dict[str, Any], is_compiled: bool) -> Iterator[Op]:
    is_compiled = is_compiled or ("_XlaMustCompile" in definition.attr and definition.attr["_XlaMustCompile"].b)
    constants: set[str] = set()
    for node in _needed(definition):
        called = [name.name for value in node.attr.values() for name in (value.func, *value.list.func) if name.name]
        for name in called:
            yield from _ops(library[name], library, is_compiled)
        inputs = [_node_name(name) for name in node.input if not name.startswith("^")]
        if node.op == "Const" or (inputs and not called and constants.issuperset(inputs)):
            constants.add(node.name)  # TensorFlow computes this node before the first step.
        elif not _STRUCTURE.fullmatch(node.op):
            yield Op(node, is_compiled)


def _needed(definition: Any) -> list[Any]:
    """Leaves out the nodes on which neither a result nor a side effect depends."""
    nodes = {node.name: node for node in definition.node_def}
    pending, needed = [*definition.ret.values(), *definition.control_ret.values()], set()
    while pending:
        if (name := _node_name(pending.pop())) in nodes and name not in needed:
            needed.add(name)
            pending += nodes[name].input
    return [node for name, node in nodes.items() if name in needed]


def _node_name(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]
