"""`--mode=accept`: keeps runs across an edit that the user calls harmless."""

import logging
from collections.abc import Callable, Mapping, Sequence

from expkit.config.settings import Change
from expkit.errors import UsageError
from expkit.runs import accepting
from expkit.runs.results import Result
from expkit.runtime import console
from expkit.studies.plan import Plan

log = logging.getLogger(__name__)


def of_plan(plan: Callable[[], Plan]) -> Result:
    """Plans again after each round, since a stage may be known only once its parents are current."""
    accepted: dict[str, list[Change]] = {}
    seen: set[str] = set()
    while nodes := [n for n in plan().nodes if n.run.exists() and not n.is_done and n.name not in seen]:
        for node in nodes:
            seen.add(node.name)
            try:
                accepted[node.name] = accepting.accept(node.run, node.trial.spec, node.trial.data.inputs)
            except UsageError as error:
                log.warning("%s will still run again. %s", node.name, error)
    return show(accepted)


def show(accepted: Mapping[str, Sequence[Change]]) -> Result:
    """Prints the edits that each run has accepted, and returns the number of such `runs`."""
    rows = {name: "; ".join(map(str, edits)) for name, edits in accepted.items() if edits}
    ending = f"{len(rows)} run(s) now count as current under both versions."
    console.show(f"{console.columns(rows)}\n{ending}" if rows else "There is no edit to accept.")
    return {"runs": len(rows)}
