"""Runs competing implementations alternately, each in its own process, and compares them round by round."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class Lap:
    """Reports a contender's measurements. `rate` and `report` block until the contender's next turn."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._started = time.perf_counter()

    def rate(self, units: float) -> None:
        """Reports units per second since the turn began."""
        self.report(units / (time.perf_counter() - self._started))

    def report(self, value: float) -> None:
        self._pipe.send(value)
        self._pipe.recv()
        self._started = time.perf_counter()


Contender = Callable[[Path, Lap], object]


@dataclasses.dataclass(frozen=True)
class Baseline:
    """An implementation to compare expkit with.

    Attributes:
        target: The goal for the ratio of expkit's measurement to this baseline's.
        stock: Whether to import TensorFlow in a new process, with its own defaults instead of expkit's.
        needs_pytorch: Whether it is left out without `--pytorch`.
    """

    name: str
    contender: Contender
    target: float | None
    stock: bool = False
    needs_pytorch: bool = False


@dataclasses.dataclass(frozen=True)
class Contest:
    """One workload and its contenders. The contenders share a folder, which `prepare` fills.

    Attributes:
        unit: The unit of the measurements. Higher is better if it ends in '/s', and otherwise lower is better.
        warms_up: Whether to discard each contender's first measurement.
        turns: The number of measurements per round. Short measurements are noisy, and cheap to repeat.
    """

    work: str
    unit: str
    ours: Contender
    baselines: Sequence[Baseline]
    prepare: Callable[[Path], object] | None = None
    warms_up: bool = True
    turns: int = 1

    def rows(self, rounds: int, stock_environment: Mapping[str, str]) -> list[list[str]]:
        """Returns, for each baseline, the medians of both sides and of their ratio, the range, and the verdict."""
        ours, *others = self._measure(rounds * self.turns, stock_environment)
        rows = []
        for baseline, theirs in zip(self.baselines, others, strict=True):
            ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
            ratio, higher, verdict = statistics.median(ratios), self.unit.endswith("/s"), ""
            if target := baseline.target:
                met = ratio >= target if higher else ratio <= target
                verdict = f"{'≥' if higher else '≤'} {target:g}: {'met' if met else 'missed'}"
            medians = (_figure(statistics.median(values)) for values in (ours, theirs))
            spread = f"{ratio:.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
            rows.append([f"{self.work}, {self.unit}", baseline.name, *medians, spread, verdict])
        return rows

    def _measure(self, rounds: int, stock_environment: Mapping[str, str]) -> list[list[float]]:
        with tempfile.TemporaryDirectory(prefix="expkit-speed-") as scratch:
            folder, runners = Path(scratch), []
            if self.prepare:
                in_child(_logged, folder / "prepare.log", self.prepare, folder)
            # Contenders have process groups of their own, and would outlive a plain SIGTERM.
            handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            try:
                for contender, stock in [(self.ours, False), *((b.contender, b.stock) for b in self.baselines)]:
                    runners.append(_Runner(contender, folder, stock_environment if stock else None))
                turns = [[runner.turn() for runner in runners] for _ in range(self.warms_up + rounds)]
            finally:
                for runner in runners:
                    runner.end()
                signal.signal(signal.SIGTERM, handler)
        return [list(values) for values in zip(*turns[self.warms_up :], strict=True)]


def in_child(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in a forked child, so that this process runs no TensorFlow op and stays safe to fork."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


class _Runner:
    """A contender's process. It is suspended between turns, so that it cannot use a core or prefetch while untimed."""

    def __init__(self, contender: Contender, folder: Path, environment: Mapping[str, str] | None) -> None:
        self._contender, self._folder = contender, folder
        self._log = folder / f"{id(self)}.log"
        self._process: Any = None
        self._environment = environment

    def turn(self) -> float:
        if self._process:
            os.killpg(self._process.pid, signal.SIGCONT)
            self._pipe.send(None)
        else:
            self._start()
        try:
            value = self._pipe.recv()
        except EOFError:
            self._process.join()
            ending = self._log.read_text()[-4000:]
            raise SystemExit(f"A contender ended early, with code {self._process.exitcode}:\n{ending}") from None
        os.killpg(self._process.pid, signal.SIGSTOP)
        return value

    def end(self) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.join()

    def _start(self) -> None:
        # The pipe is created this late because a sibling that inherited the child's end would hide the child's exit.
        context: Any = multiprocessing.get_context("fork" if self._environment is None else "spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_main, args=(self._contender, self._folder, theirs, self._log))
        own = dict(os.environ)
        try:
            if self._environment is not None:
                os.environ.clear()
                os.environ.update(self._environment)
            self._process.start()
        finally:
            os.environ.update(own)
        theirs.close()


def _main(contender: Contender, folder: Path, pipe: Connection, log: Path) -> None:
    os.setpgid(0, 0)  # So that its children are suspended and ended with it.
    _logged(log, contender, folder, Lap(pipe))


def _logged(log: Path, function: Callable[..., object], *arguments: Any) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    function(*arguments)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
