"""A state machine that edits a project and runs commands on it. NumPy predicts what each must show and keep."""

import collections
import contextlib
import dataclasses
import io
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import tensorflow as tf
from hypothesis import stateful
from hypothesis import strategies as st

import expkit
from benchmarks.histories import outside
from benchmarks.histories.project import error, weights_after
from expkit.report import finding

RUN = Path("run")
EDITS = {
    "rate": [0.1, 0.2],
    "train_data": [0, 2],
    "weight": [1.0, 1.5],
    "scale": [1.0, 2.0],
    "comment": [0, 1, 2],
    "offset": [0.0, 0.5],
    "eval_file": ["a", "b"],
    "eval_data": [1, 3],
    "eval_every": [1, None],
    "keep": [2, 3, None],
    "keep_best": [True, False],
    "parent": [0.01, 0.05],
    "factor": [1.0, 0.8],
    "opened": [1.0, 0.7],
    "package": [1.0, 0.9],
    "shift": [0.0, 0.25],
}
tally = collections.Counter()


def close(found, expected):
    return np.allclose(found, expected, rtol=1e-4, atol=1e-5)


def load(path):
    return json.loads(path.read_text())


def kernel(checkpoint):
    return tf.train.load_checkpoint(str(checkpoint)).get_tensor("model/0")[:, 0]


def saved_steps():
    return sorted(int(path.name[5:]) for path in RUN.glob("checkpoints/ckpt-*"))


def edits():
    """Up to two, which come before a command."""
    one = st.sampled_from([*EDITS, *["steps"] * 4])
    return st.lists(one, max_size=2, unique=True)


