"""The command line."""

import inspect
import io
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from absl import flags

import expkit
from expkit.commands import runner
from expkit.commands.request import FORMATS, MODES
from expkit.engines import processes
from expkit.errors import UsageError, suggest
from expkit.runs.options import DEFAULT_EVAL_TIMEOUT, SAVED_MODEL
from expkit.runtime import console, signals, startup

_USAGE = """Runs an experiment that gin files describe. The same command carries on where it stopped.

  expkit --gin_file=simclr.gin --mode=train_then_eval
  expkit --gin_file=simclr.gin --gin_bindings=LEARNING_RATE=0.003
  expkit --mode=list

Exit codes: 0 done; 1 the run failed; 2 wrong flags, config or data; 75 stopped by a signal, with its state saved.
"""


def _define_flags() -> flags.FlagValues:
    # absl's global flags are avoided, since a module that a gin file imports may define the same names there.
    values = flags.FlagValues()
    own: dict[str, Any] = {"flag_values": values, "module_name": "flags"}
    flags.DEFINE_multi_string("gin_file", [], "A path, or the name of a shipped config. Later ones win", **own)
    flags.DEFINE_multi_string("gin_bindings", [], "One gin statement, applied after the files", **own)
    flags.DEFINE_string("mode", "train_then_eval", "What to do: one of the modes.", **own)
    flags.DEFINE_string(
        "run_dir",
        None,
        "By default runs/<config name>-<hash of the training settings>. Without --gin_file, its own config is used.",
        **own,
    )
    flags.DEFINE_alias("model_dir", "run_dir", **own)
    flags.DEFINE_string(
        "checkpoint",
        None,
        "latest, best or a step: the one to evaluate, export or predict with, or to go back to in training.",
        **own,
    )
    flags.DEFINE_bool("allow_changes", False, "Train the steps left although settings, data or code differ.", **own)
    flags.DEFINE_bool("restart", False, "Set the run aside, and train from the start.", **own)
    flags.DEFINE_float("eval_timeout", DEFAULT_EVAL_TIMEOUT, "Seconds that a watcher waits without a trainer.", **own)
    flags.DEFINE_string(
        "input", None, "What to predict: an image, a folder, a table of paths, or arrays. Or an archive.", **own
    )
    flags.DEFINE_string(
        "output", None, "A .csv or .npz file for predictions, a new folder for an export, or an archive.", **own
    )
    flags.DEFINE_string("format", SAVED_MODEL, f"What --mode=export writes: {', '.join(FORMATS)}.", **own)
    flags.DEFINE_integer(
        "jobs", None, "How many trials run at once: by default 1 here, and any number on a cluster.", **own
    )
    flags.DEFINE_bool("yes", False, "Delete what --mode=clean lists.", **own)
    flags.DEFINE_string("against", None, "The run with which --mode=diff compares.", **own)
    flags.DEFINE_multi_string("tag", [], "A word that --mode=tag gives a run", **own)
    flags.DEFINE_string("note", None, "A text that --mode=tag adds to a run.", **own)
    flags.DEFINE_list("include", [], "What else --mode=pack puts in: data, weights, or both.", **own)
    flags.DEFINE_bool("quick", False, "Have --mode=verify evaluate the archive's weights, and not train.", **own)
    flags.DEFINE_bool("version", False, "Show expkit's version.", **own)
    flags.DEFINE_bool("help", False, "Show this text.", short_name="h", **own)
    return values


def execute(arguments: Sequence[str]) -> int:
    """Runs one command line, given without the program's name, and returns its exit code."""
    return console.exit_code(lambda: _run(arguments))


def _run(arguments: Sequence[str]) -> None:
    values = _define_flags()
    _parse(values, arguments)
    if values.help:
        modes = "".join(f"\n  {mode:<17}{meaning}" for mode, meaning in MODES.items())
        console.show(f"{_USAGE}\nmodes:{modes}\n{values.module_help('flags')}")
        return
    if values.version:
        console.show(f"expkit {expkit.__version__}")
        return
    parameters = inspect.signature(runner.run).parameters.values()
    options: dict[str, Any] = {own.name: values[own.name].value for own in parameters if own.kind is own.KEYWORD_ONLY}
    runner.run(values.gin_file, values.gin_bindings, values.mode, values.run_dir, **options)


def _parse(values: flags.FlagValues, arguments: Sequence[str]) -> None:
    try:
        rest = values(["expkit", *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        hint = suggest(f"--{error.flagname}", [f"--{name}" for name in values])
        raise UsageError(f"There is no flag --{error.flagname}.{hint} See --help.") from None
    except flags.Error as error:
        raise UsageError(f"{error} See --help.") from None
    if rest:
        raise UsageError(
            f"Unexpected argument '{rest[0]}'. Name a file with --gin_file=..., give each binding its own "
            "--gin_bindings=..., and put quotes around one that has spaces."
        )
    if values.run_dir == "":
        raise UsageError("--run_dir is empty. Is a shell variable not set?")


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A job's locale may be ASCII. stderr does this already.
    startup.owns_process = True
    signals.leave_on_second_interrupt(processes.kill_all)
    sys.exit(execute(sys.argv[1:]))
