"""An experiment's built parts, together."""

import dataclasses
from typing import Any

import keras

from expkit.build_facts import Memory
from expkit.config.spec import Spec
from expkit.session.builder import BuiltModel
from expkit.session.checkpoint import Checkpoint, collecting_parents
from expkit.session.datasets import DataSets
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.task import Task


@dataclasses.dataclass(frozen=True)
class Session:
    """Joins the parts for the loop and for actions. Other code takes only the parts that it needs."""

    provenance: Provenance
    built: BuiltModel
    datasets: DataSets

    @classmethod
    def of(cls, spec: Spec) -> "Session":
        """Returns the session of a new run, on this process's own devices."""
        provenance = Provenance.of(spec)
        return cls.for_training(provenance, Devices.configure(provenance.experiment), {})

    @classmethod
    def for_training(
        cls, provenance: Provenance, devices: Devices, memory: Memory, caches_features: bool = True
    ) -> "Session":
        """Builds an untrained model for the training data, with the `memory` of the checkpoint to resume from."""
        sources = provenance.sources
        # Opening a data set seeds the global generators, which must not happen between `build` and `initialize`.
        _ = sources.evaluation, sources.reference
        built = BuiltModel.on(devices, sources.training.info, memory)
        return cls(provenance, built, DataSets(provenance, built, caches_features))

    @classmethod
    def restored(cls, provenance: Provenance, devices: Devices, checkpoint: Checkpoint) -> "Session":
        """Builds the checkpoint's model, with its weights. It never opens the training set."""
        built = BuiltModel.on(devices, checkpoint.data, checkpoint.memory)
        session = cls(provenance, built, DataSets(provenance, built))
        session.restore(checkpoint)
        return session

    @property
    def task(self) -> Task:
        return self.built.task

    @property
    def model(self) -> keras.Model:
        return self.built.model

    def restore(self, checkpoint: Checkpoint) -> None:
        """Gives the model the weights of a checkpoint of the same run."""
        checkpoint.restore_weights(self.model, averaged=self.built.experiment.ema_decay is not None)
        self.datasets.exposure.restore(checkpoint)

    def begin_training(self, checkpoint: Checkpoint | None) -> dict[str, Any] | None:
        """Gives a new run its first weights, and returns where they are from. It notes what the weights will have seen.

        Raises `UsageError` if that leaves nothing of an evaluation set.
        """
        with collecting_parents() as loaded:
            source = None if checkpoint else self.task.initialize(self.model)
        parents = [*self.built.parents, *loaded]
        drawn = self.built.budget.total_steps * self.built.budget.batch_size
        self.datasets.exposure.train(checkpoint, parents, self.task.reads_labels, self.datasets.evaluation, drawn)
        return source
