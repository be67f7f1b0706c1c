"""The command of a job: its words, the code and files that they name, and its process."""

import collections
import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from expkit import redaction
from expkit.config import code, secrets, templates
from expkit.config.code import Code, File
from expkit.config.spec import Spec
from expkit.errors import Killed, RunError, UsageError
from expkit.jobs import root
from expkit.runs.directory import RunDirectory
from expkit.runtime import console, signals

_PYTHON = re.compile(r"python[\d.]*")
# Kills a process group once its input ends, which it does however the job's own process dies.
_WATCHDOG = 'read -r _; kill -s KILL -- "-$1"'


def words(spec: Spec, output: str | Path, reveals: bool = False, steps: int | None = None) -> list[str]:
    """Returns the command with its macros filled in. Its secrets are hidden, unless it `reveals` them.

    `steps` replaces `Job.steps`, at a rung.
    """
    arguments, show = spec.root.arguments, secrets.reveal if reveals else lambda value: value
    values = {name: show(value) for name, value in spec.macros.items()}
    values |= {root.OUTPUT: output, root.SEED: arguments["seed"].value}
    values |= {root.STEPS: steps or arguments["steps"].value}
    return templates.filled(map(show, arguments["command"].value), values)


def program(word: str) -> str:
    """Returns the file to run. `python` is the one that runs expkit, whether or not its environment is activated."""
    if found := sys.executable if word in ("python", "python3") else shutil.which(word):
        return found
    advice = " If it is a script, name its interpreter first, or make it executable." if Path(word).is_file() else ""
    advice = " Give each word of the command as an item of its own." if " " in word and not advice else advice
    raise UsageError(f"Job.command: there is no program {word!r} to run.{advice}")


def named_paths(command: Sequence[str]) -> list[str]:
    """Returns each word that names a file or folder which exists, as it is written. A word may be `--flag=path`."""
    candidates = (text for word in command for text in (word, word.partition("=")[2]))
    exists = os.path.exists  # Unlike Path.exists, it takes text of any length.
    return list(dict.fromkeys(text for text in candidates if text and exists(text)))


def script_of(spec: Spec) -> Code:
    """Returns the Python script that a config's command runs, with its modules. Any other config has no files."""
    is_command = spec.is_job and spec.root.arguments["command"].value
    return code_of(words(spec, ""))[0] if is_command else Code()


def code_of(command: Sequence[str]) -> tuple[Code, str | None]:
    """Returns a Python script with the user's modules that it imports, and the name of the script among them."""
    folders = [str(Path.cwd()), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    script = None
    if _PYTHON.fullmatch(Path(command[0]).name) or command[0].endswith(".py"):
        for before, word in itertools.pairwise(["", *command]):
            if before == "-m":
                script = code.locate(f"{word}.__main__", folders) or code.locate(word, folders)
            elif word.endswith(".py") and os.path.isfile(word) and not code.is_installed(Path(word)):  # noqa: PTH113
                path = Path(os.path.abspath(word))  # noqa: PTH100
                script, folders[0] = (
                    File(path.stem.replace(".", "_"), path, path.read_bytes()),
                    str(path.resolve().parent),
                )
            if script or before in ("-m", "-c"):
                break
    if not script:
        return Code(), None
    return Code(code.collect([script.name], {script.name: script}, folders)), script.name


def run(command: Sequence[str], directory: RunDirectory, environment: Mapping[str, str], echoes: bool) -> None:
    """Runs a command to its end, without a shell. Raises `Preempted` if a signal has come, whatever its exit code.

    Args:
        echoes: Its output goes to this process's too, and not only to logs/command.log.
    """
    signals.check()
    directory.logs.mkdir(exist_ok=True)
    last: collections.deque[str] = collections.deque(maxlen=1)
    process = subprocess.Popen(
        [program(command[0]), *command[1:]],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"PYTHONUNBUFFERED": "1", **os.environ, **environment},
        process_group=0,
    )

    def forward(received: signal.Signals) -> None:
        # SIGUSR2 is only expkit's own sign of Slurm's time limit, which a script does not expect.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM if received == signal.SIGUSR2 else received)

    copier = threading.Thread(target=_copy, args=[process.stdout, directory.command_log, last, echoes], daemon=True)
    with _killed_afterwards(process.pid), signals.passed_to(forward):
        copier.start()
        exit_code = process.wait()
        if signals.received():  # A shell may have gone before the program that it started has saved.
            _wait_for(copier)
    copier.join(5)  # Only a daemon that has left the process group could keep the pipe open.
    signals.check()
    if exit_code:
        ending = f"exited with {exit_code}" if exit_code > 0 else f"was killed by signal {-exit_code}"
        cause = f": {last[-1].strip()}" if last else "."
        error = RunError if exit_code > 0 else Killed
        raise error(f"The command {ending}{cause}\nIts output is in {directory.command_log}.")


def _wait_for(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(0.1)


@contextlib.contextmanager
def _killed_afterwards(group: int) -> Iterator[None]:
    """Leaves no process of the group behind, since it could write to an output that counts as finished."""
    quiet = subprocess.DEVNULL
    watchdog = ["/bin/sh", "-c", _WATCHDOG, "watchdog", str(group)]
    with subprocess.Popen(watchdog, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield


def _copy(pipe: IO[bytes], log: Path, last: collections.deque[str], echoes: bool) -> None:
    with pipe, log.open("ab", buffering=0) as file:
        for line in iter(lambda: pipe.readline(2**16), b""):
            text = redaction.redact(line.decode(errors="surrogateescape"))
            with contextlib.suppress(OSError):  # The command must not wait for a full disk.
                file.write(text.encode(errors="surrogateescape"))
            shown = text.encode(errors="surrogateescape").decode(errors="replace").removesuffix("\n")
            last.extend([shown] if shown.strip() else [])
            if echoes:
                console.show(shown)
