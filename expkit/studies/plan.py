"""The plan of a sweep or study: its stages and their runs. Making one writes nothing; `record` does."""

import contextlib
import dataclasses
import logging
import shlex
from collections.abc import Callable, Iterator, Sequence

from expkit import redaction
from expkit.config import modules, spec
from expkit.config.statements import StoredCode
from expkit.errors import UsageError
from expkit.jobs import root as job_root
from expkit.jobs.job import Data, Job
from expkit.jobs.plain import PlainJob
from expkit.runs import configs, naming
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import SweepMirror
from expkit.runs.options import Options
from expkit.runs.sweep import StudyRecord, SweepRecord, setting
from expkit.studies import hparams
from expkit.studies.files import Study
from expkit.studies.ledger import Ledger
from expkit.studies.stage import Node, Stage
from expkit.studies.trials import Expander, Trial

log = logging.getLogger(__name__)


class Plan:
    """Plans the stages that do not depend on results to come, and checks the others.

    Args:
        stages: Makes them, parents first, from the options and the directory as it is then.
        command: The flags that name a study's files. A sweep has None, and its one stage is in `folder` itself.
    """

    def __init__(
        self,
        stages: Callable[[Options], list[Stage]],
        options: Options,
        folder: RunDirectory,
        command: Sequence[str] | None,
    ) -> None:
        self._make_stages, self.options, self.folder, self._command = stages, options, folder, command
        self.stages: list[Stage] = []
        self.renew()

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages for node in stage.nodes]

    @property
    def samples(self) -> list[Node]:
        return [node for stage in self.stages for node in stage.samples]

    def spec_of(self, run: RunDirectory) -> spec.Spec:
        """Returns the config of one of its runs."""
        stage = next(stage for stage in self.stages if stage.ledger.folder.path == run.path.parent)
        name = run.path.name
        return next(node.trial.spec for node in stage.nodes if node.trial.name == name)

    def is_final(self, stage: Stage) -> bool:
        """Whether it trains, and no other training builds on it."""
        return stage.has_weights and not any(
            parent is stage for own in self.stages if own.has_weights for _, parent in own.needs
        )

    def renew(self) -> None:
        """Plans against the directory as it is now."""
        self.stages = self._make_stages(self.options)
        for stage in self.stages:
            if stage.awaited():
                stage.check()
            else:
                stage.plan()

    def has_outdated_child(self) -> bool:
        """True if a finished run has a parent whose weights this command has changed."""
        return any(
            node.stage.ledger.has_other_parent(node.trial)
            for node in self.nodes
            if node.is_done and node.stage.has_weights and any(parent.has_run for parent in node.parents)
        )

    def begin(self) -> None:
        """Sets everything aside or fetches it from its mirror, as the options ask, and records the plan."""
        self._record_stages()
        for stage in self.stages:
            stage.ledger.begin()
        if self.options.restart or any(stage.ledger.mirror for stage in self.stages):
            self.options = dataclasses.replace(self.options, restart=False)
            self.renew()
        for stage in self.stages:
            self.record(stage)
            stage.ledger.join_folds()
        self._record_stages()

    def advance(self) -> None:
        """Plans and records each stage whose parents have got far enough."""
        for stage in self.stages:
            if not (stage.is_planned or stage.awaited()):
                stage.plan()
                self.record(stage)
                left = sum(not node.is_done for node in stage.nodes)
                if not stage.search:
                    log.info("%s has %d run(s), of which %d are to run.", stage.name, len(stage.nodes), left)
        self._record_stages()

    def record(self, stage: Stage) -> None:
        """Enters a stage's runs in its ledger, and gives each its job. Any other run of the stage is superseded."""
        ledger, database = stage.ledger, stage.search.database if stage.search else None
        nodes = [*stage.nodes, *stage.dropped]
        new = [node for node in nodes if not node.job]
        # Where there is nothing to choose, each run exports itself, which is quicker than a job of its own.
        exports = self.is_final(stage) and not database and len({setting(n.trial.settings) for n in nodes}) == 1
        for node in new:
            node.job = ledger.freeze(node.trial, exports, draws=len(nodes) == 1 and not database)
            ledger.record.trials[node.trial.name] = dataclasses.replace(ledger.entry(node.trial), search=database)
        for node in (node for node in nodes if node.state in ("failed", "pruned", "unscored")):
            ledger.record.trials[node.trial.name].outcome = node.state
        ledger.supersede_all_but({node.trial.name for node in nodes}, database)
        ledger.save()
        for node in new:
            if node.is_done:
                ledger.follow_move(node.trial)
            if stage.has_weights and not (node.state != "to do" and any(node.run.tensorboard.glob("events.*"))):
                hparams.describe_trial(ledger.folder, ledger.record.trials[node.trial.name], stage.name)

    def _record_stages(self) -> None:
        if self._command is not None:
            unplanned = [stage.name for stage in self.stages if stage.is_partial or not stage.is_closed]
            names = [stage.name for stage in self.stages]
            command = shlex.join(redaction.redact_command(self._command))
            StudyRecord(stages=names, unplanned=unplanned, command=command).write(self.folder)


