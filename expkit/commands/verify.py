"""`--mode=verify`: makes the runs of an archive again, and compares its table with theirs."""

import collections
import contextlib
import dataclasses
import json
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from expkit import report
from expkit.archive import cells, manifest, places, project, unpacking
from expkit.archive.cells import Cell, Verdict
from expkit.archive.manifest import Manifest, PackedRun
from expkit.commands.request import Request
from expkit.config import syntax
from expkit.config.settings import Setting
from expkit.engines import slurm
from expkit.errors import RunError, UsageError
from expkit.jobs.job import isolated
from expkit.parameters import Role
from expkit.runs import checkpoints, environment, finding, origin, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Result, Results
from expkit.runtime import console, process_state
from expkit.storage import atomic

log = logging.getLogger(__name__)

Dispatch = Callable[[Request], Result]


def verify(request: Request, dispatch: Dispatch) -> Result:
    """Returns how many cells are `identical`, and how many `within` their spread. Raises if any is neither."""
    assert request.input and request.run
    stated = unpacking.unpack(request.input, request.run.path)
    unpacked = request.run.path / unpacking.FOLDER
    root, runs = (
        unpacked / manifest.PROJECT,
        request.run.path / ("evaluated" if request.quick else "rerun") / stated.name,
    )
    if not stated.cells:
        raise UsageError(f"The table of {request.input} has no number, so there is nothing to verify.")
    if request.quick and "weights" not in stated.included:
        raise UsageError(f"--quick evaluates weights, and {request.input} has none. Leave it out to train them.")
    log.warning("This runs the code in the archive, with your rights. It is in %s.", root)
    changed_data = _provide_data(stated, root)
    added = [str(syntax.find(str(name), None)) for name in request.gin_files]
    with _inside(root, stated):
        if request.quick:
            found, directories = _evaluate(stated, unpacked, runs, request, dispatch)
        else:
            own = [*stated.gin_files, *added], [*stated.bindings, *request.bindings]
            found, directories = _rerun(
                stated, Request(gin_files=own[0], bindings=own[1], run=RunDirectory(runs), jobs=request.jobs), dispatch
            )
    hide = places.Places([root], [runs], []).hide
    ours = {(hide(cell.label), cell.metric): cell for cell in found}
    rows, verdicts = {}, collections.Counter[Verdict]()
    for cell, lineage in zip(stated.cells, stated.lineages, strict=True):
        verdict = cell.judge(other := ours.get((cell.label, cell.metric)))
        verdicts[verdict] += 1
        line = f"{verdict.value}: {console.number(cell.mean)}"
        if verdict is not Verdict.IDENTICAL:
            behind = [name for stage in lineage for name, run in stated.runs.items() if run.stage == stage]
            causes = (own for name in behind for own in [_cause(stated.runs[name], directories.get(name), hide)] if own)
            cause = changed_data or min(causes, key=lambda own: own[0], default=(0, "none that is on record"))[1]
            chosen = (
                f" Another setting was chosen: {other.setting}."
                if other and hide(other.setting) != cell.setting
                else ""
            )
            ours_mean = console.number(other.mean) if other else "no number"
            line += f", and here {ours_mean}.{chosen} First differing input: {cause}."
        rows[" ".join(filter(None, [cell.label, cell.metric]))] = line
    held = verdicts[Verdict.IDENTICAL] + verdicts[Verdict.WITHIN]
    note = f"\nThe data differs from the archive's: {changed_data}." if changed_data else ""
    console.show(f"\nVerification\n{console.columns(rows)}{note}\n{held} of {len(stated.cells)} cell(s) hold.")
    if verdicts[Verdict.DIFFERENT]:
        raise RunError(f"{verdicts[Verdict.DIFFERENT]} cell(s) of {request.input} do not hold.")
    return {"identical": verdicts[Verdict.IDENTICAL], "within": verdicts[Verdict.WITHIN]}


def _provide_data(stated: Manifest, root: Path) -> str:
    """Links the data from the working directory into the project, and names the first file that is not the author's."""
    root.mkdir(exist_ok=True)
    changes = []
    for name, hashes in stated.data.items():
        link = root / name
        # What the author had outside the project may simply lie here, under its own name.
        here = next((own for own in (Path(name), Path(Path(name).name)) if own.exists()), None)
        if link.is_symlink() and (here or not link.exists()):
            link.unlink()
        if not link.exists():
            if not (here or hashes):  # The author's runs have done without it too.
                continue
            if not here:
                raise UsageError(f"The archive needs the data {name!r}. Put it at that path in {Path.cwd()}.")
            if not link.parent.resolve().is_relative_to(root.resolve()):  # It lies in data that is linked already.
                continue
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(here.absolute())
        found = project.hashes(link)
        for rest in (
            rest for rest in sorted(hashes.keys() | found.keys()) if hashes and hashes.get(rest) != found.get(rest)
        ):
            how = "is missing" if rest not in found else "has other content" if rest in hashes else "is new"
            changes.append(f"the data file {name}{rest} {how}")
    if changes:
        log.warning("The data differs from the archive's: %s.", changes[0])
    return next(iter(changes), "")


