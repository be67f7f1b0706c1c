"""Stores a config together with a copy of the user's code, so that it means the same after that code is edited."""

import dataclasses
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from expkit import redaction
from expkit.config import syntax
from expkit.config.code import Code
from expkit.config.spec import Spec, has_own_report
from expkit.config.statements import Source
from expkit.runs.directory import RunDirectory
from expkit.runs.options import Options
from expkit.storage import atomic

log = logging.getLogger(__name__)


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


def keep_code(spec: Spec, run: RunDirectory) -> None:
    """Copies the user's code into a run or sweep, unless it is there already."""
    keep_copy(spec.code, run)


def keep_copy(code: Code, run: RunDirectory) -> None:
    folder = run.code / code.name
    if code.files and not folder.exists():
        with atomic.staged(folder) as draft:
            code.write(draft)
        for file in code.files.values():
            if line := line_with_secret(file.content):
                log.warning(
                    "%s:%d seems to hold a secret, and %s has a copy of it. Bind it in gin instead.",
                    file.path,
                    line,
                    folder,
                )


def line_with_secret(source: bytes) -> int | None:
    lines = enumerate(source.decode(errors="replace").splitlines(), 1)
    # Without a quote after it, `token=name` only passes a variable on.
    quoted = ((number, re.sub(r"=(?=[A-Za-z_][\w.]*[,)\s])", " = ", f"{line} ")) for number, line in lines)
    return next((number for number, line in quoted if redaction.secret_parts(line)), None)


def keep_report_settings(text: str, folder: RunDirectory) -> None:
    """Stores the `report.` bindings of a launch for `--mode=report`. It leaves the file alone if they are the same."""
    if has_own_report():
        return
    path = folder.report_settings
    if (path.read_text("utf-8") if path.exists() else "") != text:
        atomic.write_text(path, text)
