"""An experiment's parts, built from its config."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import keras
import tensorflow as tf

from expkit.config.settings import Settings
from expkit.config.spec import Spec
from expkit.data import DataInfo, Source, training_batches
from expkit.data.leaving_out import Scored
from expkit.errors import UsageError, suggest
from expkit.experiment import TRAINING_SET, Experiment
from expkit.export.saved_model import Exporter, Stamp
from expkit.optimizers.budget import Budget
from expkit.runs import configs, origin
from expkit.runs.directions import Direction
from expkit.runs.files import Files
from expkit.runs.origin import Training
from expkit.runs.record import Record
from expkit.runtime import batch_norm, internals, machine, patches, precision, startup, strategies
from expkit.runtime.tracing import user_code
from expkit.runtime.workers import Workers
from expkit.session import build_facts, building, distribution, parents
from expkit.session.build_facts import Memory
from expkit.session.building import expect
from expkit.session.checkpoint import Checkpoint, Variables
from expkit.session.exposure import Exposure
from expkit.session.frozen import FrozenFeatures
from expkit.session.sources import Sources, require_fit
from expkit.task import Task

log = logging.getLogger(__name__)

_CACHES_FEATURES = "expkit.caches_features"


class Session:
    """Builds each part when it is first needed.

    Args:
        memory: The build facts stored in a checkpoint.
        data: A checkpoint's description of the training set, which saves opening it.
        trains: Join the other workers, if there are any. Every other mode works alone.
        on_cpu: Ignore the strategy, whose hardware need not be present.
        strategy: Replaces the config's.

    Attributes:
        origin: What produces the weights of the steps that this session trains. The trainer sets it.
        directions: What the metrics have declared, once they have scored a batch.
    """

    def __init__(
        self,
        spec: Spec,
        memory: Memory | None = None,
        data: DataInfo | None = None,
        *,
        trains: bool = False,
        on_cpu: bool = False,
        strategy: tf.distribute.Strategy | None = None,
    ) -> None:
        startup.load()
        self.spec = spec
        self.experiment: Experiment = spec.root()
        # First, since devices can be configured only until TensorFlow runs an op.
        with contextlib.nullcontext() if trains else strategies.alone():
            self.strategy = strategy or (
                strategies.one_device("CPU") if on_cpu else expect(self.experiment.strategy, tf.distribute.Strategy)
            )
        self.workers = Workers(self.strategy)
        self.replicas: int = self.strategy.num_replicas_in_sync
        if self.experiment.eager and (self.replicas > 1 or self.experiment.xla is True):
            raise UsageError(
                "Experiment.eager needs Experiment.strategy = @strategy.one_device, and no Experiment.xla."
            )
        self.devices: list[str] = list(self.strategy.extended.worker_devices)
        scale = self.replicas if self.experiment.scale_rate_with_replicas else 1
        self.learning_rate = self.experiment.learning_rate * scale
        internals.set_op_determinism(self.experiment.deterministic_ops)
        if not self.experiment.tensor_float_32:
            precision.forbid_tensor_float_32()
        patches.apply_to_tensorflow(self.experiment.patches)
        self.memory = build_facts.of_new_run() if memory is None else memory
        self._data = data
        self.sources = Sources(self.experiment)
        self.files = Files(spec)
        self.exposure = Exposure(spec, self.sources, self.experiment.score_seen)
        self.origin: Training | None = None
        self.directions: dict[str, Direction] = {}
        self._restored: tuple[int, Training] | None = None

    @functools.cached_property
    def precision(self) -> str:
        """It depends on `memory`, so ask only once that is the checkpoint's."""
        return precision.resolve(self.experiment.precision, self.devices, build_facts.has_new_arithmetic(self.memory))

    @property
    def train_source(self) -> Source:
        return self.sources.training

    @property
    def data(self) -> DataInfo:
        return self._data or self.train_source.info

    @functools.cached_property
    def eval_sources(self) -> dict[str, Source]:
        sources = {}
        for name, source, _ in self.sources.evaluation:
            if name in sources:
                raise UsageError(f"Experiment.eval_data has two sets named '{name}'.")
            if name == "train" or not re.fullmatch(r"\w[\w.+-]*", name):
                raise UsageError(
                    f"Experiment.eval_data cannot have a set named {name!r}. Use letters, digits and _.+-, and "
                    "not 'train', under which the training logs stand."
                )
            sources[name] = source
            require_fit(name, source.info, "the training data", self.data)
            for other, reference in self.sources.reference.items():
                require_fit(name, source.info, f"the reference set '{other}'", reference[0].info)
        return sources

    def scored(self, name: str) -> Scored:
        """Returns what a score of the present weights may count of the evaluation set `name`."""
        return self.exposure.scored(name, self.eval_sources[name])

    @functools.cached_property
    def test_splits(self) -> dict[str, bool]:
        """Whether each evaluation set is one, by its name."""
        return origin.sets_of(self.sources.evaluation_inputs)

    def reference_source(self, name: str) -> Source:
        """Returns the set that a metric reads first."""
        if name in self.sources.reference:
            return self.sources.reference[name][0]
        if name != TRAINING_SET:
            hint = suggest(name, [*self.sources.reference, TRAINING_SET])
            raise UsageError(f"A metric reads the set '{name}', which Experiment.reference_data lacks.{hint}")
        # Only the origin of the weights describes the training data, so no other data may stand in for it.
        now, trained = self.train_source.info, self.data
        if (now.examples, now.fingerprint) != (trained.examples, trained.fingerprint):
            raise UsageError(
                "A metric reads the training data, which is no longer what trained these weights. To score against "
                "other data, name it in Experiment.reference_data."
            )
        return self.train_source

    @functools.cached_property
    def budget(self) -> Budget:
        e = self.experiment
        batch_size = e.batch_size_per_replica * self.replicas if e.batch_size_per_replica else e.batch_size
        return Budget.plan(self.data.examples, batch_size, e.train_steps, e.train_epochs, e.steps_per_epoch)

    @property
    def hardware_choices(self) -> dict[str, Any]:
        """The values that decide the weights and that the config may leave to the hardware."""
        choices = {"batch size": self.budget.batch_size, "rate": self.learning_rate, "precision": self.precision}
        return choices | ({} if self.experiment.global_batch_norm else {"batch norm groups": self.replicas})

    @property
    def prefers_xla(self) -> bool:
        """'auto' tries XLA on GPUs only: it is slower on a CPU, and a TPU always compiles."""
        if self.experiment.xla != "auto":
            return self.experiment.xla
        return not self.experiment.eager and all("GPU" in device for device in self.devices)

    @property
    def task(self) -> Task:
        return self._built[0]

    @property
    def model(self) -> keras.Model:
        return self._built[1]

    @functools.cached_property
    def _built(self) -> tuple[Task, keras.Model]:
        with parents.collecting(self.sources.parents):
            task, model = self._build(self.precision, self.strategy.scope)
        patches.apply_to_gradients(building.patches_of(self.experiment, self.memory))
        if self.replicas > 1:
            # The order in which a ring adds up three or more terms depends on the length of the vector, so packing
            # would change the bits of a run on CPUs.
            keeps_order = self.workers.count > 1 and self.replicas > 2 and "CPU" in self.devices[0]
            packed = "packed_batch_norm" in self.experiment.patches and not keeps_order
            batch_norm.set_synchronized(model, self.experiment.global_batch_norm, packed)
        return task, model

    @functools.cached_property
    def exporter(self) -> Exporter:
        trained, config = self.model, configs.text(self.spec, defaults=True)
        return Exporter(*self._build("float32", contextlib.nullcontext), trained, self.data, config, self._stamp)

    def _stamp(self, step: int) -> Stamp | None:
        """An export names the config that trained its weights, and lists how its own model departs from that."""
        if not (weights := self.origin_of(step)):
            return None
        changes = origin.differences(weights.inputs, origin.for_training(self.config_inputs))
        model = self.spec.keys_behind(*origin.MODEL_PARAMETERS)
        overrides = [str(change) for change in changes if change.key in model or origin.is_code(change.key)]
        edited = map(str, self.files.warn_of_changes(weights.inputs))
        overrides = list(dict.fromkeys([*overrides, *edited]))
        config = weights.config if changes and weights.config else configs.text(self.spec, defaults=True)
        if notes := overrides if weights.config else list(map(str, changes)):
            heading = "This config trained the weights, and the export was built with these changes:"
            if not weights.config:
                heading = "This config has these changes from the one that trained the weights:"
            config = "".join(f"# {line}\n" for line in (heading, *(f"  {note}" for note in notes))) + config
        return Stamp(config, {"weights": weights.as_json(), "overrides": overrides})

    def _build(
        self, policy: str, scope: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> tuple[Task, keras.Model]:
        data = self.data
        keras.utils.set_random_seed(self.experiment.seed)
        with building.policy(policy), scope():
            return building.build(self.experiment, data, self.memory)

    def capture(self, step: int, state: dict[str, Any], variables: Variables) -> Checkpoint:
        weights = self.origin_of(step)
        checkpoint = Checkpoint.capture(step, self.data, state, variables, self.memory)
        made_by = weights.as_json(with_config=True) if weights else None
        return dataclasses.replace(checkpoint, origin=made_by, seen=self.exposure.name)

    @classmethod
    def restored(
        cls, spec: Spec, checkpoint: Checkpoint, on_cpu: bool = False, record: Record | None = None
    ) -> "Session":
        """Returns a session whose model has the checkpoint's weights. It never opens the training set."""
        session = cls(spec, on_cpu=on_cpu)
        session.restore(checkpoint, record)
        return session

    def restore(self, checkpoint: Checkpoint, record: Record | None = None) -> None:
        """Gives the model the checkpoint's weights. With the `record` of their run, it also knows their origin."""
        if "_built" not in vars(self):
            self.memory, self._data = checkpoint.memory, checkpoint.data
        checkpoint.restore_weights(self.model, averaged=self.experiment.ema_decay is not None)
        self.exposure.restore(checkpoint)
        if record:
            self.continue_from(checkpoint.step, checkpoint.training(record))

    def begin_training(self, checkpoint: Checkpoint | None) -> dict[str, Any] | None:
        """Gives a new run its first weights, and returns where they are from. It notes what the weights will have seen.

        Raises `UsageError` if that leaves nothing of an evaluation set.
        """
        task, model = self._built
        with parents.collecting(self.sources.parents):
            parent = None if checkpoint else task.initialize(model)
        self.exposure.train(checkpoint, task.reads_labels, self.eval_sources)
        return parent

    def continue_from(self, step: int, weights: Training) -> None:
        """Notes that the weights of `step` were not trained by this session."""
        self._restored = step, weights

    def origin_of(self, step: int) -> Training | None:
        if self._restored and self._restored[0] == step:
            return self._restored[1]
        return self.origin.having_read(self.files.inputs()) if self.origin else None

    @functools.cached_property
    def config_inputs(self) -> Settings:
        """The settings and the code."""
        return origin.of_config(self.spec)

    @property
    def inputs(self) -> Settings:
        """The settings, the code, the files and all of the data, which it opens."""
        return self.evaluation_inputs | self.sources.training_inputs

    @property
    def evaluation_inputs(self) -> Settings:
        """`inputs` without the training data."""
        return self.config_inputs | self.files.inputs() | self.sources.evaluation_inputs

    @property
    def score_inputs(self) -> Settings:
        """The settings, data, code and files that decide the scores of given weights."""
        return origin.for_scores(self.evaluation_inputs, self.spec)

    def begin_to_cache(self) -> None:
        """Lets a new run cache the task's `frozen_part`. Checkpoints remember that, so older runs keep their bits."""
        if self.task.frozen_part(self.model):
            self.memory[_CACHES_FEATURES] = True

    def cached(self, source: Source, examples: int, name: str) -> Source:
        """Returns the first `examples` as the task's frozen features, if this run caches those, or else `source`."""
        return self._frozen.of(source, examples, name) if self.memory.get(_CACHES_FEATURES) and self._frozen else source

    @functools.cached_property
    def _frozen(self) -> FrozenFeatures | None:
        function, device = self.task.frozen_part(self.model), self.devices[0]
        if not function or self.workers.count > 1 or "TPU" in device:  # They would have to wait for each other.
            return None
        return FrozenFeatures(self.task, self.model, function, device, self.experiment.seed)

    def training_batches(
        self, first_step: int, context: tf.distribute.InputContext, raw: bool = False
    ) -> tf.data.Dataset:
        """Returns one input pipeline's endless per-replica batches. With `raw`, they are never cached features."""
        source = self.train_source
        return training_batches(
            source if raw else self.cached(source, source.info.examples, TRAINING_SET),
            seed=self.experiment.seed,
            batch_size=self.budget.batch_size,
            first_step=first_step,
            context=context,
            prepare=user_code(self.task.prepare),
            always_prepare=self.task.always_prepare,
        )

    def distribute(self, batches: distribution.Batches) -> Iterable[Any]:
        return distribution.distribute(self.strategy, batches)

    def overview(self) -> str:
        """Returns a line about each data set that can describe itself, or ''."""
        sets = {TRAINING_SET: self.train_source, **self.eval_sources}
        lines = {name: source.overview(None) for name, source in sets.items()}
        return "".join(
            f"\n  {name}: {sets[name].info.examples:,} examples; {line}" for name, line in lines.items() if line
        )

    def describe(self) -> dict[str, Any]:
        """Returns the facts besides the config on which bit-identical results depend."""
        pool = tf.config.threading.get_intra_op_parallelism_threads() or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0)
        return {
            "strategy": type(self.strategy).__name__,
            "replicas": self.replicas,
            "workers": self.workers.count,
            "devices": self.devices,
            "precision": self.precision,
            "tensor_float_32": precision.uses_tensor_float_32(self.devices),
            "threads": pool or machine.cores(),
            "onednn": "1" if internals.uses_onednn() else "0",
        }
