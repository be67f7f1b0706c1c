"""The runs of one stage: a sweep, times the runs of its parents."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence

from expkit.config.settings import Settings
from expkit.config.statements import Binding, Key, render
from expkit.errors import UsageError
from expkit.launch.job import Job
from expkit.runs import origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.sweep import FOLD, SEED
from expkit.studies import scores
from expkit.studies.files import Need, StageFile
from expkit.studies.ledger import Ledger
from expkit.studies.plan import Point
from expkit.studies.search import DATABASE, Search, Space
from expkit.studies.stage_ledger import StageLedger
from expkit.studies.trials import Expander, Lineage, Trial

_SEED = Key("", "Experiment", "seed")


@dataclasses.dataclass(eq=False)
class Node:
    """One run.

    Attributes:
        job: What trains it, once its stage has entered it in the ledger.
        is_tried: This command has started it, and does not start it again.
        number: The search's trial that it belongs to.
    """

    stage: Stage
    trial: Trial
    parents: tuple[Node, ...] = ()
    is_done: bool = False
    job: Job | None = None
    is_tried: bool = False
    has_failed: bool = False
    number: int | None = None

    @property
    def run(self) -> RunDirectory:
        return self.stage.ledger.run(self.trial.name)

    @property
    def name(self) -> str:
        return "/".join(filter(None, [self.stage.name, self.trial.name]))

    @property
    def is_ready(self) -> bool:
        return not (self.is_done or self.is_tried) and all(parent.is_done for parent in self.parents)

    def line(self) -> set[Node]:
        """Returns it and all that it descends from."""
        return {self}.union(*(parent.line() for parent in self.parents))


class Stage:
    """Plans its runs as soon as its parents allow. Planning changes nothing on disk; `commit` does.

    Args:
        stored: The trials, if they come from frozen configs and not from `file`.

    Attributes:
        nodes: Its runs, as far as they are known.
        is_planned: Whether they are. A search goes on to add more.
    """

    def __init__(
        self,
        file: StageFile | None,
        expander: Expander | None,
        ledger: Ledger,
        parents: Mapping[str, Stage] | None = None,
        stored: Sequence[Trial] = (),
    ) -> None:
        self.file, self.ledger, self._expander, self._stored = file, ledger, expander, stored
        self.name = file.name if file else ""
        self.needs = [(need, (parents or {})[need.stage]) for need in (file.needs if file else ())]
        self.space = Space(file.plan) if file and file.plan.sweep.search else None
        self.search: Search | None = None
        self.nodes: list[Node] = []
        self.is_planned = False
        self.examples: list[Node] = []  # Checked runs, which stand in for those that are not known yet.
        self._families: list[tuple[Lineage, tuple[Node, ...]]] = []
        self._database: str | None = None
        self._trials_left = 0

    @property
    def expander(self) -> Expander:
        assert self._expander
        return self._expander

    @property
    def is_closed(self) -> bool:
        """Whether all its runs are known."""
        return self.is_planned and not (self.search.is_open if self.search else self._trials_left)

    @property
    def is_done(self) -> bool:
        return self.is_closed and all(node.is_done for node in self.nodes)

    def awaited(self) -> list[str]:
        """Names the parents that keep it from being planned."""
        # The best is known only when all have finished. A search scores a point over all of its parents' runs.
        return [
            parent.name
            for need, parent in self.needs
            if not (parent.nodes and (parent.is_done if need.takes_best or self.space else parent.is_closed))
        ]

    def check(self) -> None:
        """Checks a stage that cannot be planned yet, with one run of each parent."""
        firsts = tuple((parent.nodes or parent.examples)[0] for _, parent in self.needs)
        self._families = [(self._lineage(firsts), firsts)]
        self.examples = self._nodes(self._checked(), identify_only=True)
        self.ledger.require_no_test([node.trial for node in self.examples])

    def plan(self) -> None:
        """Finds its runs, and which of them are finished."""
        choices = [parent.best() if need.takes_best else parent.nodes for need, parent in self.needs]
        self._families = [(self._lineage(own), own) for own in itertools.product(*choices) if _agree(own)]
        if not self._families:
            raise UsageError(f"{self.needs[0][0].origin}: no runs of these stages have the same seed and fold.")
        if not self.space:
            self.nodes = self._nodes(self._checked() if self.file else list(self._stored))
        else:
            self.examples = self._nodes(self._checked(), identify_only=True)
            self._plan_search(self.space)
        self.ledger.require_no_test([node.trial for node in self.nodes or self.examples])
        self.is_planned = True
        self.update(self.nodes)

    def update(self, nodes: Sequence[Node]) -> None:
        for node, is_done in zip(nodes, self.ledger.finished([node.trial for node in nodes]), strict=True):
            node.is_done = is_done

    def commit(self) -> None:
        """Records its runs and freezes their configs. Until it is planned, all its earlier runs are superseded."""
        ledger = self.ledger
        if self.is_planned and self.space and not self.search:
            data = {} if self._database else ledger.data_of([self.examples[0].trial])[0].inputs
            self.search = Search(self.expander, self.space, ledger, data, self._database or DATABASE)
            if not self._database:
                self.nodes += self._to_evaluate_again(self.space, data)
        ledger.begin()
        new = [node for node in self.nodes if not node.job]
        for node in new:
            node.job = ledger.enter(node.trial)
            ledger.record.trials[node.trial.name].search = self._database
        ledger.keep_only({node.trial.name for node in self.nodes}, self._database)
        ledger.save()
        for node in new:
            if node.is_done:
                ledger.follow_move(node.trial)
            if not (node.is_done and any(node.run.tensorboard.glob("events.*"))):
                ledger.describe_for_tensorboard(node.trial)

    def _to_evaluate_again(self, space: Space, data: Settings) -> list[Node]:
        """Checks the complete trials of a search outside a study, and returns the runs whose scores are outdated."""
        ledger, due = self.ledger, []
        for number, point in space.ended(ledger.folder, DATABASE)[1].items():
            for node in self._search_nodes(number, point):
                if not node.run.exists():
                    continue
                stored = origin.Training.of_run(Record.read(node.run)).inputs
                changes = origin.differences(stored, origin.for_training(origin.of_config(node.trial.spec) | data))
                # A trial from before a change that the search was allowed to go on with stays as it is.
                if all(change.key in node.trial.spec.paths for change in changes):
                    if ledger.is_finished(node.trial, data):
                        ledger.follow_move(node.trial)
                    else:
                        due.append(dataclasses.replace(node, number=None))
        return due

    def ask(self) -> bool:
        """Adds the runs of the search's next trial, and returns whether there was one."""
        if not (self.search and (asked := self.search.ask())):
            return False
        nodes = self._search_nodes(*asked)
        if self._database:
            self.update(nodes)
        self.nodes += nodes
        self.commit()
        self.conclude(nodes[0])
        return True

    def conclude(self, node: Node) -> None:
        """Tells the search about the trial that `node` belongs to, once all its runs have ended."""
        if not self.search or node.number is None:
            return
        own = [other for other in self.nodes if other.number == node.number]
        if all(other.is_done or other.has_failed for other in own):
            is_complete = all(other.is_done for other in own)
            self.search.tell(node.number, [other.trial.name for other in own], is_complete)
            if not is_complete:  # It counts towards the budget, and no later stage waits for it.
                self.nodes = [other for other in self.nodes if other not in own]

    def best(self) -> list[Node]:
        """Returns the runs of its best setting."""
        nodes = {node.trial.name: node for node in self.nodes}
        candidates = scores.settings({name: node.trial.settings for name, node in nodes.items()}).values()
        if not (names := scores.best(self.ledger.folder, self.ledger.record, candidates)):
            raise UsageError(
                f"No setting of {self.name} has a finite {self.ledger.record.metric}, so none is the best."
            )
        return [nodes[name] for name in names]

    def _checked(self) -> list[Trial]:
        plan = self.expander.plan
        points = (
            [own for corner in self.space.corners() for own in plan.folded(corner)] if self.space else plan.points()
        )
        return self.expander.check(points, [lineage for lineage, _ in self._families])

    def _nodes(self, trials: list[Trial], identify_only: bool = False) -> list[Node]:
        parents = {id(lineage): own for lineage, own in self._families}
        families = [parents.get(id(trial.lineage), ()) for trial in trials]
        if not identify_only:
            trials = self.ledger.place(trials, lambda *arguments: self.expander.trial(*arguments))
        elif isinstance(self.ledger, StageLedger):
            trials = self.ledger.identify(trials)
        return [Node(self, trial, own) for trial, own in zip(trials, families, strict=True)]

    def _plan_search(self, space: Space) -> None:
        """In a study, any change that could alter a score begins another search, and undoing it finds the first."""
        sweep = self.expander.plan.sweep
        self._trials_left = sweep.trials
        if isinstance(self.ledger, StageLedger):
            scored = [_scored_identity(node) for node in self.examples]
            method = (
                render(sweep.search),
                sweep.sampler,
                sweep.search_seed,
                sweep.pruning,
                sweep.metric,
                sweep.direction,
            )
            name = f"search-{hashlib.sha256(repr((scored, method)).encode()).hexdigest()[:8]}.db"
            searches = self.ledger.record.searches
            if "" in searches and self._is_own(space, searches[""]):
                searches[name] = searches.pop("")
            self._database = searches.get(name, name)
            ended, complete = (
                (0, {}) if self.ledger.request.restart else space.ended(self.ledger.folder, self._database)
            )
            self._trials_left = max(0, sweep.trials - ended)
            self.nodes = [node for number, point in complete.items() for node in self._search_nodes(number, point)]
            for node in self.nodes:
                node.number = None  # The search has its score already.

    def _is_own(self, space: Space, database: str) -> bool:
        """True if a stored search has this space and goal, and its complete trials are runs of this stage."""
        sweep = self.expander.plan.sweep
        if not space.is_that_of(self.ledger.folder, database, [sweep.metric, sweep.direction]):
            return False
        self._database = database
        complete = space.ended(self.ledger.folder, database)[1]
        return all(node.run.exists() for own in complete.items() for node in self._search_nodes(*own))

    def _search_nodes(self, number: int, point: Point) -> list[Node]:
        trials = self.expander.trials(self.expander.plan.folded(point), [lineage for lineage, _ in self._families])
        trials = [dataclasses.replace(trial, name=f"{number:03}-{trial.name}") for trial in trials]
        if not self._database:  # In a sweep, a point that comes twice runs twice.
            return [Node(self, trial, number=number) for trial in trials]
        return [dataclasses.replace(node, number=number) for node in self._nodes(trials)]

    def _lineage(self, parents: Sequence[Node]) -> Lineage:
        if not parents:
            return Lineage()
        plan = self.expander.plan
        written = [*plan.base.bindings, *(b for source in plan.included.values() for b in source.bindings)]
        swept = [*(plan.sweep.search or ()), *next(plan.points())]
        has_own_seed = SEED in swept or any(binding.key == _SEED for binding in written)
        shared = {*([] if has_own_seed else [SEED]), *([FOLD] if plan.sweep.folds else [])}
        labels = {
            key if key in shared or ":" in key else f"{parent.stage.name}:{key}": text
            for parent in parents
            for key, text in parent.trial.settings.items()
        }
        pairs: list[tuple[Need, Node]] = [(need, parent) for (need, _), parent in zip(self.needs, parents, strict=True)]
        bindings = [Binding(Key.macro(need.macro), str(parent.run), need.origin) for need, parent in pairs]
        if not has_own_seed:
            giver = next((parent for parent in parents if SEED in parent.trial.settings), parents[0])
            bindings.append(Binding(_SEED, int(giver.trial.spec.settings[SEED]["value"]), pairs[0][0].origin))
        # Which checkpoint is a parent's best depends on how it is evaluated.
        takes_best = any(binding.value == "best" for binding in written)
        identities = {need.macro: _scored_identity(p) if takes_best else p.trial.origin for need, p in pairs}
        return Lineage(labels, {need.macro: str(parent.run) for need, parent in pairs}, tuple(bindings), identities)


def _scored_identity(node: Node) -> str:
    trial = node.trial
    inputs = origin.for_evaluation(trial.spec.settings | trial.data)
    inputs |= {key: s for key, s in trial.spec.settings.items() if "keep_best" in key or ".eval_every" in key}
    return trial.origin + origin.identity(inputs, {})


def _agree(parents: Iterable[Node]) -> bool:
    """Whether runs of several stages belong together: they have the same ancestors, and the same seed and fold."""
    chosen: dict[str, object] = {}
    for parent in parents:
        facts: dict[str, object] = {node.stage.name: node for node in parent.line()}
        facts |= {f":{key}": text for key, text in parent.trial.settings.items() if key in (SEED, FOLD)}
        if any(chosen.setdefault(key, fact) != fact for key, fact in facts.items()):
            return False
    return True