@contextlib.contextmanager
def _inside(root: Path, stated: Manifest) -> Iterator[None]:
    """Gives the block the author's working directory, modules and, unless the caller has chosen, threads."""
    folders = [str(root / name) for name in stated.python_path]
    with process_state.restored(), contextlib.chdir(root):
        process_state.on_exit(sys.path.__setitem__, slice(None), sys.path[:])
        sys.path[:0] = folders
        process_state.set_environment("PYTHONPATH", os.pathsep.join(filter(None, [*folders, os.getenv("PYTHONPATH")])))
        threads = {run.hardware["threads"] for run in stated.runs.values() if "threads" in run.hardware}
        if len(threads) == 1 and "TF_NUM_INTRAOP_THREADS" not in os.environ:
            process_state.set_environment("TF_NUM_INTRAOP_THREADS", threads.pop())
        yield


def _rerun(stated: Manifest, request: Request, dispatch: Dispatch) -> tuple[list[Cell], dict[str, RunDirectory]]:
    folder = request.run
    assert folder
    try:
        dispatch(request)
    except RunError as error:  # The author's trials may have failed too. The cells show whether it matters.
        log.warning("%s", error)
    if slurm.queued(folder) or not finding.is_unit(folder):
        raise RunError("The runs have not ended yet. Once they have, the same command compares them.")
    table = report.table(folder.path, syntax.read([], [stated.report]).bindings, replace=True)
    return cells.of(table), {run.name: RunDirectory(run.path) for run in table.comparison.runs if run.path}


def _evaluate(
    stated: Manifest, unpacked: Path, runs: Path, request: Request, dispatch: Dispatch
) -> tuple[list[Cell], dict[str, RunDirectory]]:
    """A job's scores come from running it, so a cell of a job gets no number here."""
    is_single = list(stated.runs) == [stated.name]
    directories = {name: RunDirectory(runs if is_single else runs / name) for name in stated.runs}
    for name, run in directories.items():
        if not run.path.exists():
            _restore(unpacked / manifest.RUNS / name, run.path, unpacked / manifest.PROJECT, runs)
    scores: dict[str, Result] = {}
    for name in dict.fromkeys(name for cell in stated.cells for name in cell.values if not stated.runs[name].is_job):
        with isolated(directories[name]):
            scores[name] = dispatch(Request("eval", "latest", bindings=request.bindings, run=directories[name]))
    known = (cell for cell in stated.cells if all(cell.metric in scores.get(name, ()) for name in cell.values))
    found = [
        dataclasses.replace(cell, values=atomic.json_numbers({name: scores[name][cell.metric] for name in cell.values}))
        for cell in known
    ]
    return found, {name: directories[name] for name in scores}


def _restore(packed: Path, target: Path, root: Path, runs: Path) -> None:
    """Makes a run directory that has the weights, and none of the author's scores."""
    with atomic.staged(target) as draft:
        shutil.copytree(
            packed, draft, ignore=lambda at, _: ["result.json", "metrics.jsonl"] if Path(at) == packed else []
        )
        for pattern in ("run.json", "operative_config.gin", "checkpoints/*/manifest.json", "code/*/modules.json"):
            for file in draft.glob(pattern):
                file.write_text(places.restore(file.read_text("utf-8"), root, runs), "utf-8")
        for file in draft.glob(f"checkpoints/*/{checkpoints.MANIFEST}"):
            content = atomic.read_json(file)
            atomic.write_json(file, content | {"sha256": checkpoints.checksum(content)})


def _cause(theirs: PackedRun, run: RunDirectory | None, hide: Callable[[str], str]) -> tuple[int, str] | None:
    """Returns the first input in which a run differs from the author's, with its rank among the kinds of input."""
    if not (run and run.exists()):
        return None
    attempts = Record.read(run).attempts
    inputs = json.loads(hide(json.dumps(Results(run).all_inputs(), ensure_ascii=False)))
    # A parent's weights and a job's output are no cause, but follow from one.
    made = {
        key
        for key, own in origin.files_of(theirs.inputs).items()
        if origin.is_parent(own) or places.RUNS in _path(own, theirs)
    }
    changes = [
        own for own in origin.differences(theirs.inputs, inputs) if own.role > Role.OPERATING and own.key not in made
    ]
    changes = [own for own in changes if places.RUNS not in f"{own.old}"]
    packages, hardware = (
        environment.packages(attempts) | provenance.installed_packages(),
        environment.hardware(attempts),
    )
    kinds = [
        [f"the {own}" if origin.is_data(own.key) else str(own) for own in changes],
        _differing("the package ", theirs.packages, packages, sorted(theirs.packages)),
        _differing("the ", theirs.hardware, hardware, ["threads"]),
        _differing("the hardware's ", theirs.hardware, hardware, environment.HARDWARE),
    ]
    return next(((rank, found[0]) for rank, found in enumerate(kinds) if found), None)


def _path(entry: Setting, run: PackedRun) -> str:
    setting = entry.get("place", {}).get("setting", "")
    return run.inputs[setting]["value"] if setting in run.inputs else ""


def _differing(kind: str, theirs: Mapping[str, str], ours: Mapping[str, str], names: Sequence[str]) -> list[str]:
    differing = (name for name in names if name in theirs and ours.get(name, theirs[name]) != theirs[name])
    return [f"{kind}{name}: {theirs[name]} in the archive, {ours[name]} here" for name in differing]
