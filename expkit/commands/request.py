"""What a user asks for, checked as far as that is possible without TensorFlow."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from expkit.config import syntax
from expkit.config.statements import Source
from expkit.errors import UsageError, suggest
from expkit.runs import configs, converted
from expkit.runs.directory import RunDirectory
from expkit.runs.options import SAVED_MODEL, Options

MODES = (
    "train",
    "train_then_eval",
    "eval",
    "continuous_eval",
    "export",
    "predict",
    "check",
    "list",
    "report",
    "status",
    "clean",
    "accept",
)
FORMATS = (SAVED_MODEL, *converted.FILES)
_MOST_JOBS = 10_000


@dataclasses.dataclass(frozen=True)
class Request(Options):
    """The arguments of `expkit.run`."""

    gin_files: Sequence[str | Path] = ()
    bindings: Sequence[str] = ()
    run: RunDirectory | None = None
    jobs: int | None = None
    yes: bool = False

    def __post_init__(self) -> None:
        if odd := [binding for binding in self.bindings if not isinstance(binding, str)]:
            raise UsageError(f"A binding is gin text, such as 'Experiment.seed = 1', not {odd[0]!r}.")
        if self.mode not in MODES:
            raise UsageError(f"--mode={self.mode} is not one of {', '.join(MODES)}.{suggest(self.mode, MODES)}")
        if self.checkpoint is not None and not re.fullmatch(r"latest|best|[0-9]+", self.checkpoint):
            raise UsageError(f"--checkpoint={self.checkpoint} must be latest, best or the number of a step.")
        if self.checkpoint is not None and self.mode in ("check", "list", "report", "status", "clean", "accept"):
            raise UsageError(f"--checkpoint has no effect with --mode={self.mode}.")
        is_export_elsewhere = self.mode == "export" and not self.input
        if [bool(self.input), bool(self.output)] != [self.mode == "predict"] * 2 and not is_export_elsewhere:
            raise UsageError("--mode=predict needs --input and --output. Of the other modes, export takes --output.")
        if self.format not in FORMATS:
            hint = suggest(self.format, FORMATS)
            raise UsageError(f"--format={self.format} is not one of {', '.join(FORMATS)}.{hint}")
        if self.format != SAVED_MODEL and self.mode != "export":
            raise UsageError("--format needs --mode=export.")
        if self.restart and (not self.trains or self.checkpoint):
            raise UsageError("--restart trains from the start, so it needs a training mode and no --checkpoint.")
        if self.mode == "accept" and not self.gin_files:
            raise UsageError("--mode=accept compares runs with your files as they are now, so it needs --gin_file.")
        if self.yes and self.mode != "clean":
            raise UsageError("--yes confirms --mode=clean, and has no effect otherwise.")
        if self.mode in ("status", "clean") and self.bindings and not self.gin_files:
            raise UsageError(f"With --mode={self.mode}, --gin_bindings needs --gin_file.")
        if self.jobs is not None and not 1 <= self.jobs <= _MOST_JOBS:
            raise UsageError(f"--jobs must be at least 1, and at most {_MOST_JOBS:,}.")
        if not self.eval_timeout >= 0:
            raise UsageError("--eval_timeout must be a number of seconds, at least 0.")
        if not (self.gin_files or self.run or self.mode in ("list", "report")):
            raise UsageError("Name an experiment, as in --gin_file=simclr.gin, or a run with --run_dir. See --help.")

    @property
    def options(self) -> Options:
        """The part that concerns each run."""
        return Options(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Options)})

    def source(self) -> Source:
        """Reads the gin files, or without any the run's own config, and then the bindings."""
        if self.gin_files or not self.run:
            return syntax.read(self.gin_files, self.bindings)
        self.run.require()
        return configs.read_stored(self.run.operative_config, self.bindings, self)
