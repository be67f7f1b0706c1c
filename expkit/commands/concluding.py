"""What a sweep or study prints and writes once no run can start any more."""

from expkit import report
from expkit.errors import RunError
from expkit.runs import leaks
from expkit.runs.results import Result
from expkit.runtime import console
from expkit.studies import hparams, scores, summary
from expkit.studies.planner import Planner


def conclude(planner: Planner) -> Result:
    """Returns the results as `<trial>/<key>`, in a study with `<stage>/` before that. Raises if a run has failed."""
    if not planner.record:
        (stage,) = planner.stages
        return stage.ledger.conclude(
            list(stage.ledger.record.trials) if stage.space else [n.trial.name for n in stage.nodes]
        )
    nodes = planner.nodes
    results = {node.name: node.stage.ledger.result(node.trial.name) for node in nodes if node.is_done}
    files = {"study": str(planner.folder)}
    for stage in planner.stages:
        if tables := stage.ledger.join_folds():
            files[f"{stage.name}'s folds"] = str(tables[0].parent.parent)
    if nodes:
        hparams.describe_all(planner.folder, [stage.ledger.folder for stage in planner.stages], results.values())
        files["report"] = str(report.refresh(planner.folder.path))
    doubts = dict.fromkeys(doubt for stage in planner.stages for doubt in stage.ledger.doubts)
    unverified = "".join(f"\n  Not verified: {doubt}" for doubt in doubts)
    notes = dict.fromkeys((node.stage.name, note) for node in nodes for note in leaks.notes(results.get(node.name, {})))
    unverified += "".join(f"\n  Note: {stage}: {note}" for stage, note in notes)
    console.show(f"\n{summary.text(planner.stages, results)}{unverified}\n\nFiles\n{console.columns(files)}")

    if failures := {f"{s.name}/{name}": why for s in planner.stages for name, why in s.ledger.failures.items()}:
        blocked = sum(not node.is_done and node.name not in failures for node in nodes)
        waiting = [f"{blocked} run(s)"] if blocked else []
        waiting += [f"the stage {stage.name}" for stage in planner.stages if not stage.is_planned]
        consequence = f", so {' and '.join(waiting)} could not start" if waiting else ""
        listed = "".join(f"\n  {name}: {why}" for name, why in failures.items())
        raise RunError(f"{len(failures)} run(s) failed{consequence}:{listed}")
    for stage in planner.stages:
        metric, scored = stage.ledger.record.metric, [results[node.name] for node in stage.nodes]
        if metric and any(len(result) > 1 for result in scored):
            scores.mean(stage.ledger.folder, [stage.nodes[0].trial.name], metric)  # Raises if there is no such metric.
    return {f"{name}/{key}": value for name, result in results.items() for key, value in result.items()}
