"""Which examples a session's weights have seen, and so which its evaluation leaves out."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable

import numpy as np

from expkit import experiment
from expkit.config import gin_state, settings, spec, syntax
from expkit.config.spec import Spec
from expkit.data import Source, census, leakage, reading, splits
from expkit.data.identities import Identities
from expkit.data.leakage import ScoredSet
from expkit.errors import ExpkitError
from expkit.parameters import Role
from expkit.runs import checkpoints, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.record import Record
from expkit.runs.seen import Seen
from expkit.runtime import console, process_state
from expkit.session.checkpoint import Checkpoint
from expkit.session.sources import Sources

log = logging.getLogger(__name__)


class Exposure:
    """Knows what the weights have seen once `restore` or `train` has been called.

    Attributes:
        name: The name of the file that lists the seen examples, for checkpoints to store.
            None if the weights came without one.
    """

    def __init__(self, checked: Spec, sources: Sources, allowed: leakage.ScoreSeen) -> None:
        self._spec, self._sources, self._allowed = checked, sources, allowed
        self._find: Callable[[], Seen] = Seen
        self._identities: dict[int, Identities] = {}
        self._scored: dict[str, ScoredSet] = {}
        self.name: str | None = None

    @property
    def seen(self) -> Seen:
        return self._find()

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes on what the checkpoint's weights have seen. That is read only once it is needed."""
        if not (checkpoint.seen and checkpoint.seen == self.name):
            brief = checkpoint.without_tensors()
            self._find = functools.cache(lambda: _seen_by(brief, (self._spec, self._sources)))
            self.name, self._scored = checkpoint.seen, {}

    def train(
        self,
        checkpoint: Checkpoint | None,
        parents: Iterable[Checkpoint],
        reads_labels: bool,
        sets: dict[str, Source],
        drawn: int,
    ) -> None:
        """Adds the training data and the parents, and refuses evaluation `sets` of which nothing would be left.

        Args:
            drawn: The number of training examples that the run will have drawn at its end.
        """
        seen = _seen_by(checkpoint, (self._spec, self._sources)) if checkpoint else Seen()
        with_labels = reads_labels and _has_targets(self._sources.training)
        further, beyond_epoch = _further(self._sources.training, drawn, with_labels)
        seen |= beyond_epoch
        if not (checkpoint and checkpoint.seen and self._has_the_data_of(checkpoint)):
            training = self._identities_of(self._sources.training)
            seen |= Seen.of(training.marks(), with_labels)
            if further and training.later is not None:
                training = dataclasses.replace(training, later=np.setdiff1d(training.later, further.contents))
            for name, source in sets.items():
                leakage.require_one_epoch(name, self._identities_of(source), training)
        for parent in (*self._sources.parents, *parents):
            seen |= _seen_by(parent, None)
        self._find, self.name, self._scored = lambda: seen, seen.name, {}
        for name, source in sets.items():
            self.scored(name, source)

    def scored(self, name: str, source: Source) -> ScoredSet:
        """Returns the evaluation set `name` for the present weights. Raises `UsageError` if nothing is left of it."""
        if name not in self._scored:
            seen = self.seen | self._references if self._sources.reference else self.seen
            if len(self._sources.evaluation) > 1 and self._test_splits[name]:
                seen |= self._validation
            found = leakage.leave_out(name, source, self._identities_of(source), seen, self._allowed)
            if found.left_out.size and "." not in name:  # A suite would say the same for each of its sets.
                groups = int((~found.is_copy).sum())
                log.warning(
                    "Leaving out %s of the %s examples of '%s': %s of them were seen before, and the group of %s.",
                    *(f"{found.left_out.size:,}", f"{source.info.examples:,}", name),
                    *(f"{found.left_out.size - groups:,}", f"{groups:,} more"),
                )
            self._scored[name] = found
        return self._scored[name]

    @functools.cached_property
    def _references(self) -> Seen:
        """A metric looks its answers up in these sets, as a model recalls its training data."""
        return self._marks_of(source for source, _ in self._sources.reference.values())

    @functools.cached_property
    def _validation(self) -> Seen:
        """These sets choose checkpoints, settings and thresholds, so a test split is scored without their examples."""
        return self._marks_of(source for name, source, _ in self._sources.evaluation if not self._test_splits[name])

    @functools.cached_property
    def _test_splits(self) -> dict[str, bool]:
        return origin.sets_of(self._sources.evaluation_inputs)

    def _marks_of(self, sources: Iterable[Source]) -> Seen:
        marked = (Seen.of(self._identities_of(source).marks(), _has_targets(source)) for source in sources)
        return functools.reduce(Seen.__or__, marked, Seen())

    def _has_the_data_of(self, checkpoint: Checkpoint) -> bool:
        stored, now = (checkpoint.origin or {}).get("inputs", {}), self._sources.training_inputs
        return not origin.without_checksum(now) and all(
            key in stored and stored[key]["value"] == entry["value"] for key, entry in now.items()
        )

    def _identities_of(self, source: Source) -> Identities:
        if id(source) not in self._identities:
            with reading(source):
                self._identities[id(source)] = source.identities()
        return self._identities[id(source)]


