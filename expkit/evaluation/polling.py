"""Lets a watcher wait for a trainer."""

import logging
import time

from expkit.errors import RunError
from expkit.runs.directory import RunDirectory
from expkit.runtime import signals

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25


class Poller:
    """Polls for as long as a trainer is running, and for `timeout` seconds without one."""

    def __init__(self, run: RunDirectory, timeout: float) -> None:
        self._run, self._timeout = run, timeout
        self._seen = time.monotonic()
        self._said = ""

    def wait(self, awaited: str, otherwise: str) -> None:
        """Sleeps briefly, saying once what is `awaited`. After the timeout it raises RunError with `otherwise`."""
        signals.check()
        if self._run.has_trainer():
            self._seen, news = time.monotonic(), f"Waiting for {awaited}."
        elif time.monotonic() - self._seen >= self._timeout:
            raise RunError(f"No trainer has run in {self._run} for {self._timeout:g} s (--eval_timeout). {otherwise}")
        else:
            news = f"No trainer is running in {self._run}. Waiting up to {self._timeout:g} s for one."
        if news != self._said:
            log.info("%s", news)
            self._said = news
        time.sleep(_POLL_SECONDS)
