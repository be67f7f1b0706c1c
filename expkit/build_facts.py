"""Stores facts that a task looks up while it builds, so that its model can be rebuilt once their source is gone."""

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator
from typing import Any

Memory = dict[str, Any]

_current: contextvars.ContextVar[Memory] = contextvars.ContextVar("memory")


def remembered(key: str, compute: Callable[[], Any]) -> Any:
    """Returns the JSON value of `compute()`, which is called only once for a run. Checkpoints store it under `key`.

    Call it while a task builds, for facts from outside the config such as the architecture of a parent run.
    """
    memory = _current.get({})
    if key not in memory:
        memory[key] = json.loads(json.dumps(compute()))
    return memory[key]


@contextlib.contextmanager
def recalling(memory: Memory) -> Iterator[None]:
    """Has `remembered` read and add to `memory`."""
    token = _current.set(memory)
    try:
        yield
    finally:
        _current.reset(token)
