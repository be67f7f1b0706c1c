"""What a user asks for, checked as far as that is possible without TensorFlow."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from expkit.config import syntax
from expkit.config.statements import Source
from expkit.errors import UsageError, suggest
from expkit.runs.directory import RunDirectory

MODES = ("train", "train_then_eval", "eval", "continuous_eval", "export", "predict", "check", "list", "report")
DEFAULT_EVAL_TIMEOUT = 600.0


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `expkit.run`."""

    gin_files: Sequence[str | Path]
    bindings: Sequence[str]
    mode: str
    run: RunDirectory | None
    checkpoint: str | None
    allow_changes: bool
    eval_timeout: float
    input: Path | None = None
    output: Path | None = None
    jobs: int = 1

    def __post_init__(self) -> None:
        if odd := [binding for binding in self.bindings if not isinstance(binding, str)]:
            raise UsageError(f"A binding is gin text, such as 'Experiment.seed = 1', not {odd[0]!r}.")
        if self.mode not in MODES:
            raise UsageError(f"--mode={self.mode} is not one of {', '.join(MODES)}.{suggest(self.mode, MODES)}")
        if self.checkpoint is not None and not re.fullmatch(r"latest|best|[0-9]+", self.checkpoint):
            raise UsageError(f"--checkpoint={self.checkpoint} must be latest, best or the number of a step.")
        if self.checkpoint is not None and self.mode in ("check", "list", "report"):
            raise UsageError(f"--checkpoint has no effect with --mode={self.mode}.")
        if [bool(self.input), bool(self.output)] != [self.mode == "predict"] * 2:
            raise UsageError("--mode=predict needs --input and --output, and no other mode takes them.")
        if self.jobs < 1:
            raise UsageError("--jobs must be at least 1.")
        if self.mode == "report" and (self.gin_files or self.bindings):
            raise UsageError(
                "--mode=report reads no config. Give it only --run_dir: a run, a sweep or a folder of runs."
            )
        if not self.eval_timeout >= 0:
            raise UsageError("--eval_timeout must be a number of seconds, at least 0.")
        if not (self.gin_files or self.run or self.mode in ("list", "report")):
            raise UsageError("Name an experiment, as in --gin_file=simclr.gin, or a run with --run_dir. See --help.")

    @property
    def trains(self) -> bool:
        return self.mode in ("train", "train_then_eval")

    @property
    def watches(self) -> bool:
        return self.mode in ("eval", "continuous_eval") and self.checkpoint is None

    def source(self) -> Source:
        """Reads the gin files, or without any the run's own config, and then the bindings."""
        if self.gin_files or not self.run:
            return syntax.read(self.gin_files, self.bindings)
        self.run.require()
        return syntax.read([self.run.operative_config], self.bindings)
