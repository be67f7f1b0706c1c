"""Hands a plan to Slurm, as job arrays with dependencies."""

import logging
from collections.abc import Callable
from typing import Any

from expkit.launch.slurm import Slurm
from expkit.studies import queue
from expkit.studies.planner import Planner
from expkit.studies.stage import Node

log = logging.getLogger(__name__)


def submit(planner: Planner, at_once: int | None, follow_up: Callable[[list[Node]], Any] | None) -> bool:
    """Submits every run that is to do and can be reached, and returns whether there was one.

    Args:
        follow_up: Is given those runs, and returns a job to run when all of them have ended, in whatever way.
    """
    ids: dict[Node, str] = {}
    tag = {"comment": queue.tag(planner.folder)} if follow_up else {}
    for stage in planner.stages:
        # The jobs of an array share their resources and their dependencies.
        arrays: dict[tuple[str, str], tuple[Slurm, list[Node]]] = {}
        for node in stage.nodes:
            if not (node.is_done or node.is_tried) and all(parent.is_done or parent in ids for parent in node.parents):
                slurm = node.trial.spec.launchers[0]()
                after = ":".join(ids[parent] for parent in node.parents if parent in ids)
                arrays.setdefault((repr(slurm), after), (slurm, []))[1].append(node)
        for (_, after), (slurm, nodes) in arrays.items():
            # Without the second, the children of a failed run would stay in the queue for ever.
            waits = {"dependency": f"afterok:{after}", "kill-on-invalid-dep": "yes"} if after else {}
            jobs = [node.job for node in nodes if node.job]
            submitted = slurm.with_options(**tag, **waits).launch_array(jobs, stage.ledger.folder, at_once)
            for node, job in zip(nodes, submitted or (), strict=False):
                ids[node] = stage.ledger.record.trials[node.trial.name].job = job
        stage.ledger.save()
    if ids and follow_up:
        trainers = list(dict.fromkeys(job.partition("_")[0] for job in ids.values()))
        last = slurm.beside(**tag, dependency=f"afterany:{':'.join(trainers)}")
        every = [*last.launch_array([follow_up(list(ids))], planner.folder, None), *trainers]
        log.info(
            "The last job submits what depends on results, and concludes. Stop all with: scancel %s", " ".join(every)
        )
    return bool(ids)
