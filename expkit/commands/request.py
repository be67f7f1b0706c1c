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

MODES = {
    "train": "Trains to the last step, resuming if there is a checkpoint, and exports.",
    "train_then_eval": "Does the same, and then evaluates the last checkpoint.",
    "eval": "Follows the run and evaluates each checkpoint once, or only the one that --checkpoint names.",
    "continuous_eval": "Is another name for eval.",
    "export": "Writes a SavedModel and a .keras file from a checkpoint.",
    "predict": "Writes the model's predictions for --input to --output.",
    "check": "Tries a few steps and a resume in a temporary directory, and says how they would run on GPUs.",
    "list": "Shows the shipped configs and every component, with --gin_file your own too.",
    "report": "Compares the runs in --run_dir, and writes the paper's table and figures.",
    "status": "Says which runs are done, running, failed, waiting or to do, and why.",
    "clean": "Lists superseded runs and spare checkpoints, and with --yes deletes them.",
    "accept": "Keeps runs current across an edit of the code that you know to be harmless.",
    "diff": "Shows how --run_dir differs from the run --against, or from --gin_file.",
    "tag": "Adds --tag and --note to a run.",
    "untag": "Removes them.",
    "pack": "Writes a finished run or study to the archive --output.",
    "verify": "Makes the runs of the archive --input again, and compares their scores.",
}
INCLUDABLE = ("data", "weights")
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
    against: RunDirectory | None = None
    tags: Sequence[str] = ()
    note: str | None = None
    include: Sequence[str] = ()
    quick: bool = False

    def __post_init__(self) -> None:
        if odd := [binding for binding in self.bindings if not isinstance(binding, str)]:
            raise UsageError(f"A binding is gin text, such as 'Experiment.seed = 1', not {odd[0]!r}.")
        if self.mode not in MODES:
            raise UsageError(f"--mode={self.mode} is not one of {', '.join(MODES)}.{suggest(self.mode, MODES)}")
        if self.checkpoint is not None and not re.fullmatch(r"latest|best|[0-9]+", self.checkpoint):
            raise UsageError(f"--checkpoint={self.checkpoint} must be latest, best or the number of a step.")
        if self.checkpoint is not None and not (self.trains or self.uses_weights):
            raise UsageError(f"--checkpoint has no effect with --mode={self.mode}.")
        is_export_elsewhere = self.mode == "export" and not self.input
        wanted = [self.mode in ("predict", "verify"), self.mode in ("predict", "pack")]
        if [bool(self.input), bool(self.output)] != wanted and not is_export_elsewhere:
            raise UsageError(
                "--mode=predict needs --input and --output. Of the other modes, export takes --output, pack needs "
                "--output, and verify needs --input."
            )
        self._check_upkeep()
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

    def _check_upkeep(self) -> None:
        """Checks the flags of the modes that compare, mark, pack and verify."""
        owners = {
            "--against": (self.against, ("diff",)),
            "--tag": (self.tags, ("tag", "untag")),
            "--note": (self.note is not None, ("tag", "untag")),
            "--include": (self.include, ("pack",)),
            "--quick": (self.quick, ("verify",)),
        }
        for flag, (is_given, modes) in owners.items():
            if is_given and self.mode not in modes:
                raise UsageError(f"{flag} needs --mode={' or '.join(modes)}.")
        if self.mode in ("tag", "untag") and not (self.tags or self.note is not None):
            raise UsageError(f"--mode={self.mode} needs --tag=NAME or --note=TEXT.")
        if self.mode in ("tag", "untag", "pack") and (self.gin_files or self.bindings or not self.run):
            raise UsageError(f"--mode={self.mode} takes the runs as they are stored. Name them with --run_dir alone.")
        if self.mode == "diff" and (
            bool(self.gin_files) == bool(self.against) or (self.against and (self.bindings or not self.run))
        ):
            raise UsageError("--mode=diff compares --run_dir either with the run --against=DIR, or with --gin_file.")
        if self.mode == "verify" and not self.run:
            raise UsageError("--mode=verify needs a new folder to work in. Name it with --run_dir.")
        if self.quick and (self.gin_files or (self.jobs or 1) > 1):
            raise UsageError("--quick evaluates here, one run at a time, so it takes no --gin_file or --jobs.")
        if odd := [own for own in self.include if own not in INCLUDABLE]:
            raise UsageError(f"--include={odd[0]} is not {' or '.join(INCLUDABLE)}.{suggest(odd[0], INCLUDABLE)}")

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
