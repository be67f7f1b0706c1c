"""The job of an experiment: one of the modes, applied to one run. Only its methods load TensorFlow."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence

from expkit import registry
from expkit.config import gin_state, reads, settings, spec
from expkit.config.spec import Spec
from expkit.config.statements import Source
from expkit.engines import processes
from expkit.errors import RunError
from expkit.evaluation.polling import Poller
from expkit.jobs.job import Data, Job
from expkit.modes import summary
from expkit.runs import naming, origin
from expkit.runs.directory import EARLY, RunDirectory
from expkit.runs.options import Options
from expkit.runs.record import DividedBy, Record
from expkit.runs.results import Result
from expkit.runtime import console, signals, startup

log = logging.getLogger(__name__)


class ExperimentJob(Job):
    """Trains, evaluates or exports."""

    @classmethod
    def root(cls) -> registry.Component:
        startup.begin_run()
        return registry.components()["Experiment"]

    @classmethod
    def data_of(cls, specs: Sequence[Spec], divided_by: DividedBy, known: dict[str, Data]) -> list[Data]:
        keys = [f"{divided_by} {_data_key(checked)}" for checked in specs]
        if new := {key: checked for key, checked in zip(keys, specs, strict=True) if key not in known}:
            # Opening data can start TensorFlow's runtime, after which this process could not fork its jobs.
            sources = [checked.frozen() for checked in new.values()]
            found = processes.call(_describe_data, sources, divided_by, failure="The data could not be checked.")
            known.update(zip(new, found, strict=True))
        return [known[key] for key in keys]

    @classmethod
    def check(cls, spec: Spec) -> None:
        from expkit.modes import allocation

        allocation.check(spec)

    @classmethod
    def process_key_of(cls, spec: Spec) -> str | None:
        """Only expkit's own components are known to keep no state in a process. Its devices are set up only once."""
        modules = [*(part.module for part in spec.components), *(module.name for module in spec.modules)]
        launchers = spec.launchers.keys() - {"dask"}
        if launchers or any(name.partition(".")[0] != "expkit" for name in modules):
            return None
        keys = spec.keys_behind("strategy", "deterministic_ops", "tensor_float_32", "patches")
        return repr([(key, spec.settings[key]["value"]) for key in sorted(keys)])

    def run(self) -> Result:
        if self.options.watches:
            return watch(self.options, self.source, self.directory, has_own_config=not self.config)
        with loaded(self.source()) as checked:
            result = carry_out(self.options, checked, locate(self.directory, checked))
        if result and self.options.trains:
            self._require_planned_data()
            if self.fold is not None and Record.read(self.directory).status == "completed":
                from expkit.modes import held_out

                with gin_state.suspended(), console.muted():
                    folds = int(checked.settings["dataset.cross_validation.folds"]["value"])
                    held_out.predict(self.directory, self.fold, folds)
        return result

    def _require_planned_data(self) -> None:
        used = Record.read(self.directory).training.inputs
        used = {key: entry for key, entry in used.items() if origin.is_data(key)}
        if changes := origin.differences(origin.for_training(self.data), used):
            raise RunError(
                f"The data changed after this run was planned ({changes[0]}). Run the same command again. If your "
                "data set draws random numbers, give it a fixed seed."
            )


@contextlib.contextmanager
def loaded(source: Source) -> Iterator[Spec]:
    """Loads TensorFlow, imports the config's modules and checks it."""
    root = ExperimentJob.root()
    signals.check()
    with reads.recording(), spec.load(source, root) as checked:
        yield checked


def locate(run: RunDirectory | None, checked: Spec) -> RunDirectory:
    """Returns `run`, or else the config's default directory."""
    run = run or naming.default_directory(checked)
    log.info("Run directory: %s", run)
    return run


def carry_out(options: Options, checked: Spec, run: RunDirectory) -> Result:
    """Trains, evaluates, exports or predicts in this process, and prints the result."""
    from expkit.modes import evaluate, export, predict, train

    if options.checkpoint or not options.trains:
        naming.require_run(checked, run)
    others = {"export": export.export, "predict": predict.predict}
    mode = train.train if options.trains else others.get(options.mode, evaluate.evaluate)
    return summary.show(mode(options, checked, run), run)


def watch(options: Options, read: Callable[[], Source], run: RunDirectory | None, has_own_config: bool) -> Result:
    """Evaluates each checkpoint. It waits for a trainer to begin, and reads the config again if the run changes."""
    while True:
        if run and has_own_config:
            _await_trainer(options, run)
        with loaded(read()) as checked:
            from expkit.evaluation import watcher

            directory = locate(run, checked)
            _await_trainer(options, directory, checked)
            with contextlib.suppress(watcher.Reconfigured):
                return carry_out(options, checked, directory)
            log.info("The run has changed its settings, code or data, so the watcher reads them again.")


def _await_trainer(options: Options, run: RunDirectory, checked: Spec | None = None) -> None:
    if run.exists():
        return
    near = naming.near_matches(checked, run) if checked else ""
    log.info("There is no run at %s yet.%s", run, near)
    run.adopt()
    poller = Poller(run, options.eval_timeout)
    run.watch(EARLY)
    try:
        while not run.exists():
            poller.wait("the trainer to begin", f"There is no run to evaluate.{near}")
    except BaseException:
        run.unwatch(EARLY)
        run.discard_if_unused()
        raise


def _data_key(checked: Spec) -> str:
    """Equal for configs with the same data. A user's own data set may draw from the global generators."""
    keys = checked.keys_behind("train_data", "eval_data", "reference_data")
    values = repr([(key, checked.settings[key]["value"]) for key in sorted(keys)])
    own = {part.selector for part in checked.components if not part.module.startswith("expkit")}
    if own & settings.selectors_in(values):
        return repr([values, checked.settings["Experiment.seed"]["value"], checked.code.digests])
    return values


def _describe_data(sources: list[Source], divided_by: DividedBy) -> list[Data]:
    startup.load()
    from expkit.data import splits
    from expkit.session.sources import Sources

    splits.follow(divided_by)
    found = []
    with console.muted():
        for source in sources:
            with spec.load(source, ExperimentJob.root()) as checked:
                found.append(Data(*Sources(checked.root()).readable_inputs()))
    return found
