"""Weights & Biases. An offline run cannot be asked what it has, so the run directory notes what was sent."""

import collections
import contextlib
import json
import math
from typing import Any

from expkit.errors import RunError
from expkit.report.paper.keys import plain
from expkit.runs.directory import RunDirectory
from expkit.storage import atomic
from expkit.tracking.snapshot import Snapshot

# W&B's own step must rise, and a checkpoint may be evaluated after later steps have been logged.
_STEP = "global_step"


class Wandb:
    def __init__(self, folder: RunDirectory, project: str, entity: str | None, mode: str | None) -> None:
        import wandb

        self._wandb: Any = wandb
        self._folder, self._options = folder, {"project": project, "entity": entity, "mode": mode}
        self._run: Any = None
        self._status = ""

    def send(self, snapshot: Snapshot) -> None:
        ledger = self._folder.internal / f"wandb-{snapshot.id}.json"
        sent: dict[str, Any] = {"options": self._options, "points": {}, "files": [], "status": ""}
        with contextlib.suppress(OSError, RunError):
            sent = stored if (stored := atomic.read_json(ledger))["options"] == self._options else sent
        known = {(metric, step) for metric, steps in sent["points"].items() for step in steps}
        rows: dict[int, dict[str, Any]] = collections.defaultdict(dict)
        for (metric, step), value in snapshot.points.items():
            if (metric, step) not in known:
                rows[step][metric] = value
                sent["points"].setdefault(metric, []).append(step)
        files = sorted(snapshot.files.keys() - sent["files"])
        if not (rows or files or sent["status"] != snapshot.status):
            return
        run = self._opened(snapshot)
        for name in files:
            _, step, key = name.split("/", 2)
            if name.endswith(".png"):
                rows[int(step.removeprefix("step-"))][key.removesuffix(".png")] = self._wandb.Image(
                    str(snapshot.files[name])
                )
            else:
                run.save(snapshot.files[name], base_path=self._folder.path, policy="now", glob=False)
        for step in sorted(rows):
            run.log({**rows[step], _STEP: step})
        run.summary["status"] = self._status = snapshot.status
        atomic.write_text(ledger, json.dumps(sent | {"files": [*sent["files"], *files], "status": snapshot.status}))

    def close(self) -> None:
        if self._run:
            self._run.finish(exit_code=int(self._status == "failed"))
        self._run = None

    def _opened(self, snapshot: Snapshot) -> Any:
        if not self._run or self._run.id != snapshot.id:
            self.close()
            # What this process prints and uses says nothing about the training.
            quiet = self._wandb.Settings(
                console="off", silent=True, x_disable_stats=True, x_disable_meta=True, disable_git=True, init_timeout=20
            )
            self._run = self._wandb.init(
                id=snapshot.id,
                resume="allow",
                name=snapshot.name,
                group=snapshot.group,
                job_type=snapshot.stage,
                config={key: _value(text) for key, text in snapshot.settings.items()},
                dir=self._folder.internal,
                settings=quiet,
                **self._options,
            )
            self._run.define_metric("*", step_metric=_STEP)
        return self._run


def _value(text: str) -> Any:
    value = plain(text)
    return value if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)) else text
