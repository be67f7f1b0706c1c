"""Writes checkpoints while training goes on."""

import concurrent.futures
import logging

from expkit.experiment import Experiment
from expkit.runs import checkpoints, history
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.origin import Training
from expkit.runs.record import Record
from expkit.runtime import full_disk
from expkit.session.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Saver:
    """Writes one checkpoint at a time in the background. A failure is raised by the next call of any method."""

    def __init__(self, run: RunDirectory, record: Record, mirror: Mirror | None, experiment: Experiment) -> None:
        self._run = run
        self._record = record
        self._mirror = mirror
        self._experiment = experiment
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "expkit-saver")
        self._pending: concurrent.futures.Future[None] | None = None

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.shutdown()
        self.wait()

    def save(self, checkpoint: Checkpoint) -> None:
        self.wait()
        self._pending = self._worker.submit(self._write, checkpoint)

    def poll(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, checkpoint: Checkpoint) -> None:
        history.flush(self._run)
        tensors = (tensor for group in checkpoint.tensors.values() for _, tensor in group)
        full_disk.require_space(self._run.path, 1 + sum(own.shape.num_elements() * own.dtype.size for own in tensors))
        checkpoint.write(checkpoints.path(self._run, checkpoint.step))
        self._record.step = checkpoint.step
        if checkpoint.origin:  # The origin now lists the files that were read since the attempt began.
            self._record.origin = Training(**checkpoint.origin).as_json()
        self._record.write(self._run)
        log.info("Saved step %d.", checkpoint.step, extra={"file_only": True})
        checkpoints.prune(self._run, self._experiment.keep_checkpoints, self._experiment.keep_for_watchers)
        if self._mirror:
            self._mirror.push()
