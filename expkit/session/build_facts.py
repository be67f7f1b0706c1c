"""Lets a model be built again after the files that described it are gone."""

import contextlib
import contextvars
import json
from collections.abc import Callable, Iterator
from typing import Any

Memory = dict[str, Any]

_current: contextvars.ContextVar[Memory] = contextvars.ContextVar("memory")


def remembered(key: str, compute: Callable[[], Any]) -> Any:
    """Returns the JSON value of `compute()`, which runs once in the life of a run: checkpoints keep the answer.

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
