"""The uploader: python -m expkit.tracking TRACKER DESTINATION RUN_DIR

It sends what is new every few seconds, and a last time when its standard input closes. That also happens when the
trainer is killed. While the tracker cannot be reached, a file gives the reason, and the trainer does not wait.
DESTINATION names that file, and the lock that uploaders to the same place share. The tracker's options may hold a
password, and any user can read a command line, so they come as JSON in the variable EXPKIT_SECRET_TRACKER.
"""

import json
import os
import select
import sys
import time
import traceback
from collections.abc import Callable

from expkit import redaction
from expkit.runs.directory import RunDirectory
from expkit.storage import atomic, locks
from expkit.tracking import snapshot
from expkit.tracking.to_mlflow import Mlflow
from expkit.tracking.to_wandb import Wandb

_TRACKERS: dict[str, Callable[..., snapshot.Tracker]] = {"mlflow": Mlflow, "wandb": Wandb}
_PAUSE, _LAST_WAIT_FOR_LOCK = 10, 20
_PAUSES_BEFORE_LAST_TRIES = (0, 1, 3)


def main(name: str, destination: str, path: str) -> int:
    os.nice(10)
    folder = RunDirectory(path)
    options = json.loads(os.environ.pop("EXPKIT_SECRET_TRACKER"))
    lock, tracker = folder.lock(destination), _TRACKERS[name](folder, **options)

    def upload(wait_for_lock: float, is_last: bool = False) -> bool:
        """Returns False if it failed, or if the run still has a trainer."""
        current = None
        try:
            if not lock.is_locked:
                lock.acquire(timeout=wait_for_lock)
            if current := snapshot.take(folder):
                tracker.send(current)
            if is_last:
                tracker.close()
            folder.tracker_fault(destination).unlink(missing_ok=True)
        except locks.Busy:
            pass  # The uploader of a trainer or a watcher is at work, and reads the same directory.
        except Exception as error:
            print(redaction.redact("".join(traceback.format_exception(error, limit=-1, chain=False))), flush=True)
            if folder.exists():
                reason = redaction.redact(str(error)).strip()[:300]
                atomic.write_text(folder.tracker_fault(destination), reason or type(error).__name__)
            return False
        return not (current and current.status == "running")

    while not select.select([sys.stdin], [], [], _PAUSE)[0]:
        upload(wait_for_lock=0)
    # A killed trainer's pipe can close a moment before its lock is freed, and no later upload corrects the last one.
    for pause in _PAUSES_BEFORE_LAST_TRIES:
        time.sleep(pause)
        if upload(_LAST_WAIT_FOR_LOCK, is_last=True):
            break
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
