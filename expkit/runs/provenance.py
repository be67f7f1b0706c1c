"""Describes the process that works on a run, so that a published number can be traced."""

import json
import logging
import os
import platform
import socket
import subprocess
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from expkit import redaction
from expkit.config.modules import Module
from expkit.config.settings import Change
from expkit.config.spec import Spec
from expkit.parameters import Role
from expkit.runs import code_inputs, environment, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runtime import machine
from expkit.version import __version__

log = logging.getLogger(__name__)

LAUNCHED_WITH = "EXPKIT_MODULES_AT_LAUNCH"

_MOST_DIFF_CHARACTERS = 200_000


def describe(spec: Spec) -> dict[str, Any]:
    """Returns the command, host, package versions, user modules and git state."""
    modules = spec.modules
    folders = dict.fromkeys([Path.cwd(), *(module.folder for module in modules if module.folder)])
    files = {*spec.gin_files, *(file.path.resolve() for file in spec.code.files.values())}
    return {
        "command": redaction.redact_command(sys.argv),
        "directory": str(Path.cwd()),
        "host": socket.gethostname(),
        "processor": machine.processor(),
        "pid": os.getpid(),
        "versions": versions([*sys.modules, *spec.code.packages]),
        "modules": hashes(modules),
        "modules_at_launch": json.loads(os.environ.get(LAUNCHED_WITH, "null")),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "git": next(filter(None, (_git_state(folder, files) for folder in folders)), None),
    }


def versions(packages: Iterable[str]) -> dict[str, str]:
    """Returns the versions of Python, of expkit, and of what supplies these modules."""
    return {
        "python": platform.python_version(),
        "expkit": __version__,  # A checkout need not be installed, and may have been pulled since it was.
        **{name: version for name, version in environment.versions_of(packages).items() if name != "expkit"},
    }


def installed_packages() -> dict[str, str]:
    """Returns what `environment.packages` would for a run that imported everything that is installed here."""
    return environment.packages([{"versions": versions(environment.installed())}])


def hashes(modules: Sequence[Module]) -> dict[str, str]:
    return {module.name: module.sha256 for module in modules if module.folder}


def edits(run: RunDirectory, spec: Spec) -> list[Change]:
    """Returns the user's modules whose code for training has been edited since the run was trained, and warns."""
    trained, of_bytes = Record.read(run).training.inputs, hashes(spec.modules)
    reached = {change.key for change in origin.differences(trained, origin.for_training(origin.of_config(spec)))}
    found = []
    for name, file in {name: file for module in spec.modules for name, file in module.files.items()}.items():
        key = code_inputs.TRAINING + name
        stored = trained[key].get("whole") if key in trained else None
        # An origin without `parts` knows only the whole module.
        is_known_equal = key in trained and key not in reached and trained[key].keys() & {"parts", "accepted"}
        if stored and stored not in (file.digest, of_bytes.get(name)) and not is_known_equal:
            found.append(Change(key, stored[:8], file.digest, Role.TRAINING))
    if found:
        log.warning(
            "The code of %s has been edited since %s was trained, so its weights may no longer fit the model.",
            *(", ".join(change.key.removeprefix(code_inputs.TRAINING) for change in found), run),
        )
    return found


def _git_state(folder: Path, files: Collection[Path]) -> dict[str, str] | None:
    """The diff covers only `files`, since any other file of the repository may hold a secret."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
        return subprocess.run(command, capture_output=True, check=True, timeout=20).stdout.decode(errors="replace")

    try:
        commit, _, root = git("rev-parse", "HEAD", "--show-toplevel").removesuffix("\n").partition("\n")
        inside = sorted(str(file) for file in files if file.is_relative_to(Path(root).resolve()))
        # A text conversion would decrypt an encrypted file. Without paths, git would compare every file.
        diff = git("diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--", *inside) if inside else ""
    except (OSError, subprocess.SubprocessError):
        return None
    diff = redaction.redact(diff)
    cut = "\n(cut short)\n" if len(diff) > _MOST_DIFF_CHARACTERS else ""
    return {"commit": commit, "diff": diff[:_MOST_DIFF_CHARACTERS] + cut}
