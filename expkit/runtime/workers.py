"""Lets the processes of a multi-worker run reach the same decisions."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Sequence

import tensorflow as tf

from expkit.errors import Preempted, RunError
from expkit.runtime import internals, signals
from expkit.runtime.tracing import graph

_SLOTS = 4
_BUSY_CORES = 0.1
_MOST_BUSY_SECONDS = 3600.0
_LOST_PEER = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.InternalError,
    tf.errors.FailedPreconditionError,
)


class Workers:
    """All workers must call the same methods in the same order. With one process they cost nothing."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        several = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
        self.count: int = strategy.num_replicas_in_sync // len(strategy.extended.worker_devices) if several else 1
        self.is_chief: bool = self.count == 1 or strategy.extended.should_checkpoint
        self._timeout: float | None = getattr(strategy, "timeout_seconds", None)
        self._gather = graph(lambda row: strategy.gather(strategy.run(tf.identity, (row,)), axis=0))

    def from_chief(self, *numbers: float) -> list[float]:
        """Returns the chief's `numbers` on every worker. No worker returns before all have called."""
        return self._exchange(numbers)[0]

    def same(self, number: float) -> bool:
        return len({row[0] for row in self._exchange([number])}) == 1

    def check_signals(self) -> None:
        """Raises Preempted on every worker if a signal has come to any."""
        if number := max(row[0] for row in self._exchange([signals.received() or 0])):
            raise Preempted(signal.Signals(int(number)).name)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Wraps ops that wait for other workers, and makes them raise after waiting for the strategy's timeout.

        TensorFlow's own timeout keeps a thread for each collective op until the whole time is over, even after the op
        has finished. A few hundred steps would use up the threads of the machine.
        """
        if not self._timeout:
            yield
            return
        done = threading.Event()
        threading.Thread(target=_watch, args=(done, self._timeout), daemon=True).start()
        try:
            yield
        finally:
            done.set()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Ends the block on all workers together, since an early exit would crash the chief while it writes."""
        try:
            try:
                yield
            except Preempted:
                self._part()
                raise
            self._part()
        except _LOST_PEER as error:
            if self.count == 1:
                raise
            # The cause stands between a traceback of the op and the op's name.
            cause = error.message.strip().rpartition("\n\n")[2].splitlines()[0]
            raise RunError(f"A worker has failed or stopped answering. Run again to resume. ({cause})") from error

    def _part(self) -> None:
        # One worker can pass a barrier and exit while others still fetch data from it. After a second barrier, all
        # have passed the first, so errors in the second are harmless.
        self.from_chief()
        with contextlib.suppress(*_LOST_PEER):
            self.from_chief()

    def _exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        if self.count == 1:
            return [list(numbers)]
        row = tf.constant([[*numbers, *[0] * (_SLOTS - len(numbers))]], tf.float64)
        with self.timed():
            return self._gather(row).numpy()[:, : len(numbers)].tolist()


def _watch(done: threading.Event, timeout: float) -> None:
    """Aborts all collective ops if this process idles for `timeout` seconds before `done` is set.

    A busy process is not waiting for others, but compiling or taking a long step. NCCL may poll while it waits, though,
    so being busy does not excuse it forever.
    """
    latest, used = time.monotonic() + _MOST_BUSY_SECONDS, time.process_time()
    while not done.wait(timeout):
        before, used = used, time.process_time()
        if used - before < _BUSY_CORES * timeout or time.monotonic() > latest:
            internals.abort_collectives(f"Waited longer than strategy.multi_worker.timeout_seconds = {timeout:g}.")
            return