def _has_targets(source: Source) -> bool:
    """Any second feature may be a target, whatever its name."""
    return len(census.substance(source.info.features)) > 1


def _further(source: Source, drawn: int, with_labels: bool) -> tuple[Identities | None, Seen]:
    """Returns what training draws from a stream that goes on beyond its epoch."""
    with reading(source):
        further, is_complete = source.further_identities(drawn)
    seen = Seen.of(further.marks(), with_labels) if further else Seen()
    return further, seen if is_complete else seen | Seen(unknown=("an endless pipeline",))


def _seen_by(checkpoint: Checkpoint, own_command: tuple[Spec, Sources] | None) -> Seen:
    """Reads the checkpoint's list. Without one, it opens the run's training data, if that is still the same.

    Args:
        own_command: The config and data of a command on that same run, whose paths are the present ones.
    """
    if file := checkpoint.seen_file():
        return Seen.read(file)
    assert checkpoint.folder
    run = next(run for run in map(RunDirectory, checkpoint.folder.parents) if run.exists())
    try:
        with process_state.restored(), gin_state.suspended(), console.muted():
            if own_command:
                return _recomputed(checkpoint, run, *own_command)
            process_state.preserve_generators()
            splits.follow(Record.read(run).divided_by)
            with spec.load(syntax.read([run.operative_config]), experiment.COMPONENT) as checked:
                return _recomputed(checkpoint, run, checked, Sources(checked.root()))
    except (ExpkitError, OSError) as error:
        log.warning("What %s has seen is not on record, and its data cannot be read: %s", run, error)
        return Seen(unknown=(run.path.name,))


def _recomputed(checkpoint: Checkpoint, run: RunDirectory, checked: Spec, sources: Sources) -> Seen:
    source, trained = sources.training, checkpoint.data
    with reading(source):
        seen = Seen.of(source.identities().marks(), _has_targets(source))
    seen |= _further(source, checkpoint.step * checked.root().batch_size, _has_targets(source))[1]
    changes = checkpoint.training(Record.read(run)).changes
    is_known = (source.info.examples, source.info.fingerprint) == (trained.examples, trained.fingerprint)
    is_known &= not any(origin.is_data(change["key"]) for change in changes)
    for key, paths in checked.paths.items():
        is_input = settings.role_of(checked.settings[key]) is Role.TRAINING and not origin.is_dataset_setting(key)
        for parent in map(RunDirectory, paths if is_input else ()):
            if parent.exists() and parent.path != run.path:
                seen |= _seen_by(Checkpoint.read(checkpoints.find(parent, "latest"), ()), None)
            is_known &= parent.path.exists()
    return seen if is_known else seen | Seen(unknown=(run.path.name,))
