"""MLflow. The server is asked what it has, so nothing is sent twice, even from another machine."""

import contextlib
import itertools
import os
import re
import time
from pathlib import PurePosixPath
from typing import Any

from expkit.runs.directory import RunDirectory
from expkit.tracking.snapshot import Snapshot

_STATUSES = {"running": "RUNNING", "completed": "FINISHED", "failed": "FAILED"}
_MOST_METRICS, _MOST_PARAMETERS, _LONGEST_VALUE = 1000, 100, 6000


class Mlflow:
    def __init__(self, folder: RunDirectory, uri: str | None, experiment: str | None) -> None:
        # The uploader tries again by itself. MLflow's own retries would last for minutes.
        for name, value in {
            "HTTP_REQUEST_MAX_RETRIES": "0",
            "HTTP_REQUEST_TIMEOUT": "20",
            "DISABLE_TELEMETRY": "true",
        }.items():
            os.environ.setdefault(f"MLFLOW_{name}", value)
        import mlflow

        self._mlflow, self._uri, self._experiment = mlflow, uri, experiment
        self._open: tuple[str, str] | None = None
        self._points: set[tuple[str, int]] = set()
        self._files: set[str] = set()
        self._status = ""

    def send(self, snapshot: Snapshot) -> None:
        client, opened, self._open = self._mlflow.MlflowClient(self._uri), self._open, None
        run = opened[1] if opened and opened[0] == snapshot.id else self._find(client, snapshot)
        now, entities = int(1000 * time.time()), self._mlflow.entities
        points = {(_key(metric), step): value for (metric, step), value in snapshot.points.items()}
        new = [entities.Metric(key[0], value, now, key[1]) for key, value in points.items() if key not in self._points]
        for first in range(0, len(new), _MOST_METRICS):
            client.log_batch(run, metrics=new[first : first + _MOST_METRICS])
        self._points |= points.keys()
        for name in sorted(snapshot.files.keys() - self._files):
            client.log_artifact(run, str(snapshot.files[name]), str(PurePosixPath(name).parent))
            self._files.add(name)
        if (status := _STATUSES.get(snapshot.status, "KILLED")) != self._status:
            (client.update_run if status == "RUNNING" else client.set_terminated)(run, status)
        self._open, self._status = (snapshot.id, run), status  # After an error, the server is asked again.

    def close(self) -> None:
        return

    def _find(self, client: Any, snapshot: Snapshot) -> str:
        """Returns the id of the tracked run, which it creates if need be, and notes what that has."""
        name = self._experiment or snapshot.group or "expkit"
        if not client.get_experiment_by_name(name):
            with contextlib.suppress(self._mlflow.MlflowException):  # Another trial may just have made it.
                client.create_experiment(name)
        experiment = client.get_experiment_by_name(name).experiment_id
        run = None
        for other in client.search_runs([experiment], f"tags.`expkit.run_id` = '{snapshot.run_id}'"):
            if is_current := other.data.tags.get("expkit.id") == snapshot.id:
                run = other
            client.set_tag(other.info.run_id, "expkit.superseded", str(not is_current).lower())
        tags = {
            "id": snapshot.id,
            "run_id": snapshot.run_id,
            "study": snapshot.group,
            "stage": snapshot.stage,
            "superseded": "false",
        }
        run = run or client.create_run(
            experiment, tags={f"expkit.{k}": v for k, v in tags.items() if v}, run_name=snapshot.name
        )
        own = run.info.run_id
        settings = {_key(key): text[:_LONGEST_VALUE] for key, text in snapshot.settings.items()}
        new = (self._mlflow.entities.Param(*item) for item in settings.items() if item[0] not in run.data.params)
        while batch := list(itertools.islice(new, _MOST_PARAMETERS)):
            client.log_batch(own, params=batch)
        self._points = {(key, old.step) for key in run.data.metrics for old in client.get_metric_history(own, key)}
        self._files, self._status = set(), ""  # A file that is sent again replaces itself.
        return own


def _key(name: str) -> str:
    """MLflow takes few signs in a name, and reads it as a path. The others are spelt as their codes."""
    spelt = re.sub(r"[^\w\-. /:]|(?<![^/])[./]|/$", lambda found: f"_{ord(found[0]):x}_", name)
    return spelt[:250]
