"""Actions that copy a run to MLflow or to Weights & Biases. The uploader in `expkit.tracking` does the work."""

import contextlib
import hashlib
import importlib.util
import json
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from expkit import redaction
from expkit.actions.action import Action, Control
from expkit.errors import Preempted, UsageError, needs_extra
from expkit.parameters import NonNegativeFloat
from expkit.registry import register
from expkit.runs.directory import RunDirectory
from expkit.runtime import signals

log = logging.getLogger(__name__)


class _Tracker(Action):
    def __init__(self, name: str, patience: float, **options: str | None) -> None:
        if not importlib.util.find_spec(name):  # Importing it would take seconds.
            raise UsageError(needs_extra(name, f"action.{name}"))
        self._name, self._patience, self._options = name, patience, options
        # An earlier command's uploader may still be trying another server. Its lock and its faults are not ours.
        variables = ("MLFLOW_TRACKING_URI", "WANDB_MODE", "WANDB_ENTITY", "WANDB_BASE_URL")
        address = repr([redaction.hide_parts(part or "") for part in (*options.values(), *map(os.getenv, variables))])
        self._destination = f"{name}-{hashlib.sha256(address.encode()).hexdigest()[:8]}"

    def __call__(self, results: Mapping[str, float], control: Control) -> None:
        """The uploader reads the run directory, so training never waits for it."""

    @contextlib.contextmanager
    def during(self, run: RunDirectory) -> Iterator[None]:
        run.tracker_fault(self._destination).unlink(missing_ok=True)
        run.logs.mkdir(parents=True, exist_ok=True)
        # Without the working directory on its path, where a folder `wandb` would hide the library.
        command = [sys.executable, "-P", "-m", "expkit.tracking", self._name, self._destination, str(run)]
        paths = [os.getenv("PYTHONPATH"), str(Path(__file__).parents[2])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        environment["EXPKIT_SECRET_TRACKER"] = json.dumps(self._options)
        with self._log(run).open("ab") as output:
            # In a session of its own, so that it outlives a Ctrl-C and sends what is left.
            uploader = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, start_new_session=True
            )
        assert uploader.stdin
        with uploader.stdin:
            yield
        self._await(uploader, run)

    def _await(self, uploader: subprocess.Popen[bytes], run: RunDirectory) -> None:
        """Waits for the last upload, since a scheduler or a container would end the uploader with this process."""
        deadline, fault = time.monotonic() + self._patience, run.tracker_fault(self._destination)
        with contextlib.suppress(Preempted):
            while uploader.poll() is None and not fault.exists() and time.monotonic() < deadline:
                signals.check()
                time.sleep(0.1)
        reason = "its uploader failed" if uploader.poll() else "the upload goes on" if uploader.poll() is None else ""
        with contextlib.suppress(FileNotFoundError):
            reason = fault.read_text("utf-8").rstrip(".")
        if reason:
            advice = f"See {self._log(run)}. `expkit --run_dir={run}` sends what is missing."
            log.warning("%s may not have all of this run: %s. %s", self._name, reason, advice)

    def _log(self, run: RunDirectory) -> Path:
        return run.logs / f"{self._name}.log"


@register("action", "mlflow", operating=True)
class Mlflow(_Tracker):
    """Sends the run's settings, curves, results and pictures to MLflow. It needs the extra `mlflow`.

    Args:
        uri: The tracking server. None is `$MLFLOW_TRACKING_URI`.
        experiment: MLflow's experiment. None is the name of the run's study or sweep, or else 'expkit'.
        patience: The most seconds that a command waits for the last upload, once it has done everything else.
    """

    def __init__(
        self, uri: str | None = None, experiment: str | None = None, patience: NonNegativeFloat = 30.0
    ) -> None:
        if not (uri or os.getenv("MLFLOW_TRACKING_URI")):
            raise UsageError(
                "Set action.mlflow.uri, or MLFLOW_TRACKING_URI, to a server such as 'http://localhost:5000'."
            )
        super().__init__("mlflow", patience, uri=uri, experiment=experiment)


@register("action", "wandb", operating=True)
class Wandb(_Tracker):
    """Sends the run's settings, curves, results and pictures to Weights & Biases. It needs the extra `wandb`.

    Args:
        project: W&B's project. In it, the runs of a study or a sweep form a group.
        entity: The user or team. None is the default of your login.
        mode: 'offline' keeps the data in the run, for `wandb sync`. None is `$WANDB_MODE`, or else 'online'.
        patience: The most seconds that a command waits for the last upload, once it has done everything else.
    """

    def __init__(
        self,
        project: str = "expkit",
        entity: str | None = None,
        mode: Literal["online", "offline"] | None = None,
        patience: NonNegativeFloat = 30.0,
    ) -> None:
        super().__init__("wandb", patience, project=project, entity=entity, mode=mode)
