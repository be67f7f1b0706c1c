"""Tells the files that expkit wrote in a run directory from those that a person or an action has put there."""

import contextlib
import os
import re
from pathlib import Path

from expkit.runs import converted, outputs, seal
from expkit.runs.directory import CLUTTER, RunDirectory
from expkit.runs.record import Record

_CHECKPOINT = r"(checkpoint|manifest\.json|variables\.(index|json|data-\d+-of-\d+))"
_SAVED_MODEL = r"(saved_model\.pb|fingerprint\.pb|operative_config\.gin|(origin|export)\.json|(variables|assets)/.*)"
_EXPORT = rf"((saved_model/)?{_SAVED_MODEL}|model\.keras|model(_int8)?\.(onnx|tflite)(\.json)?)"
_RESULTS = (
    r"((operative_)?config\.gin|result(_\d+)?\.json|missed\.json|origins/(result_\d+|evaluation|directions)\.json"
    r"|origins/predictions\.json|predictions/[^/]+\.parquet"
    r"|details/step-\d+/.+/.+|details/step-\d+/[^/]+\.(csv|png|json))"
)
_OWN = re.compile(
    r"(set_aside/\d+-[^/]+/)*("
    + "|".join(
        [
            r"\.expkit/.*|(.*/)?\.[^/]+\.([0-9a-f]{8}\.draft|previous)(/.*)?",
            r"(run|held_out|marks)\.json|metrics\.jsonl|model\.(txt|svg)",
            r"report\.html|report(_groups)?\.csv",
            rf"(evals/[^/]+/)?{_RESULTS}",
            rf"checkpoints/ckpt-\d+/{_CHECKPOINT}",
            rf"(best|former_best/step-\d+)/(checkpoint/{_CHECKPOINT}|(best|origin|until)\.json|{_EXPORT})",
            rf"export/(step-\d+/)?{_EXPORT}",
            r"code/[0-9a-f]+/.*|seen/[0-9a-f]+(\.\w+)?",
            r"logs/([\w-]+\.log|launches/.*\.gin|slurm/.*)",
            r"tensorboard/(.*/)?(events\.out\.tfevents\.[^/]*|plugins/profile/.*)",
        ]
    )
    + ")",
    re.DOTALL,
)


def divided(run: RunDirectory, folder: Path | None = None) -> tuple[list[Path], list[Path]]:
    """Returns expkit's own files in a run or in one `folder` of it, and all others. Links are among the others."""
    own: list[Path] = []
    others: list[Path] = []
    # A job's output is its own only as long as nobody has added to it.
    has_output = not folder and run.exists() and outputs.is_intact(run.output, Record.read(run).output)
    for parent, folders, names in os.walk(folder or run.path):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for path in (Path(parent, name) for name in (*names, *links)):
            is_own = path.is_relative_to(run.internal) or (has_output and path.is_relative_to(run.output))
            (own if is_own or _is_own(path, run) else others).append(path)
    return own, others


def _is_own(path: Path, run: RunDirectory) -> bool:
    if path.is_symlink() or (path.name in converted.FILES.values() and not converted.is_own(path)):
        return False
    if path.name == seal.NAME and not seal.is_intact(path):
        return False
    return path.name in CLUTTER or bool(_OWN.fullmatch(path.relative_to(run.path).as_posix()))


def delete_own(run: RunDirectory) -> None:
    """Deletes a run that has other files too, and leaves those where they are."""
    own = divided(run)[0]
    run.internal.mkdir(exist_ok=True)
    run.cleaned.touch()
    # The record goes first, so that after a kill no reader takes what is left for a run.
    for path in sorted((path for path in own if path != run.cleaned), key=lambda path: path != run.record):
        path.unlink()
    for parent, _, _ in os.walk(run.path, topdown=False):
        with contextlib.suppress(OSError):  # It is not empty.
            Path(parent).rmdir()
