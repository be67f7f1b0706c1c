"""The runs of one stage: a sweep, times the runs of its parents. Planning them changes nothing on disk."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Literal

from expkit.errors import UsageError
from expkit.jobs.job import Job
from expkit.runs import rungs
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.sweep import FOLD, SEED, setting
from expkit.studies import lineages
from expkit.studies.files import Need
from expkit.studies.ledger import Ledger
from expkit.studies.scores import Scores
from expkit.studies.search import FIRST_DATABASE, Search, Space
from expkit.studies.sweep import Point
from expkit.studies.trials import Expander, Lineage, Trial
from expkit.studies.wave import Wave


@dataclasses.dataclass(eq=False)
class Node:
    """One run of the plan.

    Attributes:
        state: It is 'paused' at a rung until that is decided. 'unscored' is a finished run of a trial without a score.
        share: The share of its steps that it is to train for now.
        job: What trains it, once the plan has been recorded.
        has_run: This command has seen its job end.
    """

    stage: Stage
    trial: Trial
    parents: tuple[Node, ...] = ()
    state: Literal["to do", "paused", "done", "failed", "pruned", "unscored"] = "to do"
    share: Fraction = rungs.WHOLE
    job: Job | None = None
    has_run: bool = False

    @property
    def run(self) -> RunDirectory:
        return self.stage.ledger.run(self.trial.name)

    @property
    def name(self) -> str:
        return self.stage.qualified(self.trial.name)

    @property
    def is_done(self) -> bool:
        return self.state == "done"

    @property
    def has_ended(self) -> bool:
        """Whether this command will do no more for it."""
        return self.state not in ("to do", "paused") or any(own.state == "failed" for own in self.ancestors())

    @property
    def labels(self) -> dict[str, str]:
        """Its swept values as its descendants name them, each with its stage."""
        return {key if ":" in key else f"{self.stage.name}:{key}": text for key, text in self.trial.settings.items()}

    def look_again(self) -> None:
        self.state = "done" if all(self.stage.ledger.finished([self.trial])) else "to do"
        if self.stage.selects:
            self.aim_at(self.share)

    def aim_at(self, share: Fraction) -> None:
        """Has it train a share of its steps, unless it has done so, or is known to fail on the way."""
        self.share, ledger = share, self.stage.ledger
        if self.state in ("to do", "paused"):
            is_there = share < 1 and ledger.has_reached(self.trial, share)
            self.state = "paused" if is_there else "failed" if ledger.would_fail(self.trial) else "to do"

    def require_parents(self) -> None:
        """Has each parent that has lost its weights train again, unless this run's own training is over."""
        if self.is_done or not self.parents:
            return
        if self.run.exists() and Record.read(self.run).status == "completed" and not self.is_lost:
            return
        for parent in self.parents:
            if parent.is_done and parent.is_lost:
                parent.state = "to do"
                parent.require_parents()

    @property
    def is_lost(self) -> bool:
        return self.stage.ledger.has_lost_weights(self.trial)

    def ancestors(self) -> set[Node]:
        return set(self.parents).union(*(parent.ancestors() for parent in self.parents))


