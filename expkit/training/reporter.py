"""A trainer's output: metrics.jsonl, TensorBoard and the console."""

import contextlib
import datetime
import io
import logging
import shutil
import time
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from expkit.runs import events, history
from expkit.runs.directory import RunDirectory
from expkit.runs.events import Events
from expkit.runtime import console, handover, internals
from expkit.session.builder import BuiltModel
from expkit.storage import atomic
from expkit.training.reuse import Traced
from expkit.training.stepper import Stepper
from expkit.training.update_step import LOSS

log = logging.getLogger(__name__)

# Beyond this Graphviz takes minutes, for a picture that nobody can read.
_MOST_LAYERS_IN_DIAGRAM = 500
_SECONDS_TO_START = 2  # The least that the next trial of a sweep takes to reach its first step.


class Reporter(contextlib.ExitStack):
    """Reports on one attempt, which starts at `step`. Use it as a context manager.

    Args:
        prints_result: The command ends by printing the last step's scores, so here they go to the log file alone.
    """

    def __init__(
        self,
        run: RunDirectory,
        built: BuiltModel,
        stepper: Stepper,
        shared: Traced,
        step: int,
        prints_result: bool = False,
    ) -> None:
        super().__init__()
        self._prints_result = prints_result
        self._run, self._built, self._stepper = run, built, stepper
        self._steps, self._seconds = 0, 0.0
        self._profiler: contextlib.ExitStack | None = None
        history.drop_from(run, step)
        events.drop(run.tensorboard / "train", lambda logged, _: logged >= step)
        self.events = Events(run.tensorboard / "train")
        self.events.restart(step)
        self.events.text(step, "config", run.operative_config.read_text("utf-8"))
        if step == 0:
            self._describe_model(shared)
        # A bar would hide a debugger's prompt.
        self._has_bar = console.errors.is_terminal and not built.experiment.eager
        self._show = self.enter_context(console.progress("Training", step, built.budget.total_steps, self._has_bar))

    def _describe_model(self, shared: Traced) -> None:
        """Of the trials that share their graphs, only the first has the graph and the previews in TensorBoard."""
        if shared.description is None:
            if self._stepper.graph:
                self.events.graph(self._stepper.graph)
            for name, images in self._stepper.preview().items() if shared.previews else ():
                self.events.images(0, name, images)
            shared.description = _description(self._built.model)
        for name, text in shared.description.items():
            atomic.write_text(self._run.path / name, text)

    @contextlib.contextmanager
    def block(self, step: int, count: int) -> Iterator[None]:
        """Wraps the `count` steps after `step`, to time and perhaps profile them."""
        first, last = self._built.experiment.profile_steps or (0, 0)
        if first <= step + 1 <= last and not self._profiler:
            self._profiler = self.enter_context(contextlib.ExitStack())
            self._profiler.enter_context(tf.profiler.experimental.Profile(str(self._run.tensorboard / "train")))
        started = time.perf_counter()
        with tf.profiler.experimental.Trace("train", step_num=step + 1, _r=1):
            yield
        seconds, built = time.perf_counter() - started, self._built
        self._steps += count
        self._seconds += seconds
        is_ending = (built.budget.total_steps - step - count) * seconds / count < _SECONDS_TO_START
        if is_ending and built.devices.kind == "CPU":  # A process holds an accelerator's memory until it exits.
            handover.announce()
        self._show(completed=step + count)
        if self._profiler and step + count >= last:
            self._profiler.close()

    def step(self, step: int, logs: dict[str, float], scores: dict[str, float], files: dict[str, bytes]) -> None:
        """Records a step's logs, and the scores and pictures of its evaluation if it had one."""
        budget = self._built.budget
        history.append(self._run, step, logs | scores)
        self.events.pictures(step, files)
        line, numbers = f"step {step}/{budget.total_steps}  {console.inline(logs)}", logs | scores
        if self._steps:
            # Speed stays out of metrics.jsonl, so that that file is identical for identical runs.
            speed = self._steps / self._seconds
            numbers["examples_per_second"] = speed * budget.batch_size
            left = datetime.timedelta(seconds=round((budget.total_steps - step) / speed))
            line += f"  {speed * budget.batch_size:,.0f} examples/s  ETA {left}"
            self._steps, self._seconds = 0, 0.0
        self.events.scalars(step, numbers)
        self._show(note=f"loss {console.number(logs[LOSS])}")
        log.info("%s", line, extra={"file_only": self._has_bar})
        if scores:
            as_result = self._prints_result and step == budget.total_steps
            log.info("step %d  %s", step, console.inline(console.headline(scores)), extra={"file_only": as_result})
        for variable, gradient in zip(self._stepper.watched, self._stepper.gradients, strict=True):
            self.events.histogram(step, f"weights/{variable.path}", variable.numpy())
            self.events.histogram(step, f"gradients/{variable.path}", gradient.numpy())


def _description(model: keras.Model) -> dict[str, str]:
    summary = io.StringIO()
    model.summary(line_length=120, expand_nested=True, print_fn=lambda text, **_: summary.write(text))
    files = {"model.txt": summary.getvalue()}
    if shutil.which("dot") and len(internals.all_layers(model)) <= _MOST_LAYERS_IN_DIAGRAM:
        try:
            diagram = keras.utils.model_to_dot(model, show_shapes=True, expand_nested=True, dpi=60)
            diagram.set("splines", "polyline")  # Graphviz crashes on a transformer with right-angled edges.
            files["model.svg"] = diagram.create_svg().decode()
        except Exception as error:  # A missing diagram must not fail the run.
            log.warning("The model's diagram could not be drawn: %s", error)
    return files


class Silent:
    """Stands in for a reporter, a saver or an event file where nothing may be written."""

    def block(self, *_: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def __getattr__(self, _: str) -> Any:
        return lambda *_: None
