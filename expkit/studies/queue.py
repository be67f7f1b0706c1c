"""Finds the Slurm jobs of a study, by a comment that they carry."""

import hashlib
import os
import shutil
import subprocess

from expkit.errors import RunError
from expkit.runs.directory import RunDirectory


def jobs(folder: RunDirectory) -> dict[str, str]:
    """Returns the state of each of the directory's jobs that is waiting or running, by id, apart from this one."""
    if not (shutil.which("squeue") and [*folder.path.glob("logs/slurm"), *folder.path.glob("*/logs/slurm")]):
        return {}
    listed = subprocess.run(["squeue", "--noheader", "--array", "--format=%i %T %k"], capture_output=True, text=True)
    if listed.returncode:
        raise RunError(f"squeue failed, so it is unknown whether jobs of {folder} are running: {listed.stderr.strip()}")
    rows = (line.split(maxsplit=2) for line in listed.stdout.splitlines())
    own = (row for row in rows if row[2:] == [tag(folder)] and row[1] != "COMPLETING")
    return {job: state for job, state, _ in own if job != os.environ.get("SLURM_JOB_ID")}


def tag(folder: RunDirectory) -> str:
    return f"expkit-{hashlib.sha256(os.fsencode(folder.path.resolve())).hexdigest()[:12]}"