class Stage:
    """Plans its runs as soon as its parents allow.

    Args:
        expander: None if the trials come from frozen configs, which are then `stored`.

    Attributes:
        nodes: Its runs, as far as they are known, apart from those that a wave has left without a final score.
        dropped: The runs that a wave has left so. They stay in the report, but no later stage builds on them.
        is_planned: Whether its runs have been planned. A search goes on to add more.
        is_partial: It lacks the runs whose parents have failed.
        examples: Checked runs, which stand in for those that are not known yet.
        wave: The trials that are being compared, in a search or with pruning.
    """

    def __init__(
        self,
        name: str,
        ledger: Ledger,
        expander: Expander | None,
        needs: Sequence[tuple[Need, Stage]] = (),
        stored: Sequence[Trial] = (),
    ) -> None:
        self.name, self.ledger, self._expander, self.needs, self._stored = name, ledger, expander, needs, stored
        self.space = Space(expander.config) if expander and expander.config.sweep.search else None
        self.search: Search | None = None
        self.nodes: list[Node] = []
        self.is_planned = self.is_partial = False
        self.examples: list[Node] = []
        self.dropped: list[Node] = []
        self.wave: Wave[Node] | None = None
        self._complete: set[Node] = set()  # Of earlier waves.
        self._families: list[tuple[Lineage, tuple[Node, ...]]] = []
        self._paired = [(need, parent) for need, parent in needs if need.is_paired]

    @property
    def expander(self) -> Expander:
        assert self._expander
        return self._expander

    @property
    def is_closed(self) -> bool:
        """Whether all its runs are known."""
        return self.is_planned and not self.wave

    @property
    def selects(self) -> bool:
        """Whether the scores of its trials decide what it goes on to train."""
        return bool(self.space or self.ledger.record.rungs > 1)

    @property
    def samples(self) -> list[Node]:
        """Runs that stand for all that it may have."""
        return self.examples if self.space else [*self.nodes, *self.dropped] or self.examples

    @property
    def is_done(self) -> bool:
        return self.is_closed and not self.is_partial and all(node.is_done for node in self.nodes)

    @property
    def has_weights(self) -> bool:
        return self.ledger.kind.has_weights

    def qualified(self, name: str) -> str:
        """Returns a name with the stage before it. A sweep's one stage has no name of its own."""
        return f"{self.name}/{name}" if self.name else name

    def awaited(self) -> list[str]:
        """Names the parents that keep it from being planned."""
        return [parent.name for need, parent in self.needs if not (parent.nodes and self._can_follow(need, parent))]

    def _can_follow(self, need: Need, parent: Stage) -> bool:
        # The best is known only when all have finished. A wave scores a trial over all of its parents' runs.
        if need.kind != "after" or self.selects:
            return parent.is_done
        if not self._needs_content(parent):
            return parent.is_closed
        has_ended = parent.is_closed and all(node.has_ended for node in parent.nodes)
        return has_ended and any(node.is_done for node in parent.nodes)

    def _needs_content(self, parent: Stage) -> bool:
        """A job's output, and the results that a job reads, decide whether a stored run is still current."""
        return not (self.has_weights and parent.has_weights)

    def check(self) -> None:
        """Checks a stage that cannot be planned yet, with one run of each parent."""
        firsts = tuple((parent.nodes or parent.examples)[0] for _, parent in self._paired)
        others = {need: (parent.nodes or parent.examples)[:1] for need, parent in self.needs if not need.is_paired}
        self._families = [(self._lineage(firsts, others, is_pending=True), firsts)]
        self.examples = self._nodes(self.ledger.identify(self._checked()))
        if not self.ledger.record.trials:
            for node in self.examples:
                self.ledger.require_data(node.trial)

    def plan(self) -> None:
        """Finds its runs, and which of them are finished."""
        runs = {need: parent.best() if need.takes_best else parent.nodes for need, parent in self.needs}
        others = {need: nodes for need, nodes in runs.items() if not need.is_paired}
        winners = [nodes[0] for need, nodes in others.items() if need.takes_best]
        families = [own for own in itertools.product(*(runs[need] for need, _ in self._paired)) if _agree(own, winners)]
        self.is_partial = any(parent.is_partial for _, parent in self.needs)
        if not (families or self.is_partial):
            raise UsageError(f"{self.needs[0][0].origin}: no runs of these stages have the same seed and fold.")
        ready = [own for own in families if all(node.is_done or not self._needs_content(node.stage) for node in own)]
        self.is_partial |= len(ready) < len(families)
        self._families = [(self._lineage(own, others), own) for own in ready]
        if not ready:
            self.nodes = []
        elif self.space:
            self.examples = self._nodes(self.ledger.identify(self._checked()))
            self._plan_search(self.space)
        else:
            self.nodes = self._placed(self._checked() if self._expander else self._stored)
            if self.selects:
                by_setting = collections.defaultdict(list)
                for node in self.nodes:
                    by_setting[setting(node.trial.settings)].append(node)
                self._begin_wave(dict(enumerate(by_setting.values())))
        self.is_planned = True

    def scores(self, nodes: Iterable[Node]) -> Scores:
        return Scores(self.ledger.folder, self.ledger.record, [self.ledger.entry(node.trial) for node in nodes])

    def best(self) -> list[Node]:
        """Returns the runs of its best setting."""
        names = self.scores(self.nodes).require_best()
        return [node for node in self.nodes if node.trial.name in names]

    def decide(self) -> bool:
        """Makes each decision that the stored scores allow, and returns whether there was one. It may write."""
        has_decided = self._drop_losers()
        while self.search and self.wave and self.wave.is_over:
            self._complete |= set(self.nodes)
            self.search.tell(self.ledger.folder, self.wave.verdicts)
            self._draw(self.search)
            has_decided = True
        return has_decided

    def _draw(self, search: Search) -> None:
        self._begin_wave({number: self._add_trial(number, point) for number, point in search.draw().items()})

    def _begin_wave(self, trials: Mapping[int, Sequence[Node]]) -> None:
        count, factor = self.ledger.record.rungs, self.ledger.record.reduction_factor
        shares = rungs.shares(count, factor)
        self.wave = Wave(trials, shares, factor, lambda runs, at: self.scores(runs).mean_at(at)) if trials else None
        self._drop_losers()

    def _drop_losers(self) -> bool:
        if not (self.wave and self.wave.advance()):
            return False
        lost = {
            node: verdict
            for number, verdict in self.wave.verdicts.items()
            for node in self.wave.trials[number]
            if verdict.state != "complete" and node not in self._complete
        }
        for node in (node for node in lost if node.state != "failed"):
            node.state = "pruned" if lost[node].share < 1 else "unscored"
        self.dropped += [node for node in self.nodes if node in lost]
        self.nodes = [node for node in self.nodes if node not in lost]
        if self.wave.is_over and not self.search:
            self.wave = None
        return True

    def _add_trial(self, number: int, point: Point) -> list[Node]:
        """Returns the runs of a search's trial. A point that is drawn twice has the same runs both times."""
        trials = self.expander.trials(self.expander.config.repeats(point), [own for own, _ in self._families])
        known = {node.trial.name: node for node in self.nodes}
        nodes = self._placed([dataclasses.replace(trial, name=f"{number:03}-{trial.name}") for trial in trials])
        self.nodes += [node for node in nodes if node.trial.name not in known]
        self.dropped = [node for node in self.dropped if all(node.trial.name != own.trial.name for own in nodes)]
        return [known.get(node.trial.name, node) for node in nodes]

    def _checked(self) -> list[Trial]:
        config = self.expander.config
        points = [own for end in self.space.corners() for own in config.repeats(end)] if self.space else config.points()
        return self.expander.check(points, [lineage for lineage, _ in self._families])

    def _nodes(self, trials: Sequence[Trial]) -> list[Node]:
        parents = {lineage.key: own for lineage, own in self._families}
        return [Node(self, trial, parents[trial.lineage.key]) for trial in trials]

    def _placed(self, trials: Sequence[Trial]) -> list[Node]:
        nodes = self._nodes(self.ledger.place(trials, lambda *arguments: self.expander.trial(*arguments)))
        for node, is_done in zip(nodes, self.ledger.finished([node.trial for node in nodes]), strict=True):
            node.state = "done" if is_done else "to do"
            node.require_parents()
        return nodes

    def _lineage(self, parents: Sequence[Node], others: Mapping[Need, list[Node]], is_pending: bool = False) -> Lineage:
        if not self.needs:
            return Lineage()
        runs = {**{need: [node] for (need, _), node in zip(self._paired, parents, strict=True)}, **others}
        seen = {
            need: [lineages.Parent(own.stage.name, own.stage.expander.config, own.trial, own.run) for own in nodes]
            for need, nodes in runs.items()
        }
        is_changing = self.ledger.options.trains and any(own.trial.is_changed and not own.is_done for own in parents)
        return dataclasses.replace(lineages.of(self.expander.config, seen, is_pending), is_changing=is_changing)

    def _plan_search(self, space: Space) -> None:
        """Any change that could alter a score begins another search, and undoing the change finds the first again."""
        record, folder = self.ledger.record, None if self.ledger.options.restart else self.ledger.folder
        scored = [node.trial.scored_identity for node in self.examples]
        identity = hashlib.sha256(repr((scored, space.distributions, space.attributes)).encode()).hexdigest()[:8]
        if identity not in record.searches:
            # Data that has gone, or another version of expkit, gives the present search another identity.
            present = next((entry.search for entry in record.current() if entry.search), None)
            is_accepted = self.ledger.options.mode == "accept"
            if present and (is_accepted or self._has_finished(Search(space, present, folder))):
                record.searches[identity] = present
            else:
                record.searches[identity] = f"search-{identity}.db" if record.searches or present else FIRST_DATABASE
        self.search = Search(space, record.searches[identity], folder)
        for number, point in self.search.complete.items():
            self._complete.update(self._add_trial(number, point))
        self._draw(self.search)

    def _has_finished(self, search: Search) -> bool:
        """True if a stored search has this stage's method, and its complete trials are finished runs of this stage."""
        if not (search.has_same_method and search.complete):
            return False
        families = [lineage for lineage, _ in self._families]
        points = (own for point in search.complete.values() for own in self.expander.config.repeats(point))
        trials = self.expander.trials({repr(own): own for own in points}.values(), families)
        return self.ledger.has_finished(trials, self.expander.trial)


def _agree(parents: Sequence[Node], winners: Iterable[Node]) -> bool:
    """Whether runs of several stages belong together: they have the same ancestors, and the same seed and fold.

    Where they descend from a stage that a winner of `study.best_of` does too, they must have the winner's setting.
    """
    won = {key: text for node in winners for key, text in setting(node.labels)}
    if any(won.get(key, text) != text for parent in parents for key, text in setting(parent.labels)):
        return False
    chosen: dict[str, object] = {}
    for parent in parents:
        facts: dict[str, object] = {node.stage.name: node for node in (parent, *parent.ancestors())}
        facts |= {f":{key}": text for key, text in parent.trial.settings.items() if key in (SEED, FOLD)}
        if any(chosen.setdefault(key, fact) != fact for key, fact in facts.items()):
            return False
    return True
