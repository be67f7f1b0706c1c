"""Finds out how much of a training step XLA can compile, by lowering one replica's part of it."""

import contextlib
import dataclasses
import enum
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from expkit.data import Features
from expkit.data.padding import vary
from expkit.errors import ExpkitError
from expkit.runtime import gpu_ops, internals, native_log, process_state
from expkit.session.builder import BuiltModel
from expkit.training.step import TrainStep
from expkit.training.update_step import UpdateStep

_SYNCHRONIZED = (
    "batch norm takes its statistics over all replicas. With Experiment.global_batch_norm = False, each replica uses "
    "its own"
)


class Extent(enum.Enum):
    """What XLA can compile."""

    STEP = "the whole step"
    GRADIENTS = "each replica's loss and gradients"
    MODEL = "the model and its gradients, but not the loss, which crosses replicas"
    NOTHING = "nothing"


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What lowering has shown.

    Attributes:
        obstacle: Why XLA can compile nothing, as a sentence without a capital or a full stop.
        needs_all_reduce: The only obstacle is that the model communicates between replicas.
        scatters: Where the program scatters.
    """

    extent: Extent
    obstacle: str = ""
    needs_all_reduce: bool = False
    scatters: tuple[str, ...] = ()


def judge(built: BuiltModel, step: TrainStep, specs: dict[str, tf.TensorSpec]) -> Verdict:
    """Lowers `step`, which must have been made with `xla`, for one replica's batch of `specs`. It runs nothing."""
    if vary(specs):
        return Verdict(Extent.NOTHING, "the batches differ in length, and each length would be compiled anew")
    verdicts = [_judge_update(built, part, specs) for part in step.parts]
    least = max(verdicts, key=lambda verdict: (list(Extent).index(verdict.extent), not verdict.needs_all_reduce))
    return dataclasses.replace(least, scatters=tuple(dict.fromkeys(name for one in verdicts for name in one.scatters)))


def _judge_update(built: BuiltModel, step: UpdateStep, specs: dict[str, tf.TensorSpec]) -> Verdict:
    layers = layer_names(built)
    context = _Uncoupled(built.devices.strategy)
    try:
        with context.watching(built.model), native_log.held(lambda text: None):
            function, arguments = _compiled_part(built, step, specs)
            program = function.experimental_get_compiler_ir(*arguments)("hlo")
            ops = gpu_ops.of_function(function.get_concrete_function(*arguments))
    except _Crossing:
        return Verdict(Extent.NOTHING, "the loss calls merge_call")
    except ExpkitError:
        raise
    except Exception as error:  # An error in the task's own code comes again when the step is traced without XLA.
        return Verdict(Extent.NOTHING, _obstacle(error, specs, layers))
    # Without a GPU, the program is lowered for the CPU.
    if lacking := next((op for op in ops if built.devices.kind == "GPU" and not op.has_kernel()), None):
        return Verdict(Extent.NOTHING, f"XLA has no GPU kernel for {lacking.describe(layers)}")
    # A loss that calls only submodels leaves nothing to compile on its own.
    if context.model_crosses or (context.loss_crosses and not context.calls_model):
        is_batch_norm = any(getattr(layer, "synchronized", False) for layer in internals.all_layers(built.model))
        reason = (
            _SYNCHRONIZED
            if is_batch_norm
            else f"the {'model' if context.calls_model else 'loss'} communicates between replicas"
        )
        return Verdict(Extent.NOTHING, reason, needs_all_reduce=True)
    extent = Extent.STEP if step.is_alone else Extent.MODEL if context.loss_crosses else Extent.GRADIENTS
    names = re.findall(r' scatter\(.*op_name="(.*?)"', program)
    return Verdict(extent, scatters=tuple(dict.fromkeys(gpu_ops.place(name, layers) for name in names)))


def lowered(built: BuiltModel, step: TrainStep, specs: dict[str, tf.TensorSpec], stage: str) -> str:
    """Returns the compiled part of one replica's first update as an XLA program, at a stage such as 'stablehlo'."""
    with _Uncoupled(built.devices.strategy).watching(built.model):
        function, arguments = _compiled_part(built, step.parts[0], specs)
        return function.experimental_get_compiler_ir(*arguments)(stage)


def layer_names(built: BuiltModel) -> set[str]:
    return {layer.name for layer in internals.all_layers(built.model)}


def numeric(batch: Features) -> Features:
    """XLA has no strings, and refuses them as arguments even if the loss never reads them."""
    return {name: values for name, values in batch.items() if values.dtype != tf.string}


def _compiled_part(built: BuiltModel, step: UpdateStep, specs: dict[str, tf.TensorSpec]) -> tuple[Any, tuple[Any, ...]]:
    rows = built.budget.batch_size // built.devices.replicas // built.experiment.accumulation_steps
    batch = {name: tf.zeros([rows, *spec.shape[1:]], spec.dtype) for name, spec in numeric(specs).items()}
    if step.is_alone:
        return step.on_replica, (batch, tf.constant(0, tf.int64), tf.zeros([]))
    return step.differentiate, (batch, tf.constant(0, tf.int64), tf.range(rows, dtype=tf.int64))


def _obstacle(error: Exception, specs: dict[str, tf.TensorSpec], layers: set[str]) -> str:
    text = str(error)
    strings = specs.keys() - numeric(specs).keys()
    if isinstance(error, KeyError) and (read := [name for name in strings if repr(name) in text]):
        return f"the loss reads the string feature '{read[0]}'"
    if lacking := re.search(r"No registered '(\w+)' OpKernel for XLA.*?\{\{node (.*?)\}\}", text, re.DOTALL):
        return f"XLA has no kernel for {lacking[1]} {gpu_ops.place(lacking[2], layers)}"
    said = re.sub(r"Failed getting HLO text: '|\{\{.*?\}\}", "", text).strip().partition("\n")[0][:300].rstrip(". ")
    if node := re.search(r"\{\{node (.*?)\}\}", text):
        return f"XLA stops at {node[1].rpartition('/')[2]} {gpu_ops.place(node[1], layers)}: {said}"
    return f"tracing for XLA fails with {type(error).__name__}: {said}"


class _Crossing(Exception):
    """Communication between replicas that has no stand-in."""


class _Uncoupled(tf.distribute.ReplicaContext):
    """The first replica on its own. Collectives give results of the right shape, and are noted."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy, 0)
        self.model_crosses = self.loss_crosses = self.calls_model = False
        self._depth = 0

    @contextlib.contextmanager
    def watching(self, model: Any) -> Iterator[None]:
        """Enters this context, and tells the collectives within calls of `model` from the others."""
        call = model.call

        def counted(*arguments: Any, **options: Any) -> Any:
            self._depth += 1
            self.calls_model = True
            try:
                return call(*arguments, **options)
            finally:
                self._depth -= 1

        with process_state.restored(), self.strategy.scope(), tf.device(self.strategy.extended.worker_devices[0]), self:
            process_state.set_attribute(model, "call", tf.autograph.experimental.do_not_convert(counted))
            yield

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        self._note()
        return value

    def all_gather(self, value: Any, axis: int, options: Any = None) -> Any:
        self._note()
        return tf.nest.map_structure(lambda part: tf.concat([part] * self.num_replicas_in_sync, axis), value)

    def merge_call(self, merge_fn: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.num_replicas_in_sync > 1:
            raise _Crossing
        return super().merge_call(merge_fn, args, kwargs)

    def _note(self) -> None:
        if self.num_replicas_in_sync > 1:
            self.model_crosses |= self._depth > 0
            self.loss_crosses |= self._depth == 0
