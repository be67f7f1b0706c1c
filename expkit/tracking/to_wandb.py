"""Weights & Biases. An offline run cannot be asked what it has, so the run directory notes what was logged."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from expkit import redaction
from expkit.errors import RunError
from expkit.report.paper.keys import plain
from expkit.runs.directory import RunDirectory
from expkit.storage import atomic
from expkit.tracking.snapshot import Snapshot

# W&B's own step must rise, and a checkpoint may be evaluated after later steps have been logged.
_STEP = "global_step"
_SUPERSEDED = "superseded"
_SECONDS_TO_OPEN, _SECONDS_TO_FINISH = 20, 120
_MOST_IDS = 100


@dataclasses.dataclass
class _Ledger:
    """What one run of W&B has been given. It is written before that is logged, so W&B never has more.

    Attributes:
        retired: How many runs of W&B each snapshot id has had before. Their ids cannot be used again.
        rows: Each has a training `step`, its `values`, and the paths of its `files`. Its place is W&B's own step.
        delivered: How many of the rows had arrived when the run was last closed.
        status: The status that had arrived by then.
    """

    snapshot_id: str
    run_id: str
    directory: str
    retired: dict[str, int] = dataclasses.field(default_factory=dict)
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    delivered: int = 0
    status: str = ""

    @property
    def id(self) -> str:
        return f"{self.snapshot_id}-{self.retired.get(self.snapshot_id, 0)}"

    def next_id(self) -> None:
        self.retired[self.snapshot_id] = self.retired.get(self.snapshot_id, 0) + 1
        self.delivered = 0

    def points(self) -> dict[tuple[str, int], float]:
        return {(metric, row["step"]): value for row in self.rows for metric, value in row["values"].items()}

    def add_what_is_new(self, snapshot: Snapshot) -> None:
        known, files = self.points(), {name for row in self.rows for name in row["files"]}
        new: dict[int, dict[str, Any]] = collections.defaultdict(lambda: {"values": {}, "files": []})
        for (metric, step), value in snapshot.points.items():
            if (metric, step) not in known:
                new[step]["values"][metric] = value
        for name in sorted(snapshot.files.keys() - files):
            new[int(name.split("/")[1].removeprefix("step-"))]["files"].append(name)
        self.rows += [{"step": step, **new[step]} for step in sorted(new)]


class Wandb:
    def __init__(self, folder: RunDirectory, project: str, entity: str | None, mode: str | None) -> None:
        import wandb

        self._wandb: Any = wandb
        self._folder, self._options = folder, {"project": project, "entity": entity, "mode": mode}
        defaults = self._wandb.setup().settings  # From the environment, and from W&B's own settings files.
        mode = mode or defaults.mode
        self._is_online = mode not in ("offline", "dryrun", "disabled")
        address = repr((project, entity or defaults.entity, mode, redaction.hide_parts(defaults.base_url)))
        self._file = folder.internal / f"wandb-{hashlib.sha256(address.encode()).hexdigest()[:16]}.json"
        self._run: Any = None
        self._ledger: _Ledger | None = None
        self._logged, self._status = 0, ""

    def send(self, snapshot: Snapshot) -> None:
        ledger = self._ledger = self._ledger if self._run and self._ledger else self._stored(snapshot)
        if ledger.snapshot_id != snapshot.id or snapshot.contradicts(ledger.points()):
            self.close()
            if earlier := self._init(ledger.id):
                _supersede(earlier, {metric for metric, _ in ledger.points()})
            ledger.next_id()
            ledger = self._ledger = _Ledger(snapshot.id, snapshot.run_id, str(snapshot.folder), ledger.retired)
        known = len(ledger.rows)
        ledger.add_what_is_new(snapshot)
        if not self._run:
            # A server is asked even if nothing is new, since the run may have been deleted there.
            if not self._is_online and (ledger.delivered, ledger.status) == (len(ledger.rows), snapshot.status):
                return
            self._open(ledger, known, snapshot)
        if (self._logged, self._status) == (len(ledger.rows), snapshot.status):
            return
        self._write(ledger)
        for row in ledger.rows[self._logged :]:
            self._run.log(self._content(row, snapshot), step=self._logged, commit=True)
            self._logged += 1
        # By itself, the summary has what was logged last, which need not be of the newest step.
        points = sorted(snapshot.points.items(), key=lambda point: point[0][1])
        newest = {metric: value for (metric, _), value in points} | {_STEP: points[-1][0][1] if points else 0}
        self._run.summary.update(newest | {"status": snapshot.status})
        self._status = snapshot.status

    def close(self) -> None:
        run, self._run = self._run, None
        if run and self._ledger:
            run.finish(exit_code=int(self._status == "failed"))
            self._ledger.delivered, self._ledger.status = self._logged, self._status
            self._write(self._ledger)

    def _stored(self, snapshot: Snapshot) -> _Ledger:
        """Returns the ledger of this run, or of the one that it has replaced."""
        for file in (self._file, *(RunDirectory(path).internal / self._file.name for path in snapshot.former.values())):
            ledger = _read(file)
            if ledger and snapshot.replaces(ledger.run_id, ledger.directory):
                return dataclasses.replace(ledger, directory=str(snapshot.folder))
        return _Ledger(snapshot.id, snapshot.run_id, str(snapshot.folder))

    def _write(self, ledger: _Ledger) -> None:
        atomic.write_text(self._file, json.dumps(vars(ledger)))

    def _open(self, ledger: _Ledger, known: int, snapshot: Snapshot) -> None:
        """Opens the ledger's run. If that was deleted, or has more than the `known` rows, it begins another."""
        # W&B reads a period in a key as nesting.
        config = {key.replace(".", "/"): _value(text) for key, text in snapshot.settings.items()}
        for _ in range(_MOST_IDS):
            run = self._init(
                ledger.id, name=snapshot.name, group=snapshot.group, job_type=snapshot.stage, config=config
            )
            # `run.step` is 0 until the first `log`, even in a resumed run.
            arrived = run.summary.get("_step", -1) + 1 if run and self._is_online else ledger.delivered
            if run and arrived <= known and _SUPERSEDED not in run.tags:
                run.define_metric("*", step_metric=_STEP)
                self._run, self._logged, self._status = run, arrived, ""
                return
            if run:
                _supersede(run)
            ledger.next_id()
            known = 0
        raise RunError(f"W&B has refused {_MOST_IDS} ids for this run.")

    def _init(self, run_id: str, **details: Any) -> Any:
        """Returns None if a run of this id has been deleted."""
        settings = self._wandb.Settings(
            # What this process prints and uses says nothing about the training.
            console="off",
            silent=True,
            x_disable_stats=True,
            x_disable_meta=True,
            disable_git=True,
            init_timeout=_SECONDS_TO_OPEN,
            finish_timeout=_SECONDS_TO_FINISH,
            finish_timeout_raises=True,
        )
        try:
            return self._wandb.init(
                id=run_id, resume="allow", dir=self._folder.internal, settings=settings, **details, **self._options
            )
        except Exception as error:
            self._wandb.teardown()  # Or W&B's helper process would refuse the next try, as an id that is in use.
            if "deleted" not in str(error):
                raise
            return None

    def _content(self, row: dict[str, Any], snapshot: Snapshot) -> dict[str, Any]:
        """Returns what is logged for a row. Its tables are saved as files instead."""
        content = {**row["values"], _STEP: row["step"]}
        for name in filter(snapshot.files.__contains__, row["files"]):
            if name.endswith(".png"):
                content[name.split("/", 2)[2].removesuffix(".png")] = self._wandb.Image(str(snapshot.files[name]))
            else:
                self._run.save(snapshot.files[name], base_path=self._folder.path, policy="now", glob=False)
        return content


def _supersede(run: Any, metrics: Iterable[str] = ()) -> None:
    """Takes a run's scores out of W&B's table, which shows the summary. Its curves cannot be taken back."""
    run.tags = sorted({*run.tags, _SUPERSEDED})
    for key in {*metrics, *run.summary.keys()}:  # Offline, the summary starts empty.
        if not key.startswith("_"):
            del run.summary[key]
    run.summary["status"] = _SUPERSEDED
    run.finish()


def _read(file: Path) -> _Ledger | None:
    with contextlib.suppress(FileNotFoundError, RunError):
        return _Ledger(**atomic.read_json(file))
    return None


def _value(text: str) -> Any:
    value = plain(text)
    return value if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)) else text
