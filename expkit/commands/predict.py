"""`--mode=predict`: applies a checkpoint to files."""

import logging

from expkit.commands.export import needs_own_config
from expkit.commands.request import Request
from expkit.config.spec import Spec
from expkit.export import trained
from expkit.runs import checkpoints
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.results import Result
from expkit.session.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def predict(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Writes a checkpoint's predictions for --input to --output."""
    from expkit.export import prediction

    assert request.input and request.output
    prediction.check_paths(request.input, request.output)
    choice = request.checkpoint or "latest"
    has_changed = needs_own_config(spec, Checkpoint.read(checkpoints.find(run, choice), groups=()), Record.read(run))
    model = trained.restore(run, choice, None if has_changed else spec.text(defaults=True))
    examples = prediction.predict(model, request.input, request.output, spec.root().eval_batch_size)
    log.info("Wrote %s.", request.output.absolute())
    return {"global_step": model.step, "examples": examples}
