"""`--mode=predict` on a sweep with folds."""

import logging

from expkit.commands.request import Request
from expkit.errors import UsageError
from expkit.export import trained
from expkit.runs import continuing
from expkit.runs.record import Record
from expkit.runs.results import Result
from expkit.runs.sweep import FOLD
from expkit.studies import scores
from expkit.studies.ledger import Ledger
from expkit.studies.trials import Trial, name_of

log = logging.getLogger(__name__)


def predict(request: Request, ledger: Ledger, trials: dict[str, Trial]) -> Result:
    """Averages the models of all folds and seeds of the best setting, among `trials` or else among those on record."""
    from expkit import prediction

    swept = {name: trial.settings for name, trial in trials.items()}
    swept = swept or {
        e.name: e.settings for e in ledger.record.current() if not (ledger.record.is_search and e.outcome)
    }
    if not (swept and all(FOLD in values for values in swept.values())):
        raise UsageError(
            "--mode=predict takes one run, or a sweep with folds. Name a trial's directory with --run_dir."
        )
    if request.bindings and not request.gin_files:
        raise UsageError("An ensemble predicts with each run's own config, so it takes no --gin_bindings.")
    assert request.input and request.output
    prediction.check_paths(request.input, request.output)
    for name in swept:
        run = ledger.run(name)
        if not run.exists() or (record := Record.read(run)).status != "completed":
            raise UsageError(f"The trial {name} is not finished, so the ensemble would be incomplete. Train it first.")
        if name in trials and (changes := continuing.training_changes(record, trials[name].spec)):
            raise UsageError(f"The trial {name} was trained with other settings ({changes[0]}). Train it first.")
    settings = scores.settings(swept)
    if len(settings) > 1 and not ledger.record.metric:
        raise UsageError("This sweep has several settings. Train it with sweep.metric to rank them.")
    names = scores.best(ledger.folder, ledger.record, settings.values()) if len(settings) > 1 else list(swept)
    if not names:
        raise UsageError(f"No setting has a finite {ledger.record.metric}, so none is the best.")
    setting = name_of(dict(next(key for key, own in settings.items() if own == names)))
    log.info("Averaging the %d runs of the setting %s.", len(names), setting)
    model = trained.Ensemble.of([trained.load(ledger.run(name).path, request.checkpoint or "latest") for name in names])
    batch_size = int(record.settings["Experiment.eval_batch_size"]["value"])
    examples = prediction.predict(model, request.input, request.output, batch_size)
    log.info("Wrote %s.", request.output.absolute())
    return {"models": len(names), "examples": examples}
