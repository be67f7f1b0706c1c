"""Writes a session's present weights as a checkpoint or an export, each with their origin."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from expkit.config.spec import Spec
from expkit.export.saved_model import Exporter, Stamp
from expkit.protocols import heads_of
from expkit.runs import configs, origin
from expkit.runs.directory import RunDirectory
from expkit.runs.origin import Training
from expkit.runs.predictions import stored_decisions
from expkit.runs.record import Record
from expkit.runtime import strategies
from expkit.session.checkpoint import Checkpoint, Variables
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.session.session import Session


@dataclasses.dataclass(frozen=True)
class ModelWriter:
    """Writes a session's weights. Reuse it, since the first export builds and traces a second model.

    Attributes:
        origin_of: Returns what produced the weights that the model has at a step.
    """

    session: Session
    origin_of: Callable[[int], Training]

    @classmethod
    def of_checkpoint(cls, spec: Spec, checkpoint: Checkpoint, run: RunDirectory) -> "ModelWriter":
        """Restores the checkpoint on the CPU, so the hardware that trained it need not be present."""
        provenance = Provenance.of(spec)
        devices = Devices.configure(provenance.experiment, strategy=lambda: strategies.one_device("CPU"))
        session, record = Session.restored(provenance, devices, checkpoint), Record.read(run)
        wanted, heads = provenance.experiment.fitting, heads_of(session.task)
        session.built.decisions.update(stored_decisions(run, checkpoint.step, wanted, heads))
        return cls(session, lambda _: checkpoint.training(record))

    @functools.cached_property
    def exporter(self) -> Exporter:
        built = self.session.built
        return Exporter(*built.for_export(), built.model, built.data, self._stamp, built.decisions)

    def checkpoint(self, step: int, state: dict[str, Any], variables: Variables) -> Checkpoint:
        built, seen = self.session.built, self.session.datasets.exposure.name
        checkpoint = Checkpoint.capture(step, built.data, state, variables, built.memory)
        return dataclasses.replace(checkpoint, origin=self.origin_of(step).as_json(with_config=True), seen=seen)

    def _stamp(self, step: int) -> Stamp:
        """An export names the config that trained its weights, and lists how its own model departs from that."""
        weights, provenance = self.origin_of(step), self.session.provenance
        changes = origin.differences(weights.inputs, origin.for_training(provenance.config_inputs))
        model = provenance.spec.keys_behind(*origin.MODEL_PARAMETERS)
        overrides = [str(change) for change in changes if change.key in model or origin.is_code(change.key)]
        edited = map(str, provenance.files.warn_of_changes(weights.inputs))
        overrides = list(dict.fromkeys([*overrides, *edited]))
        config = weights.config if changes and weights.config else configs.text(provenance.spec, defaults=True)
        if notes := overrides if weights.config else list(map(str, changes)):
            heading = "This config trained the weights, and the export was built with these changes:"
            if not weights.config:
                heading = "This config has these changes from the one that trained the weights:"
            config = "".join(f"# {line}\n" for line in (heading, *(f"  {note}" for note in notes))) + config
        return Stamp(config, {"weights": weights.as_json(), "overrides": overrides})
