"""The ways a run ends early. The command line prints each as a message and exits with its code."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from typing import Any


class ExpkitError(Exception):
    """The base of the errors that expkit raises. The message is complete, so no traceback is printed."""

    exit_code = 1


class UsageError(ExpkitError):
    """Wrong flags, config or data. The message names the file and line, the flag or the key."""

    exit_code = 2


class TooManyFolds(UsageError):
    """The data can be read, but not divided so. It would fail every trial of a sweep, wherever that runs."""


class RunError(ExpkitError):
    """The run failed although the request was valid, as when the loss is NaN or the disk is full."""


class Diverged(RunError):
    """The loss is not finite. The same settings would diverge again."""


class Killed(RunError):
    """A signal has ended a job's command, which says nothing about its settings."""


class Preempted(ExpkitError):
    """A signal stopped the run after its state was saved."""

    exit_code = 75

    def __init__(self, signal: str) -> None:
        super().__init__(f"Stopped by {signal}. Run the same command to carry on.")
        self.signal = signal


def suggest(name: str, valid: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the valid name nearest to `name`, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in valid if candidate != name}
    near = difflib.get_close_matches(name.lower(), by_lower_case)
    nearest = [candidate for candidate in near if candidate.endswith(name.lower())] or near
    return f" Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else ""


def abridged(names: Sequence[str], most: int = 5) -> str:
    """Joins names with commas for a message. Beyond `most`, it counts those between the first few and the last two."""
    if len(names) > most:
        names = [*names[: most - 2], f"... {len(names) - most} more ...", *names[-2:]]
    return ", ".join(names)


def extra(module: str, name: str, needed_by: str) -> Any:
    """Imports a module of the optional extra `name`. Its absence is a `UsageError` with the command to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(needs_extra(name, needed_by)) from None


def needs_extra(name: str, needed_by: str) -> str:
    return f"{needed_by} needs the extra `{name}`: pip install 'expkit[{name}]'"
