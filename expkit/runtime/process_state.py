"""Undoes what a run changes in its caller's process, such as a notebook's.

Code that changes global state first says here how to put it back. Outside `restored` those calls do nothing.
"""

import contextlib
import contextvars
import os
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_undo: contextvars.ContextVar[contextlib.ExitStack] = contextvars.ContextVar("undo")


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Undoes the changes made within the block, the last one first, however the block ends. It can be nested."""
    with contextlib.ExitStack() as stack:
        stack.callback(_undo.reset, _undo.set(stack))
        yield


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[T], value: T) -> Iterator[T]:
    """Gives a context variable a value for the length of the block, and yields that."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def on_exit(undo: Callable[..., object], *arguments: Any) -> None:
    """Calls `undo` with `arguments` at the end of the innermost `restored` block."""
    if stack := _undo.get(None):
        stack.callback(undo, *arguments)


def preserve(owner: object, name: str) -> None:
    """Has an attribute put back as it is now, or removed again if `owner` has none of its own."""
    if name in vars(owner):
        on_exit(setattr, owner, name, vars(owner)[name])
    else:
        on_exit(vars(owner).pop, name, None)


def set_attribute(owner: object, name: str, value: Any) -> None:
    preserve(owner, name)
    setattr(owner, name, value)


def set_environment(name: str, value: str) -> None:
    if name in os.environ:
        on_exit(os.environ.__setitem__, name, os.environ[name])
    else:
        on_exit(os.environ.pop, name, None)
    os.environ[name] = value


def preserve_generators() -> None:
    """Has the global random generators of Python and NumPy put back as they are now."""
    import numpy as np  # Late, so that --help does without it.

    on_exit(random.setstate, random.getstate())
    on_exit(np.random.set_state, np.random.get_state(legacy=False))