class Planner:
    """Makes plans from the gin files of a sweep or study, whose modules `imported` has read."""

    def __init__(self, study: Study, expanders: dict[str, Expander]) -> None:
        self.study, self._expanders = study, expanders
        self._known_data: dict[str, Data] = {}

    def default_folder(self) -> RunDirectory:
        if self.study.name:
            return RunDirectory(naming.ROOT / self.study.name)
        return naming.default_directory(self._expanders[""].base(), is_sweep=True)

    def plan(self, options: Options, folder: RunDirectory, uses_mirror: bool = True) -> Plan:
        if options.trains and options.checkpoint and any(file.needs for file in self.study.stages):
            raise UsageError("Runs that others build on cannot go back to a checkpoint. Name one with --run_dir.")
        command = self.study.command if self.study.name else None
        plan = Plan(lambda options: self._stages(options, folder, uses_mirror), options, folder, command)
        self._refuse_idle(plan)
        if lost := [own for node in plan.samples for own in node.trial.spec.secrets if not own.is_shared]:
            raise UsageError(
                f"{lost[0].binding.origin}: other runs have another secret as {lost[0].binding.key}, and one "
                "environment variable cannot give their jobs both. Bind each through a macro with a name of its own."
            )
        return plan

    def frozen(self, plan: Plan) -> Study:
        """Returns the study such that another process imports the code that this one has read."""
        for stage in plan.stages:
            everything, config = stage.expander.with_all_imports(), stage.expander.config
            if everything.code.files and not config.base.code:
                configs.keep_code(everything.code, stage.ledger.folder)
                copy = StoredCode(stage.ledger.folder.code / everything.code.name)
                config.base = dataclasses.replace(config.base, code=copy)
        return self.study

    def _stages(self, options: Options, folder: RunDirectory, uses_mirror: bool) -> list[Stage]:
        ranked = {
            need.stage for file in self.study.stages for need in file.needs if need.takes_best or file.config.is_job
        }
        stages: dict[str, Stage] = {}
        for file in self.study.stages:
            expander, sweep, own = self._expanders[file.name], file.config.sweep, RunDirectory(folder.path / file.name)
            needs_scores = options.trains and (file.name in ranked or sweep.search or sweep.pruning)
            chosen = dataclasses.replace(options, mode="train_then_eval") if needs_scores else options
            mirror = SweepMirror.of(expander.base(), own) if uses_mirror else None
            ledger = Ledger(own, expander.kind, chosen, mirror, self._known_data)
            ledger.record.metric, ledger.record.direction = (
                sweep.metric and expander.kind.full_name(sweep.metric),
                sweep.direction,
            )
            ledger.record.is_search, ledger.record.timeout = bool(sweep.search), sweep.timeout
            ledger.record.rungs = sweep.rungs if sweep.pruning else 1
            ledger.record.reduction_factor = sweep.reduction_factor
            stages[file.name] = Stage(file.name, ledger, expander, [(need, stages[need.stage]) for need in file.needs])
        return list(stages.values())

    def _refuse_idle(self, plan: Plan) -> None:
        samples = plan.samples
        for binding in dict.fromkeys(own for file in self.study.stages for own in file.optional):
            having = {
                file.name: own for file in self.study.stages for own in file.optional if own.origin is binding.origin
            }
            if all(having[node.stage.name] in node.trial.idle for node in samples if node.stage.name in having):
                where = f'--gin_bindings="*:{binding.origin.text}"'
                raise UsageError(f"{where}: {binding.key} has no effect in any stage.")
        for node in (node for node in samples if node.stage.expander.config.sweep.pruning):
            if not node.stage.ledger.kind.can_pause(node.trial.spec):
                raise UsageError(
                    f"{node.trial.spec.origin}: sweep.pruning needs a training run, or a command that resumes by "
                    "itself. Set Job.steps, and pass {steps} to the command."
                )


@contextlib.contextmanager
def imported(study: Study, kind: type[Job]) -> Iterator[Planner]:
    """Reads the user's code once, so that editing it while the study runs changes nothing. `kind` is what trains."""
    kinds = {file.name: PlainJob if file.config.is_job else kind for file in study.stages}
    for own in set(kinds.values()):  # First, so that TensorFlow is loaded with expkit's defaults if it is needed.
        own.root()
    with contextlib.ExitStack() as stack:
        expanders = {}
        for file in study.stages:
            imports = [own for source in (file.config.base, *file.config.included.values()) for own in source.imports]
            found = stack.enter_context(modules.imported(imports, file.config.base.code))
            expanders[file.name] = Expander(file, kinds[file.name], found)
        yield Planner(study, expanders)


def of_frozen_configs(folder: RunDirectory, kind: type[Job], options: Options, bindings: Sequence[str]) -> Plan:
    """Plans the current trials of a sweep from the configs that they were launched with, and then `bindings`."""
    record, trials = SweepRecord.read(folder), []
    for entry in record.current():
        source = configs.read_stored(folder.path / entry.config, bindings, options)
        kind = PlainJob if job_root.is_root_of(source.bindings) else kind
        with spec.load(source, kind.root()) as checked:
            trials.append(Trial(entry.name, entry.settings, checked))

    def stages(options: Options) -> list[Stage]:
        if options.trains and record.rungs > 1:
            options = dataclasses.replace(options, mode="train_then_eval")
        ledger = Ledger(folder, kind, options, SweepMirror.of(trials[0].spec, folder) if trials else None, {})
        ledger.record.metric, ledger.record.direction = record.metric, record.direction
        ledger.record.timeout, ledger.record.rungs = record.timeout, record.rungs
        ledger.record.reduction_factor = record.reduction_factor
        return [Stage("", ledger, None, stored=trials)]

    return Plan(stages, options, folder, None)