class History(stateful.RuleBasedStateMachine):
    """One run, and what the user has done to it.

    Attributes:
        project: The user's files as they are.
        accepted: The project of the latest training command that was not refused.
        lineage: The project that trained each step.
        evaluation: That of the run's own results.
        has_kept_every_best: `keep_best` has seen every logged score.
    """

    def __init__(self):
        super().__init__()
        self._stack = contextlib.ExitStack()
        self._root = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        (self._root / "0").mkdir()
        self._stack.enter_context(contextlib.chdir(self._root / "0"))
        self.project, self._has_lost_parent = outside.Child().write(), False
        self._forget_run()
        tally["histories"] += 1

    def _forget_run(self):
        self.accepted, self.evaluation, self.is_complete = None, None, False
        self.lineage, self.has_kept_every_best = [], True

    def teardown(self):
        self._stack.close()

    def _edit(self, names):
        for name in names:
            value = getattr(self.project, name)
            new = value + 2 if name == "steps" else EDITS[name][(EDITS[name].index(value) + 1) % len(EDITS[name])]
            self.project = dataclasses.replace(self.project, **{name: new}).write()
            tally[f"edit {name}"] += 1

    def _command(self, mode, with_file=True, bindings=(), **options):
        """Returns the result, or the error. It also checks that nothing is lost, and that a refusal changes nothing."""
        self._last_mode = mode
        before, files = self._treasures(), self._files()
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), outside.installed():
            try:
                outcome = expkit.run("line.gin" if with_file else (), bindings, mode, RUN, eval_timeout=0, **options)
            except expkit.ExpkitError as raised:
                outcome = raised
        self._output = output.getvalue()
        hypothesis.note(f"{mode} {options} with {self.project}:\n{output.getvalue()}{outcome!r}")
        tally[f"{mode}: {'done' if isinstance(outcome, dict) else type(outcome).__name__}"] += 1
        if isinstance(outcome, expkit.UsageError):
            assert self._files() == files
        deleted = RUN / ".expkit/deleted_checkpoints.txt"
        pruned = set(map(int, deleted.read_text().split())) if deleted.exists() and not options.get("restart") else ()
        assert {lost for lost in before - self._treasures() if lost[1] not in pruned or lost[0] == "result"} == set()
        return outcome

    def _files(self):
        paths = (path for path in RUN.rglob("*") if path.is_file() and not {"logs", ".expkit"} & set(path.parts))
        return {path: path.read_bytes() for path in paths}

    def _treasures(self):
        results = (path for path in RUN.rglob("result_*.json") if path.parent.name != "origins")
        checkpoints = RUN.rglob("ckpt-*/variables.data*")
        return {("result", 0, path.read_bytes()) for path in results} | {
            ("checkpoint", int(path.parent.name[5:]), path.read_bytes()) for path in checkpoints
        }

    def _error_at(self, step, evaluation, scale):
        return error(weights_after(self.lineage[:step]), evaluation, scale)

    @stateful.initialize(stop_after=st.sampled_from([None, None, 3, 5]))
    def begin(self, stop_after):
        self._train("train_then_eval", stop_after)

    @stateful.rule(
        changes=edits(),
        mode=st.sampled_from(["train_then_eval", "train"]),
        stop_after=st.sampled_from([None, None, 1, 3]),
        allow=st.sampled_from([True, True, False]),
    )
    def train(self, changes, mode, stop_after, allow):
        self._edit(changes)
        self._train(mode, stop_after, allow)

    @stateful.rule(changes=edits(), which=st.integers(0, 3), stop_after=st.sampled_from([None, 0, 1]))
    def go_back(self, changes, which, stop_after):
        self._edit(changes)
        self._train("train_then_eval", stop_after, True, checkpoint=saved_steps()[which % len(saved_steps())])

    @stateful.precondition(lambda self: self.accepted.training != self.project.training)
    @stateful.rule(stop_after=st.sampled_from([None, 3]))
    def restart(self, stop_after):
        self._train("train_then_eval", stop_after, restart=True)

    @stateful.precondition(lambda self: self.accepted != self.project)
    @stateful.rule()
    def undo_the_edits(self):
        self.project = self.accepted.write()

    @stateful.rule(is_copy=st.booleans())
    def move_with_the_parent(self, is_copy):
        self.project = self.accepted.write()
        old, new = Path.cwd(), self._root / str(int(Path.cwd().name) + 1)
        os.chdir(shutil.copytree(old, new) if is_copy else shutil.move(old, new))
        if is_copy:  # What happens to the original no longer matters.
            dataclasses.replace(self.project, parent=0.05, factor=3.0, opened=3.0, shift=3.0).write(old)
        self._train("train_then_eval", None)
        assert "Not verified" not in self._output
        tally["copy" if is_copy else "move"] += 1

    @stateful.precondition(lambda self: not self._has_lost_parent)
    @stateful.precondition(lambda self: self.accepted.parent == self.project.parent == self.lineage[-1].parent)
    @stateful.rule()
    def delete_the_parent(self):
        self._has_lost_parent = True  # Once is enough, and leaves room for other commands.
        shutil.rmtree(outside.PARENT)
        self._train("train_then_eval", None)
        self.project.write()
        tally["delete the parent"] += 1

    def _train(self, mode, stop_after, allow=False, checkpoint=None, restart=False):
        project = self.project
        start = 0 if restart else len(self.lineage) if checkpoint is None else checkpoint
        # The signal comes at a logged step, and the trainer heeds it after the next.
        stop = start + stop_after if stop_after is not None and project.eval_every else None
        if stop is not None and 0 < stop < project.steps:
            Path(f"stop-{stop}").touch()
        outcome = self._command(mode, allow_changes=allow, checkpoint=checkpoint, restart=restart)
        Path(f"stop-{stop}").unlink(missing_ok=True)

        differs = bool(start) and self.lineage[start - 1].training != project.training
        needs_consent = bool(start) and not allow and self.accepted.training != project.training
        is_refused = (differs and start >= project.steps) or needs_consent
        assert isinstance(outcome, expkit.UsageError) == is_refused
        if is_refused:
            return
        assert isinstance(outcome, dict | expkit.Preempted)
        if restart:
            self._forget_run()
        is_comparable = not self.accepted or (self.evaluation, self.accepted.scale) == (
            project.evaluation,
            project.scale,
        )
        was_on = not self.accepted or self.accepted.keep_best
        self.has_kept_every_best &= project.keep_best and was_on and is_comparable and not differs
        self.is_complete = isinstance(outcome, dict)
        self.lineage = self.lineage[:start] + [project] * ((project.steps if self.is_complete else stop + 1) - start)
        self.accepted, self.evaluation = project, project.evaluation
        if self.is_complete:
            assert self.lineage[-1].training == project.training
            assert outcome["global_step"] == project.steps
            assert ("Mixed history" in self._output) == (len({own.training for own in self.lineage}) > 1)
        if self.is_complete and mode == "train_then_eval":
            assert close(outcome["eval/error"], self._error_at(project.steps, project.evaluation, project.scale))

    @stateful.rule(changes=edits(), which=st.sampled_from([None, "latest", "best", 0]), with_file=st.booleans())
    def evaluate(self, changes, which, with_file):
        self._edit(changes)
        which = saved_steps()[0] if which == 0 or (which == "best" and not (RUN / "best").exists()) else which
        outcome = self._command("eval", with_file, checkpoint=which)
        on_disk = {"eval_data": self.project.eval_data, "shift": self.project.shift}
        asked = self.project if with_file else dataclasses.replace(self.accepted, **on_disk)
        code = self.project if with_file or which is not None else self.accepted
        settings, own = ((p.offset, p.eval_file) for p in (asked, self.accepted))
        files, own_files = ((p.factor, p.opened, p.package) for p in (self.project, self.accepted))
        is_own_code = (code.weight, code.scale) == (self.accepted.weight, self.accepted.scale)
        if settings == own and files == own_files and is_own_code:
            self.has_kept_every_best &= self.evaluation == asked.evaluation
            self.evaluation = asked.evaluation
        if which is None and not self.is_complete:
            assert isinstance(outcome, expkit.RunError)  # It has waited for a trainer in vain.
        else:
            assert close(outcome["eval/error"], self._error_at(outcome["global_step"], asked.evaluation, code.scale))

    @stateful.rule(changes=edits(), which=st.integers(0, 3), with_file=st.booleans())
    def export(self, changes, which, with_file):
        self._edit(changes)
        step = saved_steps()[which % len(saved_steps())]
        outcome = self._command("export", with_file, checkpoint=step, allow_changes=True)  # Files may be edited.
        own, latest, asked = (project.training[:2] for project in (self.lineage[step - 1], self.accepted, self.project))
        has_override = with_file and any(asked[i] not in (own[i], latest[i]) for i in range(2))
        assert isinstance(outcome, expkit.UsageError) if has_override else outcome == {"global_step": step}

    @stateful.precondition(lambda self: self._last_mode != "report")
    @stateful.rule()
    def report(self):
        final = self._command("report", with_file=False)
        if "run/eval/error" in final:
            assert self.is_complete
            assert close(
                final["run/eval/error"], self._error_at(len(self.lineage), self.evaluation, self.accepted.scale)
            )

    @stateful.invariant()
    def the_weights_are_those_of_their_history(self):
        assert saved_steps()[-1] == len(self.lineage)
        for step in saved_steps():
            assert close(kernel(RUN / f"checkpoints/ckpt-{step}"), weights_after(self.lineage[:step]))

    @stateful.invariant()
    def every_current_score_is_that_of_its_weights_on_the_runs_evaluation(self):
        for step, value in self._scores():
            assert step <= len(self.lineage)
            assert close(value, self._error_at(step, self.evaluation, self.accepted.scale))

    def _scores(self):
        rows = [json.loads(line) for line in (RUN / "metrics.jsonl").read_text().splitlines()]
        scores = [(row["step"], row["eval/error"]) for row in rows if "eval/error" in row]
        return scores + [
            (result["global_step"], result["eval/error"]) for result in map(load, RUN.glob("result*.json"))
        ]

    @stateful.invariant()
    def the_best_is_the_best(self):
        if not (RUN / "best").exists():
            assert not (self.accepted.keep_best and any(step in saved_steps() for step, _ in self._scores()))
            return
        best, scale = load(RUN / "best/best.json"), self.accepted.scale
        assert close(kernel(RUN / "best/checkpoint"), weights_after(self.lineage[: best["step"]]))
        assert close(best["value"], self._error_at(best["step"], self.evaluation, scale))
        rivals = [step for step, _ in self._scores() if self.has_kept_every_best or step in saved_steps()]
        for step in rivals if self.accepted.keep_best else ():
            assert best["value"] <= self._error_at(step, self.evaluation, scale) + 1e-4, step

    @stateful.invariant()
    def the_export_names_what_trained_it(self):
        if (folder := RUN / "export/saved_model").exists():
            step, config = load(folder / "export.json")["step"], (folder / "operative_config.gin").read_text()
            reader = tf.train.load_checkpoint(str(folder / "variables/variables"))
            (name,) = (name for name, shape in reader.get_variable_to_shape_map().items() if shape == [2, 1])
            assert close(reader.get_tensor(name)[:, 0], weights_after(self.lineage[:step]))
            assert float(re.search(r"^LEARNING_RATE = (.*)", config, re.MULTILINE)[1]) == self.lineage[step - 1].rate
            assert f"Experiment.train_steps = {self.lineage[step - 1].steps}\n" in config

    @stateful.invariant()
    def the_report_shows_the_settings_that_trained_the_run_and_marks_a_change(self):
        (run,), problems = finding.find(RUN.absolute())
        assert (problems, run.is_verified) == ([], True)
        assert run.status == ("completed" if self.is_complete else "preempted")
        if self.is_complete:
            assert float(run.value("Experiment.learning_rate")) == self.lineage[-1].rate
            assert float(run.value("task.child.offset")) == self.accepted.offset
            assert bool(run.changes) == (len({project.training for project in self.lineage}) > 1)


def explore(histories, commands, seed, shrink=False):
    """Runs `histories` random histories of up to `commands` commands each, and raises at the first that goes wrong."""
    phases = [hypothesis.Phase.generate, *([hypothesis.Phase.shrink] if shrink else [])]
    settings = hypothesis.settings(
        max_examples=histories,
        stateful_step_count=commands,
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(hypothesis.seed(seed)(lambda: History()), settings=settings)
