"""What a run shows: log lines, tables and progress, on a terminal or in a job's log."""

import contextlib
import errno
import functools
import logging
import logging.handlers
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import rich.console
import rich.progress

from expkit import redaction
from expkit.errors import ExpkitError, Preempted
from expkit.runtime import blame, signals

log = logging.getLogger("expkit")

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class _Lenient:
    """A stream that discards its output once nobody reads it, so that the run can still save its state.

    Ctrl-C also ends a `tee`, and a closed terminal fails every write.
    """

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in _NO_SPACE and self._stream is not sys.stdout:  # A result must not be lost in silence.
                return
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def flush(self) -> None:
        """`write` has done so."""


class _Console(rich.console.Console):
    @property
    def file(self) -> Any:
        return _Lenient(super().file)

    @file.setter
    def file(self, stream: IO[str]) -> None:
        self._file = stream


def show(text: str) -> None:
    """Prints to the standard output, and ignores a closed pipe or terminal."""
    _Lenient(sys.stdout).write(f"{text}\n")


# Without markup, since paths and names come from users; without wrapping, so that they can be copied.
_new_console = functools.partial(_Console, stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
errors = _new_console()


def reset() -> None:
    """Gives a forked process a console of its own, without its parent's live display."""
    global errors
    errors = _new_console()


def exit_code(command: Callable[[], object]) -> int:
    """Calls `command`, prints how it failed if it did, and returns the exit code for that."""
    try:
        command()
    except ExpkitError as error:
        stopped = isinstance(error, Preempted)
        errors.print(redaction.redact(str(error) if stopped else f"Error: {error}"), style=None if stopped else "red")
        return error.exit_code
    except KeyboardInterrupt:
        return signals.ABORTED
    except Exception as error:
        if place := blame.in_user_code(error):
            errors.print(redaction.redact(f"{place}\n"), style="red")
        sys.stderr.write(redaction.redact(traceback.format_exc()))
        return 1
    return 0


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        message = redaction.redact(record.getMessage())
        if record.levelno >= logging.WARNING:
            errors.print(f"Warning: {message}", style="yellow")
        else:
            errors.print(message)


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redaction.redact(super().format(record))


class _FileHandler(logging.FileHandler):
    """Is silent about a full disk, which the next write that matters reports."""

    def handleError(self, record: logging.LogRecord) -> None:
        if getattr(sys.exception(), "errno", None) not in _NO_SPACE:
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@contextlib.contextmanager
def logging_to_console() -> Iterator[None]:
    """Shows expkit's log, and buffers it until `log_to_file` names a file."""
    handlers, level, propagate = log.handlers, log.level, log.propagate
    log.handlers = [_ConsoleHandler(), logging.handlers.MemoryHandler(capacity=1, flushOnClose=False)]
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        for handler in log.handlers:
            if target := getattr(handler, "target", None):
                target.close()
            handler.close()
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Shows only warnings."""
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


def log_to_file(path: Path) -> None:
    """Appends the log to `path`, from its first line."""
    for memory in log.handlers:
        if isinstance(memory, logging.handlers.MemoryHandler) and not memory.target:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
            file.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
            memory.setTarget(file)
            memory.flush()


def log_folders() -> list[Path]:
    """Returns the folder of the file that `log_to_file` has named, if it has."""
    targets = (getattr(handler, "target", None) for handler in log.handlers)
    return [Path(target.baseFilename).parent for target in targets if isinstance(target, _FileHandler)]


@contextlib.contextmanager
def progress(label: str, done: int, total: int, shown: bool = True) -> Iterator[Callable[..., None]]:
    """Yields `update(completed=..., note=...)` for a bar with an ETA, which shows only on a terminal."""
    shown = shown and errors.is_terminal
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("ETA"),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("{task.fields[note]}", markup=False),
        console=errors,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
        disable=not shown,
    )
    task = bar.add_task(label, total=total, completed=done, note="")
    with bar if shown else contextlib.nullcontext():
        yield lambda **fields: bar.update(task, **fields)


def number(value: float) -> str:
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e15 else f"{value:.4g}"


def inline(numbers: Mapping[str, float]) -> str:
    return "  ".join(f"{name.removeprefix('train/')} {number(value)}" for name, value in numbers.items())


def headline(scores: Mapping[str, float]) -> dict[str, float]:
    """Returns the main scores, which fit on a console.

    It leaves out per-class scores, `<set>/<metric>/<part>`, the sets `<suite>.<member>` that `<suite>` averages, and
    a `<set>/left_out` of 0.
    """
    sizes = {name.removesuffix("/examples"): count for name, count in scores.items() if name.endswith("/examples")}
    hidden = set()
    for suite, total in sizes.items():
        members = [name for name in sizes if name.startswith(f"{suite}.")]
        if len(members) > 1 and sum(sizes[name] for name in members) == total:
            hidden.update(members)
    main = {name: value for name, value in scores.items() if name.count("/") < 2 and name.split("/")[0] not in hidden}
    return {name: value for name, value in main.items() if value or not name.endswith("/left_out")}


def columns(rows: Mapping[str, object]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:<{width}}  {value}" for name, value in rows.items())
