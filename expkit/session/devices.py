"""The devices that an experiment runs on, and the settings whose values depend on them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from expkit.data import DataInfo
from expkit.errors import UsageError
from expkit.experiment import Experiment, instantiate
from expkit.optimizers.budget import Budget
from expkit.runtime import device_memory, internals, machine, patches, precision, startup, strategies
from expkit.runtime.workers import Workers


@dataclasses.dataclass(frozen=True)
class Devices:
    experiment: Experiment
    strategy: tf.distribute.Strategy
    workers: Workers

    @classmethod
    def configure(
        cls, experiment: Experiment, *, trains: bool = False, strategy: Callable[[], Any] | None = None
    ) -> "Devices":
        """Call it before reading a checkpoint, since devices can be configured only until TensorFlow runs an op.

        Args:
            trains: Join the other workers, if there are any. Every other mode works alone.
            strategy: Replaces the config's, whose hardware then need not be present.
        """
        startup.load()
        with strategies.joining(experiment.trusted_network) if trains else strategies.alone():
            made = instantiate(strategy or experiment.strategy, tf.distribute.Strategy)
        if experiment.eager and (made.num_replicas_in_sync > 1 or experiment.xla is True):
            raise UsageError(
                "Experiment.eager needs Experiment.strategy = @strategy.one_device, and no Experiment.xla."
            )
        internals.set_op_determinism(experiment.deterministic_ops)
        if not experiment.tensor_float_32:
            precision.forbid_tensor_float_32()
        patches.apply_to_tensorflow(experiment.patches)
        return cls(experiment, made, Workers(made))

    @property
    def names(self) -> list[str]:
        """This worker's own devices."""
        return list(self.strategy.extended.worker_devices)

    @property
    def kind(self) -> str:
        """'CPU', 'GPU' or 'TPU'."""
        return tf.DeviceSpec.from_string(self.names[0]).device_type

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @functools.cached_property
    def precision(self) -> str:
        return precision.resolve(self.experiment.precision, self.names)

    @property
    def learning_rate(self) -> float:
        return self.experiment.learning_rate * (self.replicas if self.experiment.scale_rate_with_replicas else 1)

    @property
    def batch_size(self) -> int:
        per_replica = self.experiment.batch_size_per_replica
        return per_replica * self.replicas if per_replica else self.experiment.batch_size

    @property
    def choices(self) -> dict[str, Any]:
        """The values that decide the weights and that the config may leave to the hardware."""
        choices = {"batch size": self.batch_size, "rate": self.learning_rate, "precision": self.precision}
        return choices | ({} if self.experiment.global_batch_norm else {"batch norm groups": self.replicas})

    @property
    def prefers_xla(self) -> bool:
        """'auto' tries XLA on GPUs only: it is slower on a CPU, and a TPU always compiles."""
        if self.experiment.xla != "auto":
            return self.experiment.xla
        return not self.experiment.eager and all("GPU" in name for name in self.names)

    def budget(self, data: DataInfo) -> Budget:
        e = self.experiment
        return Budget.plan(data.examples, self.batch_size, e.train_steps, e.train_epochs, e.steps_per_epoch)

    def distribute(
        self, batches: Callable[[tf.distribute.InputContext], tf.data.Dataset], setting: str = "batch_size"
    ) -> Iterable[Any]:
        """Returns what `strategy.run` takes, from a function that gives one input pipeline's per-replica batches.

        Batches that the memory cannot hold are refused, with the advice to lower the experiment's `setting`.
        """

        def checked(context: tf.distribute.InputContext) -> tf.data.Dataset:
            dataset = batches(context)
            if self.kind != "GPU" or tf.config.get_visible_devices("GPU"):  # Imagined GPUs never get a batch.
                device_memory.require_room(dataset.element_spec, len(self.names), f"Experiment.{setting}")
            return dataset

        on_cpu = all("CPU" in name for name in self.names)
        if on_cpu and self.replicas == 1:  # The strategy's own iterator would halve a small model's speed.
            return checked(tf.distribute.InputContext())
        options = tf.distribute.InputOptions(experimental_fetch_to_device=not on_cpu)
        return self.strategy.distribute_datasets_from_function(checked, options)

    def describe(self) -> dict[str, Any]:
        """Returns the facts besides the config on which bit-identical results depend."""
        pool = tf.config.threading.get_intra_op_parallelism_threads() or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0)
        details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
        return {
            "strategy": type(self.strategy).__name__,
            "replicas": self.replicas,
            "workers": self.workers.count,
            "devices": self.names,
            "accelerators": ", ".join(sorted({own.get("device_name", "") for own in details})) or None,
            "precision": self.precision,
            "tensor_float_32": precision.uses_tensor_float_32(self.names),
            "threads": pool or machine.cores(),
            "onednn": "1" if internals.uses_onednn() else "0",
        }
