"""Notices the other runs that an experiment loads on the way to its own weights."""

import contextlib
import contextvars
from collections.abc import Iterator

from expkit.session.checkpoint import Checkpoint

_found: contextvars.ContextVar[list[Checkpoint]] = contextvars.ContextVar("parents")


def note(checkpoint: Checkpoint) -> None:
    """Says that another run's weights have been loaded. Outside `collecting`, as in a metric, that is ignored."""
    _found.get([]).append(checkpoint.without_tensors())


@contextlib.contextmanager
def collecting(found: list[Checkpoint]) -> Iterator[None]:
    """Spans code whose results go into the weights: opening the training data, building and initialising."""
    token = _found.set(found)
    try:
        yield
    finally:
        _found.reset(token)
