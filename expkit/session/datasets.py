"""The data sets as one model sees them: checked against it, without what it has seen, and in batches."""

import functools
import re
from collections.abc import Mapping

import tensorflow as tf

from expkit.data import DataInfo, Source, evaluation_batches, training_batches
from expkit.data.leakage import ScoredSet
from expkit.data.pipeline import Batching, Prepare
from expkit.data.scans import source as scans
from expkit.data.tabular.source import as_trained
from expkit.errors import UsageError, suggest
from expkit.experiment import TRAINING_SET
from expkit.protocols import FROZEN_FEATURES, ChoosesBatching, HasFrozenPart
from expkit.runtime.tracing import user_code
from expkit.session.builder import BuiltModel
from expkit.session.exposure import Exposure
from expkit.session.frozen import FrozenFeatures
from expkit.session.provenance import Provenance


class DataSets:
    """Opens each data set when it is first needed.

    Args:
        caches_features: False for a trial of a few steps, which must not compute the features of a whole data set.

    Attributes:
        exposure: Which examples the model's present weights have seen.
    """

    def __init__(self, provenance: Provenance, built: BuiltModel, caches_features: bool = True) -> None:
        self._sources, self._built, self._caches_features = provenance.sources, built, caches_features
        self._provenance = provenance
        self.exposure = Exposure(provenance.spec, provenance.sources, built.experiment.score_seen)

    @property
    def training(self) -> Source:
        return self._sources.training

    @functools.cached_property
    def evaluation(self) -> dict[str, Source]:
        sources = {}
        for name, source, _ in self._sources.evaluation:
            if name in sources:
                raise UsageError(f"Experiment.eval_data has two sets named '{name}'.")
            if name == "train" or not re.fullmatch(r"\w[\w.+-]*", name):
                raise UsageError(
                    f"Experiment.eval_data cannot have a set named {name!r}. Use letters, digits and _.+-, and "
                    "not 'train', under which the training logs stand."
                )
            sources[name] = source = as_trained(source, self._built.data)
            _require_fit(name, source.info, "the training data", self._built.data)
            for other, reference in self._sources.reference.items():
                _require_fit(name, source.info, f"the reference set '{other}'", reference[0].info)
        return sources

    @property
    def test_splits(self) -> Mapping[str, bool]:
        """Whether each evaluation set is a test split."""
        return {name: self._provenance.test_splits[name] for name in self.evaluation}

    def scored(self, name: str) -> ScoredSet:
        """Returns what a score of the present weights may count of the evaluation set `name`."""
        return self.exposure.scored(name, self.evaluation[name])

    def reference(self, name: str) -> Source:
        """Returns the set that a metric reads first."""
        if name in self._sources.reference:
            return self._sources.reference[name][0]
        if name != TRAINING_SET:
            hint = suggest(name, [*self._sources.reference, TRAINING_SET])
            raise UsageError(f"A metric reads the set '{name}', which Experiment.reference_data lacks.{hint}")
        # A result records the training data that the weights saw, so a score on other data would be mislabelled.
        now, trained = self.training.info, self._built.data
        if (now.examples, now.fingerprint) != (trained.examples, trained.fingerprint):
            raise UsageError(
                "A metric reads the training data, which is no longer what trained these weights. To score against "
                "other data, name it in Experiment.reference_data."
            )
        return self.training

    def overview(self) -> str:
        """Returns a line about each data set that can describe itself, or ''."""
        sets = {TRAINING_SET: self.training, **self.evaluation}
        lines = {name: source.overview(None) for name, source in sets.items()}
        return "".join(
            f"\n  {name}: {sets[name].info.examples:,} examples; {line}" for name, line in lines.items() if line
        )

    def cached(self, source: Source, examples: int, name: str) -> Source:
        """Returns the first `examples` as the task's frozen features, if those can be cached, or else `source`."""
        return self._frozen.of(source, examples, name) if self._caches_features and self._frozen else source

    def training_batches(
        self, first_step: int, context: tf.distribute.InputContext, raw: bool = False
    ) -> tf.data.Dataset:
        """Returns one input pipeline's endless per-replica batches. With `raw`, they are never cached features."""
        source = self.training if raw else self.cached(self.training, self.training.info.examples, TRAINING_SET)
        return training_batches(
            source,
            seed=self._built.experiment.seed,
            batch_size=self._built.budget.batch_size,
            first_step=first_step,
            context=context,
            prepare=self._prepare(source),
            padding=self._batching(source).padding,
        )

    def batch_specs(self) -> dict[str, tf.TensorSpec]:
        """Describes one replica's share of a training batch."""
        context = tf.distribute.InputContext(num_replicas_in_sync=self._built.devices.replicas)
        return self.training_batches(0, context).element_spec

    def evaluation_batches(
        self, source: Source, examples: int, batch_size: int, context: tf.distribute.InputContext
    ) -> tf.data.Dataset:
        seed, prepare = self._built.experiment.seed, self._prepare(source)
        return evaluation_batches(
            source,
            seed=seed,
            batch_size=batch_size,
            context=context,
            prepare=prepare,
            examples=examples,
            exact=self._batching(source).exact,
        )

    def _batching(self, source: Source) -> Batching:
        task = self._built.task
        return task.batching(source) if isinstance(task, ChoosesBatching) else Batching()

    def _prepare(self, source: Source) -> Prepare:
        if FROZEN_FEATURES in source.info.features and self._frozen:  # Cached features come from prepared examples.
            return lambda example, rng, training: example
        return user_code(self._built.task.prepare)

    @functools.cached_property
    def _frozen(self) -> FrozenFeatures | None:
        task, model, devices = self._built.task, self._built.model, self._built.devices
        function = task.frozen_part(model) if isinstance(task, HasFrozenPart) else None
        if not function or devices.workers.count > 1 or devices.kind == "TPU":  # Workers would wait for each other.
            return None
        return FrozenFeatures(task, model, function, devices.names[0], self._built.experiment.seed)


def _require_fit(name: str, data: DataInfo, other_title: str, other: DataInfo) -> None:
    """Refuses an evaluation set that means something else than the `other` data."""
    if data.class_names and other.class_names not in ((), data.class_names):
        raise UsageError(
            f"Experiment.eval_data: the classes of '{name}' ({_abridge(data.class_names)}) are not those of "
            f"{other_title} ({_abridge(other.class_names)})."
        )
    if "decoder" in data.facts.keys() & other.facts.keys():
        own, theirs = (one.facts["decoder"] for one in (data, other))
        if any(own[key] != theirs[key] for key in ("stored_bands", "bands", "is_eight_bit")):
            raise UsageError(
                f"Experiment.eval_data: the images of '{name}' have another depth or other bands than {other_title}."
            )
    if (
        data.class_names
        and other.class_names
        and data.facts.get("target", {}).get("kind") != other.facts.get("target", {}).get("kind")
    ):
        raise UsageError(
            f"Experiment.eval_data: '{name}' has another kind of label than {other_title}. "
            "Set dataset.image_folder.kind."
        )
    if scans.FACTS in data.facts.keys() & other.facts.keys() and (unlike := scans.mismatch(data.facts, other.facts)):
        raise UsageError(f"Experiment.eval_data: '{name}' and {other_title} have {unlike}.")


def _abridge(names: tuple[str, ...]) -> str:
    return ", ".join(names[:12]) + (f", and {len(names) - 12} more" if len(names) > 12 else "")
