"""The uploader: python -m expkit.tracking TRACKER DESTINATION RUN_DIR OPTIONS

It sends what is new every few seconds, and a last time when its standard input closes. That also happens when the
trainer is killed. While the tracker cannot be reached, a file gives the reason, and the trainer does not wait.
DESTINATION names that file, and the lock that uploaders to the same place share.
"""

import json
import os
import select
import sys
import traceback
from collections.abc import Callable

from expkit.runs.directory import RunDirectory
from expkit.storage import atomic, locks
from expkit.tracking import snapshot
from expkit.tracking.to_mlflow import Mlflow
from expkit.tracking.to_wandb import Wandb

_TRACKERS: dict[str, Callable[..., snapshot.Tracker]] = {"mlflow": Mlflow, "wandb": Wandb}
_PAUSE, _LAST_WAIT_FOR_LOCK = 10, 20


def main(name: str, destination: str, path: str, options: str) -> int:
    os.nice(10)
    folder, is_last = RunDirectory(path), False
    lock, tracker = folder.lock(destination), _TRACKERS[name](folder, **json.loads(options))
    while not is_last:
        is_last = bool(select.select([sys.stdin], [], [], _PAUSE)[0])
        try:
            if not lock.is_locked:
                lock.acquire(timeout=_LAST_WAIT_FOR_LOCK if is_last else 0)
            if current := snapshot.take(folder):
                tracker.send(current)
            folder.tracker_fault(destination).unlink(missing_ok=True)
        except locks.Busy:
            pass  # The uploader of a trainer or a watcher is at work, and reads the same directory.
        except Exception as error:
            traceback.print_exception(error, limit=-1, chain=False)
            if folder.exists():
                atomic.write_text(folder.tracker_fault(destination), str(error).strip()[:300] or type(error).__name__)
    tracker.close()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
