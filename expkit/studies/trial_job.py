"""The job of one trial: it trains as any run does, and then does what its sweep or study needs besides."""

import dataclasses

from expkit.config import gin_state
from expkit.config.settings import Settings
from expkit.errors import RunError
from expkit.launch.job import Job
from expkit.runs import origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Result
from expkit.runtime import console, signals


@dataclasses.dataclass(frozen=True)
class TrialJob(Job):
    """A `Job` in a sweep or study.

    Attributes:
        data: What the data was when the study was planned. Its descendants count on that.
        fold: The fold that it holds out, and the number of folds.
    """

    data: Settings = dataclasses.field(default_factory=dict)
    fold: tuple[int, int] | None = None

    def __call__(self) -> Result:
        result, run = super().__call__(), RunDirectory(self.run_dir)
        if not result:  # This is not the chief.
            return result
        used = {key: s for key, s in origin.Training.of_run(Record.read(run)).inputs.items() if origin.is_data(key)}
        if changes := origin.differences(origin.for_training(self.data), used):
            raise RunError(f"The data changed while the study ran ({changes[0]}). Run the same command again.")
        if self.fold:
            from expkit.modes import held_out  # Late, so that unpickling a job does not load TensorFlow.

            with signals.deferred(), gin_state.suspended(), console.muted():
                held_out.predict(run, *self.fold)
        return result
