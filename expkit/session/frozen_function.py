"""The frozen part of a task as a graph: what identifies it, and the fastest way to run it."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import xxhash
from google.protobuf import text_format

from expkit.data import Features
from expkit.runtime import machine
from expkit.runtime.tracing import graph

_REPEATABLE = {"ReadVariableOp", "ResourceGather", "Assert"}
_BATCH = 16


class FrozenFunction:
    """Runs on batches of a fixed size, so that an example's result does not depend on the run's batch size.

    Attributes:
        inputs: The names of the features that it takes.
        description: Is equal in every process for functions that compute the same from the same weights.
    """

    def __init__(self, function: Callable[[Features], tf.Tensor], specs: dict[str, tf.TensorSpec], device: str) -> None:
        self._function, self._specs, self._device, self.inputs = function, specs, device, list(specs)
        self.traced = self._trace(_BATCH)
        definition = self.traced.graph.as_graph_def()
        text = text_format.MessageToString(definition)
        for index, inner in enumerate(definition.library.function):  # Their names count this process's traces.
            text = text.replace(f'"{inner.signature.name}"', f'"{index}"')
        is_rounded = "GPU" in device and tf.config.experimental.tensor_float_32_execution_enabled()
        self.description = f"{tf.__version__} {'CPU' in device} {is_rounded}\n{text}"

    @property
    def is_repeatable(self) -> bool:
        """Whether its result depends on nothing but its inputs and the variables in `traced.variables`."""
        has_state = any(
            op.op_def.is_stateful and op.type not in _REPEATABLE for op in self.traced.graph.get_operations()
        )
        captures_more = len(self.traced.variables) != len(self.traced.captured_inputs)
        return not (has_state or captures_more or "PyFunc" in self.description)

    def digest(self) -> str:
        """Returns a hash of the graph and of the weights as they are now, which a watcher replaces time and again."""
        # Sorted, since TensorFlow lists a graph's variables in no fixed order.
        weights = sorted((v.name, xxhash.xxh128_hexdigest(v.numpy().tobytes())) for v in self.traced.variables)
        return xxhash.xxh128_hexdigest(f"{self.description}{weights}".encode())

    def __call__(self, inputs: dict[str, np.ndarray], rows: list[int]) -> np.ndarray:
        """Returns the results for these rows of the inputs."""
        function, batch_size, threads = self._fastest

        def compute(part: np.ndarray) -> np.ndarray:
            with tf.device(self._device):
                return function({name: tf.constant(values[part]) for name, values in inputs.items()}).numpy()

        parts = np.reshape(rows + rows[-1:] * (-len(rows) % batch_size), [-1, batch_size])
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            return np.concatenate(list(pool.map(compute, parts)))[: len(rows)]

    @functools.cached_property
    def _fastest(self) -> tuple[Any, int, int]:
        """On a CPU, a transformer is fastest compiled, with one image on each core. XLA slows convolutions there."""
        types = [op.type for op in self.traced.graph.get_operations()]
        if "CPU" in self._device and types.count("Softmax") > sum("Conv" in name for name in types):
            with contextlib.suppress(tf.errors.InvalidArgumentError), tf.device(self._device):  # An op that XLA lacks.
                compiled = self._trace(1, jit_compile=True)
                compiled({name: tf.zeros([1, *spec.shape[1:]], spec.dtype) for name, spec in self._specs.items()})
                return compiled, 1, machine.cores()
        return self.traced, _BATCH, 1

    def _trace(self, batch_size: int, **options: bool) -> Any:
        specs = {name: tf.TensorSpec([batch_size, *spec.shape[1:]], spec.dtype) for name, spec in self._specs.items()}
        with tf.device(self._device):
            return graph(self._function, **options).get_concrete_function(specs)
