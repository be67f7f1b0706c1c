"""`--mode=train` and `--mode=train_then_eval`, in this process or through a launcher."""

import logging

from expkit.commands.request import Request
from expkit.config.spec import Spec
from expkit.errors import UsageError
from expkit.launch.job import Job
from expkit.modes import allocation
from expkit.runs import continuing, origin, provenance
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import Mirror
from expkit.runs.record import Record
from expkit.runs.results import Outcome, Result, Results
from expkit.studies import data_check

log = logging.getLogger(__name__)


def launch(request: Request, spec: Spec, run: RunDirectory) -> Result:
    """Hands training to the config's launcher, once it is clear that the job will not be refused."""
    if len(spec.launchers) > 1:
        raise UsageError(f"Choose one of {' and '.join(factory.name for factory in spec.launchers)}.")
    launcher = spec.launchers[0]()
    allocation.check(spec)
    with run.training():
        (data,) = data_check.of_finished([(run, spec)], request)
        is_finished = continuing.is_finished(run, spec, request, data.inputs)
        if request.restart:  # Here, so that a job that is requeued does not start again.
            continuing.restart(run, Mirror.of(spec, run))
        job = None if is_finished else Job.freeze(request, spec, run)
    if not job:
        log.info("This run is complete, so there is nothing to launch.")
        provenance.edits(run, spec.modules)
        continuing.follow_move(run, spec)
    elif not launcher.launch(job):
        return {}
    record, results = Record.read(run), Results(run)
    doubts = [*origin.doubts(results, record.step, record), *(() if job else data.doubts)]
    return Outcome(origin.result_of(results, record) or {"global_step": record.step}, doubts=doubts)
