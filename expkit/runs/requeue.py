"""Has `--restart` and `--checkpoint` apply once to a Slurm job, however often it is requeued."""

import dataclasses
import logging
import os
from typing import TypeVar

from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.options import Options
from expkit.storage import atomic

log = logging.getLogger(__name__)

AnyOptions = TypeVar("AnyOptions", bound=Options)


def remaining(options: AnyOptions, run: RunDirectory, mirror: Mirror | None = None) -> AnyOptions:
    """Returns the options without the flag, if an earlier start of this job has applied it to the run or sweep."""
    if not (_flag(options) and starts_before()):
        return options
    is_applied = _applied(run).get(_key(options), starts_before()) < starts_before()
    if not is_applied and mirror and not run.exists() and (copy := mirror.record()):  # It has moved to another node.
        is_applied = any(attempt.get("slurm_job") == os.environ["SLURM_JOB_ID"] for attempt in copy.attempts)
    if not is_applied:
        return options
    log.info("This job applied %s before it was requeued, so it carries on.", _flag(options))
    return dataclasses.replace(options, restart=False, checkpoint=None)


def note_applied(options: Options, run: RunDirectory) -> None:
    """Call it once the flag has had its effect, and before any training. The caller holds the trainer's lock."""
    if _flag(options) and "SLURM_JOB_ID" in os.environ:
        atomic.write_json(run.applied_flags, _applied(run) | {_key(options): starts_before()})


def starts_before() -> int:
    """Returns how often this Slurm job has been requeued, and 0 outside a job."""
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0) if "SLURM_JOB_ID" in os.environ else 0


def _flag(options: Options) -> str:
    if options.restart:
        return "--restart"
    return f"--checkpoint={options.checkpoint}" if options.trains and options.checkpoint else ""


def _key(options: Options) -> str:
    return f"{os.environ['SLURM_JOB_ID']} {_flag(options)}"


def _applied(run: RunDirectory) -> dict[str, int]:
    return atomic.read_json(run.applied_flags) if run.applied_flags.exists() else {}
