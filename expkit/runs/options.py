"""What a command asks to be done with a run."""

import dataclasses
from fractions import Fraction
from pathlib import Path

DEFAULT_EVAL_TIMEOUT = 600.0
SAVED_MODEL = "saved_model"


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of the same names. They apply to each run of a sweep or study as they do to a single one.

    Attributes:
        exports: Whether training ends with an export. It is no flag: a sweep turns it off for most of its trials.
        share: The share of its steps after which a run is scored and pauses. Successive halving sets it.
        draws: Whether the metrics draw their `pictures`. A sweep of several runs leaves that to the report.
        reuses_graphs: Whether it may use the graphs of an earlier trial in its process, and leave its own.
    """

    mode: str = "train_then_eval"
    checkpoint: str | None = None
    allow_changes: bool = False
    restart: bool = False
    eval_timeout: float = DEFAULT_EVAL_TIMEOUT
    input: Path | None = None
    output: Path | None = None
    format: str = SAVED_MODEL
    exports: bool = True
    share: Fraction = Fraction(1)
    draws: bool = True
    reuses_graphs: bool = False

    @property
    def trains(self) -> bool:
        return self.mode in ("train", "train_then_eval")

    @property
    def watches(self) -> bool:
        return self.mode in ("eval", "continuous_eval") and self.checkpoint is None

    @property
    def uses_weights(self) -> bool:
        """Whether the mode loads the weights of trained runs, and trains none."""
        return self.mode in ("eval", "continuous_eval", "export", "predict")

    @property
    def takes_runs_as_they_are(self) -> bool:
        """Whether a run whose inputs have changed is still the one that the mode is about."""
        return self.uses_weights or self.mode == "accept"

    def for_job(self, exports: bool = True) -> "Options":
        """Whoever launches a job has set the run aside already, and a job that starts again must not repeat that."""
        return dataclasses.replace(self, restart=False, exports=exports)
