"""Writes an archive. The same runs always give the same bytes."""

import dataclasses
import hashlib
import io
import json
import logging
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from expkit import report
from expkit.archive import cells, manifest, page, portable, project
from expkit.archive.accounts import Accounts
from expkit.archive.manifest import Manifest, PackedRun
from expkit.archive.places import Places
from expkit.archive.project import Project
from expkit.errors import UsageError
from expkit.report.run import Run
from expkit.runs import checkpoints, environment, finding
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Results
from expkit.runs.sweep import StudyRecord, SweepRecord
from expkit.runtime import signals
from expkit.storage import atomic, outputs

log = logging.getLogger(__name__)

Members = dict[str, bytes | Path]

_REPORT = ("report.html", "report.csv", "report_groups.csv", "table.md", "table.tex")
_WRITTEN_AT = re.compile(r"(?<=>expkit report), [\d: -]+ UTC")
# An attempt also names the host, the command and the state of the author's repository.
_OF_AN_ATTEMPT = ("status", "started", "ended", "first_step", "last_step", "versions", "threads", "changes", "parent")


def pack(folder: RunDirectory, output: Path, included: Collection[str]) -> Manifest:
    """`included` may have 'data' and 'weights'."""
    if not finding.is_unit(folder) or (folder.sweep.exists() and RunDirectory(folder.path.parent).study.exists()):
        raise UsageError(f"--mode=pack takes one run, sweep or whole study, and {folder} is none.")
    outputs.require_replaceable(output)
    table = report.table(folder.path)
    runs = {run.name: run for run in table.comparison.runs}
    _require_finished(folder, list(runs.values()))
    directories = {name: RunDirectory(run.path) for name, run in runs.items() if run.path and run.attempts}
    entries = (entry for stage in finding.stages(folder) for entry in SweepRecord.read(stage).current())
    former = sorted({Path(path).parents[1] for entry in entries for path in entry.parents.values()})
    own = Project.of(folder, list(directories.values()), former)
    hide = own.places.hide

    members: Members = {f"{manifest.PROJECT}/{name}": content for name, content in own.members.items()}
    found, accounts = cells.of(table), Accounts(folder, list(runs.values()))
    for name, run in directories.items():
        members |= _of_run(name, run, own.places, included, is_shown=any(name in cell.values for cell in found))
    for name, top in own.data.items() if "data" in included else ():
        members |= {f"{manifest.PROJECT}/{name}{rest}": file for rest, file in project.data_files(top).items()}
    written = report.refresh(folder.path).parent
    members |= {name: hide(_WRITTEN_AT.sub("", (written / name).read_text("utf-8"))).encode() for name in _REPORT}
    if lost := [name for name, top in own.data.items() if not top.exists()]:
        log.warning("%s is no longer there, so the archive has no hashes of it.", own.data[lost[0]])
    stated = Manifest(
        folder.path.name,
        own.gin_files,
        own.bindings,
        own.python_path,
        hide(folder.report_settings.read_text("utf-8")) if folder.report_settings.exists() else "",
        {name: project.hashes(top) for name, top in own.data.items()},
        {name: _packed(runs[name], run, own.places) for name, run in directories.items()},
        [dataclasses.replace(cell, label=hide(cell.label), setting=hide(cell.setting)) for cell in found],
        list(map(accounts.lineage, found)),
        sorted(included),
    )
    members["README.md"] = page.text(stated, list(map(accounts.of, found))).encode(errors="backslashreplace")
    members["requirements.txt"] = _requirements(stated.runs).encode()
    return _write(output, members, stated)


def _require_finished(folder: RunDirectory, runs: Sequence[Run]) -> None:
    """Failed and pruned trials belong to a study. Work that is yet to be done would change its table."""
    waiting = [
        f"{run.name} is {run.status}"
        for run in runs
        if run.status not in ("completed", "pruned", "failed", "timed out")
    ]
    waiting += (
        [f"{name} has runs to come" for name in StudyRecord.read(folder).unplanned] if folder.study.exists() else []
    )
    if waiting or folder.has_trainer():
        raise UsageError(
            f"{folder} is not finished: {next(iter(waiting), 'its command is running')}. Finish it, and then pack."
        )


