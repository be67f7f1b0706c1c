"""`--mode=export`: writes a SavedModel from a checkpoint."""

from expkit.commands.request import Request
from expkit.config.spec import Spec
from expkit.runs import checkpoints, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.results import Result
from expkit.session.checkpoint import WEIGHTS, Checkpoint
from expkit.session.session import Session


def export(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Exports a checkpoint to export/saved_model."""
    checkpoint = Checkpoint.read(checkpoints.find(run, request.checkpoint or "latest"), WEIGHTS)
    provenance.edits(run, spec.modules)
    session = Session.restored(spec, checkpoint, on_cpu=True)
    with run.lock("export"):
        session.exporter.write(run.saved_model, checkpoint.step)
    return {"global_step": checkpoint.step}
