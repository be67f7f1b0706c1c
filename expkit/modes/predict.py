"""`--mode=predict`: applies a checkpoint to files."""

import logging

from expkit import prediction
from expkit.config.spec import Spec
from expkit.export import trained
from expkit.modes.export import needs_own_config
from expkit.runs import checkpoints
from expkit.runs.directory import RunDirectory
from expkit.runs.files import Files
from expkit.runs.options import Options
from expkit.runs.record import Record
from expkit.runs.results import Result
from expkit.session.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def predict(options: Options, spec: Spec, run: RunDirectory) -> Result:
    """Writes a checkpoint's predictions for --input to --output."""
    assert options.input and options.output
    prediction.check_paths(options.input, options.output)
    choice = options.checkpoint or "latest"
    checkpoint, record = Checkpoint.read(checkpoints.find(run, choice), groups=()), Record.read(run)
    if not options.allow_changes:
        Files(spec).require_unchanged(checkpoint.training(record).inputs)
    has_changed = needs_own_config(spec, checkpoint, record)
    model = trained.restore(run, choice, None if has_changed else spec.text(defaults=True))
    examples = prediction.predict(model, options.input, options.output, spec.root().eval_batch_size, spec.settings)
    log.info("Wrote %s.", options.output.absolute())
    return {"global_step": model.step, "examples": examples}
