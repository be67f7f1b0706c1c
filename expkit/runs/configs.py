"""Stores a config together with a copy of the user's code, so that it means the same after that code is edited."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from expkit.config import secrets, syntax
from expkit.config.code import Code
from expkit.config.spec import Spec, has_own_report
from expkit.config.statements import Source
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.storage import atomic


def text(spec: Spec, defaults: bool) -> str:
    """Returns `spec.text`, with a first line that names the copy which `keep_code` makes."""
    return (f"{syntax.CODE_COPY}code/{spec.code.name}\n" if spec.code.files else "") + spec.text(defaults)


def read_stored(config: Path, bindings: Sequence[str], options: Options) -> Source:
    """Reads the config of a run or trial, and then the bindings."""
    source = syntax.read([config], bindings)
    # Whoever trains on, or asks for one checkpoint's scores again, may have edited the code for that purpose.
    if source.code and not (options.watches or options.mode in ("export", "predict")):
        return dataclasses.replace(source, code=dataclasses.replace(source.code, only_if_gone=True))
    return source


def keep_code(code: Code, run: RunDirectory) -> None:
    """Copies the user's code into a run or sweep, unless it is there already."""
    require_no_secret(code, run)
    if code.files and not (run.code / code.name).exists():
        with atomic.staged(run.code / code.name) as draft:
            code.write(draft)


def require_no_secret(code: Code, run: RunDirectory) -> None:
    """Refuses code with a secret, which a copy would pass on to mirrors and other hosts. A stored run still opens."""
    if not (run.code / code.name).exists():
        for file in code.files.values():
            secrets.require_none_in(str(file.path), file.content)


def keep_report_settings(text: str, folder: RunDirectory) -> None:
    """Stores the `report.` bindings of a launch for `--mode=report`. It leaves the file alone if they are the same."""
    if has_own_report():
        return
    path = folder.report_settings
    if (path.read_text("utf-8") if path.exists() else "") != text:
        atomic.write_text(path, text)
