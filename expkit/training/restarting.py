"""`--restart`: sets a run or sweep aside, so that it trains from the start."""

import logging

from expkit.runs import set_aside
from expkit.runs.directory import RunDirectory
from expkit.runs.mirrored_folder import MirroredFolder

log = logging.getLogger(__name__)


def set_run_aside(run: RunDirectory, *mirrors: MirroredFolder | None) -> None:
    """The caller holds the trainer's lock. The mirrors come first, or the next start would fetch the old run again."""
    for mirror in filter(None, mirrors):
        mirror.set_aside()
    if folder := set_aside.everything(run, "restart", copied=[run.code]):
        log.warning("Starting again. What was here is now in %s.", folder)