def _packed(run: Run, directory: RunDirectory, places: Places) -> PackedRun:
    record, inputs = Record.read(directory), Results(directory).all_inputs()
    inputs = {key: own for key, own in inputs.items() if own["role"] != "operating"}
    return PackedRun(
        run.stage,
        run.status,
        record.step,
        record.is_job,
        json.loads(places.hide(json.dumps(inputs, ensure_ascii=False))),
        environment.packages(record.attempts),
        environment.hardware(record.attempts),
        atomic.json_numbers(Results(directory).current(record)),
    )


def _of_run(name: str, run: RunDirectory, places: Places, included: Collection[str], is_shown: bool) -> Members:
    record = Record.read(run)
    texts, copies = [Results(run).latest, run.metrics, run.operative_config], list[Path]()
    members: Members = {}
    if "weights" in included and is_shown and not record.is_job:
        if not (checkpoint := checkpoints.path(run, record.step)).exists():
            raise UsageError(f"{run}: {checkpoints.LOST} Train it again, or pack without weights.")
        content = atomic.read_json(checkpoint / checkpoints.MANIFEST)
        if content.pop("sha256", None) != checkpoints.checksum(content):  # It will have another, with other paths.
            raise UsageError(f"The checkpoint {checkpoint} is damaged.")
        text = places.hide(json.dumps(content, ensure_ascii=False))
        members[f"{checkpoint.relative_to(run.path)}/{checkpoints.MANIFEST}"] = text.encode()
        texts += run.code.glob("[!.]*/modules.json")
        copies += [*checkpoint.glob("variables.*"), *run.seen.glob("[!.]*"), *run.code.glob("[!.]*/**/*.py")]
        attempts = [{key: own[key] for key in _OF_AN_ATTEMPT if key in own} for own in record.attempts]
        members[run.record.name] = places.hide(
            json.dumps({**vars(record), "attempts": attempts}, ensure_ascii=False)
        ).encode()
    # To evaluate weights takes the data that jobs have prepared.
    if record.is_job and {"data", "weights"} <= set(included):
        copies += project.data_files(run.output).values()
    for file in (file for file in texts if file.exists()):
        text = file.read_text("utf-8")
        if file == run.operative_config:
            text = portable.without_site(text)
        elif file.suffix == ".json" and file != Results(run).latest:  # So that no path has an escape in it.
            text = json.dumps(json.loads(text), ensure_ascii=False)
        members[file.relative_to(run.path).as_posix()] = places.hide(text).encode(errors="backslashreplace")
    members |= {file.relative_to(run.path).as_posix(): file for file in copies}
    return {f"{manifest.RUNS}/{name}/{own}": content for own, content in members.items()}


def _requirements(runs: Mapping[str, PackedRun]) -> str:
    versions = {name: version for run in runs.values() for name, version in run.packages.items()}
    python, own = versions.pop("python", "unknown"), versions.pop("expkit", "unknown")
    lines = [f"# Python {python}, expkit {own}", *(f"{name}=={version}" for name, version in sorted(versions.items()))]
    return "\n".join(lines) + "\n"


def _write(output: Path, members: Members, stated: Manifest) -> Manifest:
    hashes = {}
    with outputs.staged(output) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, content in sorted(members.items()):
            signals.check()
            hashes[name] = _add(archive, name, content)
        stated = dataclasses.replace(stated, members=hashes)
        _add(archive, manifest.NAME, stated.text().encode())
    return stated


def _add(archive: zipfile.ZipFile, name: str, content: bytes | Path) -> str:
    """Returns its SHA-256. A member has no time, and no permissions but whether it is a program."""
    member, digest = zipfile.ZipInfo(name), hashlib.sha256()
    member.compress_type, member.create_system = zipfile.ZIP_DEFLATED, 3
    member.file_size = content.stat().st_size if isinstance(content, Path) else len(content)
    member.external_attr = (0o100755 if isinstance(content, bytes) and content.startswith(b"#!") else 0o100644) << 16
    with (
        content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as source,
        archive.open(member, "w") as target,
    ):
        while chunk := source.read(2**20):
            digest.update(chunk)
            target.write(chunk)
    return digest.hexdigest()
