"""One training step, as a graph: each of the task's updates that is due, and then what follows them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from expkit.errors import UsageError
from expkit.runtime import process_state, replica
from expkit.runtime.tracing import graph, hook, in_pieces, user_code
from expkit.session.builder import BuiltModel
from expkit.task import Step
from expkit.training.update_step import Outcome, UpdateStep
from expkit.training.updater import Updater


class TrainStep:
    """Builds the ops of a step.

    Args:
        xla: Compile each update, or with several replicas or accumulation, each replica's loss and gradients.
        model_only: With `xla`, compile only the calls of the model, since the rest of the loss crosses replicas.

    Attributes:
        parts: One for each update.
    """

    def __init__(self, built: BuiltModel, updater: Updater, xla: bool, model_only: bool = False) -> None:
        self._built, self._updater = built, updater
        self._model_only = xla and model_only
        require_even_shares(built.budget.batch_size, built.devices.replicas, built.experiment.accumulation_steps)
        self._require_separable_loss()
        finish = self._finish if len(updater.descents) == 1 else None
        self.parts = [
            UpdateStep(built, descent, place, xla and not model_only, finish)
            for place, descent in enumerate(updater.descents)
        ]
        self.watched = [variable for part in self.parts for variable in part.watched]
        self.buffers = [buffer for part in self.parts for buffer in part.buffers]

    def _require_separable_loss(self) -> None:
        built = self._built
        if built.experiment.accumulation_steps > 1 and built.task.loss_spans_batch:
            raise UsageError(
                f"Experiment.accumulation_steps would change the loss of {type(built.task).__name__}, in which the "
                "examples of a batch depend on each other. Use more replicas or mixed precision to fit the batch."
            )

    @property
    def names(self) -> list[str]:
        """The logs of all updates, once the step has been traced."""
        return [name for part in self.parts for name in part.names]

    def __call__(self, batch: Any, number: tf.Tensor, rate: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the logs of the updates that were due, as one vector, and the gradients of `watched`."""
        outcomes = self.advance(batch, number, rate, [part.not_run() for part in self.parts])
        return tf.concat([one.logs for one in outcomes], 0), [each for one in outcomes for each in one.gradients]

    def advance(self, batch: Any, number: tf.Tensor, rate: tf.Tensor, earlier: Sequence[Outcome]) -> list[Outcome]:
        """Returns each update's outcome, or its `earlier` one if it is not due. Runs in cross-replica context."""
        outcomes = []
        with _model_compiled(self._built.model) if self._model_only else contextlib.nullcontext():
            for part, before in zip(self.parts, earlier, strict=True):
                run = functools.partial(part, batch, number, rate)
                outcomes.append(_if_due(number, part.descent.declared.every, run, before))
            if len(self.parts) > 1:
                self._built.devices.strategy.run(self._finish, (number,))
        self._require_separable_loss()  # A task may set `loss_spans_batch` only while its loss is traced.
        if len(set(self.names)) < len(self.names):
            twice = max(self.names, key=self.names.count).removeprefix("train/")
            raise UsageError(f"{type(self._built.task).__name__} logs '{twice}' twice. Give each log its own name.")
        return outcomes

    def context(self, number: tf.Tensor, positions: tf.Tensor) -> Step:
        return self.parts[0].context(number, positions)

    def unreached(self) -> list[str]:
        """Names the trainable variables that no update has a gradient for."""
        pairs = (pair for part in self.parts for pair in zip(part.descent.weights, part.reached, strict=True))
        reached = {id(weight) for weight, is_reached in pairs if is_reached}
        return [weight.path for weight in self._built.model.trainable_variables if id(weight) not in reached]

    def _finish(self, number: tf.Tensor) -> None:
        built = self._built
        context = self.context(number, replica.positions(0, built.budget.batch_size // built.devices.replicas))
        hook(built.task.after_update)(built.model, context)
        self._updater.average(number)


def _if_due(number: tf.Tensor, every: int, run: Callable[[], Outcome], before: Outcome) -> Outcome:
    # The branch is outside `strategy.run`, since replicas cannot communicate inside a branch of their own.
    return run() if every == 1 else tf.cond(tf.equal(number % every, 0), run, lambda: before)


def require_even_shares(batch_size: int, replicas: int, passes: int) -> None:
    """Refuses a global batch that replicas and accumulation steps cannot share, and names what would work."""
    if batch_size % (parts := replicas * passes):
        below = batch_size // parts * parts
        sizes = " or ".join(str(size) for size in (below, below + parts) if size)
        fewer = next((count for count in range(replicas, 0, -1) if not batch_size % (count * passes)), None)
        raise UsageError(
            f"Experiment.batch_size is {batch_size}, which cannot be divided among {replicas} replica(s) and {passes} "
            f"accumulation step(s). Set it to {sizes}" + (f", or use {fewer} replica(s)." if fewer else ".")
        )


@contextlib.contextmanager
def _model_compiled(model: keras.Model) -> Iterator[None]:
    """Has XLA compile each call of `model` within the block, and its gradient."""
    call = user_code(model.call)

    def compiled(*arguments: Any, **options: Any) -> Any:
        # A new function for each call, since the task may change the model between two.
        return graph(lambda: call(*arguments, **options), jit_compile=True)()

    with process_state.restored(), in_pieces():
        process_state.set_attribute(model, "call", compiled)
        yield
