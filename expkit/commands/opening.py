"""Imports what the files of a sweep or study name, finds its directory, and builds its stages."""

import contextlib
import dataclasses
import shlex
from collections.abc import Iterator

from expkit import experiment
from expkit.commands.request import Request
from expkit.config import modules
from expkit.config.statements import StoredCode
from expkit.errors import UsageError
from expkit.runs import configs, naming
from expkit.runs.directory import RunDirectory
from expkit.runs.mirror import SweepMirror
from expkit.runs.sweep import StudyRecord
from expkit.studies import data_check
from expkit.studies.files import StageFile, Study
from expkit.studies.ledger import Ledger
from expkit.studies.planner import Planner
from expkit.studies.stage import Stage
from expkit.studies.stage_ledger import StageLedger
from expkit.studies.trials import Expander, Trial


@contextlib.contextmanager
def opened(request: Request, study: Study) -> Iterator["Opened"]:
    """Reads the user's code once, so that editing it while the study runs changes nothing."""
    with contextlib.ExitStack() as stack:
        expanders = {}
        for file in study.stages:
            imports = [own for source in (file.plan.base, *file.plan.included.values()) for own in source.imports]
            imported = stack.enter_context(modules.imported(imports, file.plan.base.code))
            expanders[file.name] = Expander(file.plan, experiment.COMPONENT, imported, file.optional)
        yield Opened(request, study, expanders)


class Opened:
    """A sweep or study whose components are registered."""

    def __init__(self, request: Request, study: Study, expanders: dict[str, Expander]) -> None:
        self.study, self._request, self._expanders = study, request, expanders
        if request.run or study.name:
            self.folder = request.run or RunDirectory(naming.ROOT / str(study.name))
        else:
            self.folder = naming.default_directory(expanders[""].base(), is_sweep=True)

    def planner(self, scratch: str | None = None) -> Planner:
        """Plans against the directory as it is now, or against an empty one in `scratch`."""
        folder, known = RunDirectory(scratch) if scratch else self.folder, dict[str, data_check.Data]()
        stages: dict[str, Stage] = {}
        for file in self.study.stages:
            expander, own, request = self._expanders[file.name], RunDirectory(folder.path / file.name), self._for(file)
            if scratch:  # As on a restart, no mirror is asked what it has.
                request = dataclasses.replace(request, restart=True)
            mirror = None if scratch else SweepMirror.of(expander.base(), own)
            ledger = StageLedger(request, own, mirror, known) if self.study.name else Ledger(request, own, mirror)
            record, sweep = ledger.record, file.plan.sweep
            if record.trials and record.is_search != bool(sweep.search) and not self.study.name:
                raise UsageError(f"{folder} holds another kind of sweep. Choose a new --run_dir.")
            record.is_search, record.metric, record.direction = bool(sweep.search), sweep.metric, sweep.direction
            stages[file.name] = Stage(file, expander, ledger, stages)
        flags = [f"--gin_file={name}" for name in self._request.gin_files]
        flags += [f"--gin_bindings={text}" for text in self._request.bindings]
        planner = Planner(
            list(stages.values()), folder, StudyRecord(command=shlex.join(flags)) if self.study.name else None
        )
        self._refuse_idle(planner)
        return planner

    def sweeps_trials(self) -> list[Trial]:
        """Returns the checked trials of a sweep, without comparing them with its directory. A search names none."""
        expander = self._expanders[""]
        return [] if expander.plan.sweep.search else expander.check(expander.plan.points())

    def frozen(self, planner: Planner) -> Study:
        """Returns the study such that another process imports the code that this one has read."""
        for stage in planner.stages:
            everything = stage.expander.with_all_imports()
            if stage.file and everything.code.files and not stage.file.plan.base.code:
                configs.keep_code(everything, stage.ledger.folder)
                copy = StoredCode(stage.ledger.folder.code / everything.code.name)
                stage.file.plan.base = dataclasses.replace(stage.file.plan.base, code=copy)
        return self.study

    def _for(self, file: StageFile) -> Request:
        """A search, and a stage whose best is wanted, cannot do without scores. The other modes compare as training."""
        is_ranked = any(need.takes_best and need.stage == file.name for own in self.study.stages for need in own.needs)
        if self._request.trains and not (is_ranked or file.plan.sweep.search):
            return self._request
        checkpoint = self._request.checkpoint if self._request.trains else None
        return dataclasses.replace(
            self._request, mode="train_then_eval", checkpoint=checkpoint, input=None, output=None, yes=False
        )

    def _refuse_idle(self, planner: Planner) -> None:
        examples = [(stage, node.trial) for stage in planner.stages for node in stage.nodes or stage.examples]
        for binding in dict.fromkeys(own for file in self.study.stages for own in file.optional):
            if all(binding in trial.idle for _, trial in examples):
                where = f'--gin_bindings="*:{binding.origin.text}"'
                raise UsageError(f"{where}: {binding.key} has no effect in any stage.")
        for stage, trial in examples:
            arguments = trial.spec.root.arguments
            evaluates = any(name in arguments and arguments[name].value for name in ("eval_every", "eval_every_epochs"))
            if stage.expander.plan.sweep.pruning and not evaluates:
                raise UsageError("sweep.pruning needs scores during training: set Experiment.eval_every.")
