"""MLflow. The server is asked what it has, so nothing is sent twice, even from another machine."""

import dataclasses
import hashlib
import itertools
import os
import re
import time
import urllib.parse
from pathlib import PurePosixPath
from typing import Any

from expkit.runs.directory import RunDirectory
from expkit.tracking.snapshot import Snapshot

_STATUSES = {"running": "RUNNING", "paused": "SCHEDULED", "completed": "FINISHED", "failed": "FAILED"}
_MOST_METRICS, _MOST_PARAMETERS, _LONGEST_KEY, _LONGEST_VALUE = 1000, 100, 250, 6000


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

        self._mlflow, self._experiment = mlflow, experiment
        self._uri = _without_login(uri or os.environ["MLFLOW_TRACKING_URI"])
        self._open: tuple[str, str] | None = None
        self._points: dict[tuple[str, int], float] = {}
        self._files: set[str] = set()
        self._status = ""

    def send(self, snapshot: Snapshot) -> None:
        client, opened, self._open = self._mlflow.MlflowClient(self._uri), self._open, None
        points = {(_key(metric), step): value for (metric, step), value in snapshot.points.items()}
        snapshot = dataclasses.replace(snapshot, points=points)
        is_current = opened and opened[0] == snapshot.id and not snapshot.contradicts(self._points)
        run = opened[1] if opened and is_current else self._find(client, snapshot)
        now, entities = int(1000 * time.time()), self._mlflow.entities
        new = [entities.Metric(key[0], value, now, key[1]) for key, value in points.items() if key not in self._points]
        for first in range(0, len(new), _MOST_METRICS):
            client.log_batch(run, metrics=new[first : first + _MOST_METRICS])
        self._points |= points
        for name in sorted(snapshot.files.keys() - self._files):
            client.log_artifact(run, str(snapshot.files[name]), str(PurePosixPath(name).parent))
            self._files.add(name)
        if (status := _STATUSES.get(snapshot.status, "KILLED")) != self._status:
            (client.update_run if status in ("RUNNING", "SCHEDULED") else client.set_terminated)(run, status)
        self._open, self._status = (snapshot.id, run), status  # After an error, the server is asked again.

    def close(self) -> None:
        return

    def _find(self, client: Any, snapshot: Snapshot) -> str:
        """Returns the id of the tracked run, which it creates if need be, and notes what that has."""
        experiment, run, self._points = self._experiment_id(client, snapshot), None, {}
        for run_id in dict.fromkeys([snapshot.run_id, *snapshot.former]):
            for other in client.search_runs([experiment], f"tags.`expkit.run_id` = '{run_id}'"):
                own, labels = other.info.run_id, other.data.tags
                if not snapshot.replaces(run_id, labels.get("expkit.directory", "")):
                    continue
                if not run and labels.get("expkit.id") == snapshot.id:
                    histories = (client.get_metric_history(own, key) for key in other.data.metrics)
                    held = {(old.key, old.step): old.value for history in histories for old in history}
                    if not snapshot.contradicts(held):
                        run, self._points = other, held
                        continue
                client.set_tag(own, "expkit.superseded", "true")
                client.delete_run(own)  # That only moves it to the view of deleted runs, where it can be restored.
        tags = {
            "id": snapshot.id,
            "run_id": snapshot.run_id,
            "directory": str(snapshot.folder),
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
        self._files, self._status = set(), ""  # A file that is sent again replaces itself.
        return own

    def _experiment_id(self, client: Any, snapshot: Snapshot) -> str:
        """A deleted experiment takes no runs but keeps its name, so the next one gets a number."""
        plain = self._experiment or snapshot.group or "expkit"
        for name in itertools.chain([plain], (f"{plain}-{number}" for number in itertools.count(2))):
            if not (found := client.get_experiment_by_name(name)):
                try:
                    return client.create_experiment(name)
                except self._mlflow.MlflowException:
                    if not (found := client.get_experiment_by_name(name)):  # Another trial may just have made it.
                        raise
            if found.lifecycle_stage == "active":
                break
        return found.experiment_id


def _without_login(uri: str) -> str:
    """Moves a server's user and password to MLflow's variables, since it quotes its URL in errors and warnings."""
    url = urllib.parse.urlsplit(uri)
    if url.scheme in ("http", "https") and url.username and url.password:
        os.environ["MLFLOW_TRACKING_USERNAME"] = urllib.parse.unquote(url.username)
        os.environ["MLFLOW_TRACKING_PASSWORD"] = urllib.parse.unquote(url.password)
        os.environ["MLFLOW_TRACKING_URI"] = uri = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
    return uri


def _key(name: str) -> str:
    """MLflow takes few signs in a name, and reads it as a path. The others are spelt as their codes."""
    spelt = re.sub(r"[^\w\-. /:]|(?<![^/])[./]|/$", lambda found: f"_{ord(found[0]):x}_", name)
    if len(spelt) <= _LONGEST_KEY:
        return spelt
    digest = hashlib.sha256(spelt.encode()).hexdigest()[:8]  # Two long names may differ only at their ends.
    return f"{spelt[: _LONGEST_KEY - len(digest) - 1]}-{digest}"
