"""Says how an experiment would run on one GPU and on several, by tracing it for GPUs that need not exist."""

import dataclasses
import logging
from collections.abc import Iterable

import tensorflow as tf

from expkit.build_facts import Memory
from expkit.errors import UsageError
from expkit.evaluation.evaluator import Evaluator
from expkit.experiment import Experiment
from expkit.runtime import console, gpu_ops, process_state, strategies
from expkit.runtime.tracing import graph
from expkit.session.builder import BuiltModel
from expkit.session.devices import Devices
from expkit.session.provenance import Provenance
from expkit.session.session import Session
from expkit.training import compiling
from expkit.training.compiling import Extent, Verdict
from expkit.training.step import TrainStep
from expkit.training.updater import Updater

log = logging.getLogger(__name__)

_COUNTS = range(2, 9)
_MOST_LISTED = 6


@dataclasses.dataclass(frozen=True)
class Forecast:
    """How training and evaluation would run on some number of GPUs.

    Attributes:
        is_compiled: Whether the config would use what XLA can compile.
        on_cpu: The ops that have no GPU kernel, and that XLA does not compile.
        refusing: The ops that raise under op determinism, and that XLA does not compile.
        collectives: How many each replica takes part in, in one step or one accumulated part of it.
    """

    verdict: Verdict
    is_compiled: bool
    precision: str
    on_cpu: list[str]
    refusing: list[str]
    collectives: int


def forecast(provenance: Provenance, gpus: int, memory: Memory) -> Forecast:
    """Builds the experiment for `gpus` GPUs, and traces a step of training and of evaluation."""
    with process_state.restored(), console.muted():
        devices = Devices.configure(provenance.experiment, strategy=lambda: strategies.imagined(gpus))
        session = Session.for_training(provenance, devices, memory, caches_features=False)
        built, datasets = session.built, session.datasets
        updater, specs = Updater(built, datasets.training), datasets.batch_specs()
        step = TrainStep(built, updater, xla=True)
        verdict = compiling.judge(built, step, specs)
        is_compiled = devices.prefers_xla and verdict.extent is not Extent.NOTHING
        if not is_compiled or verdict.extent is Extent.MODEL:
            step = TrainStep(built, updater, is_compiled, model_only=True)
        arguments = compiling.numeric(specs) if is_compiled else specs, tf.TensorSpec([], tf.int64), tf.TensorSpec([])
        training = gpu_ops.of_function(graph(step).get_concrete_function(*arguments))
        # Evaluation is never compiled, and has the same ops on any number of GPUs.
        sets = list(datasets.evaluation)[:1] if gpus == 1 else []
        evaluation = [op for name in sets for op in gpu_ops.of_function(Evaluator(built, datasets).traced(name))]
    layers = compiling.layer_names(built)
    described = [(op, "") for op in training if not op.is_compiled] + [(op, ", in evaluation") for op in evaluation]
    return Forecast(
        verdict,
        is_compiled,
        devices.precision,
        on_cpu=list(dict.fromkeys(op.describe(layers) + when for op, when in described if not op.has_kernel())),
        refusing=list(dict.fromkeys(op.describe(layers) + when for op, when in described if op.refuses_determinism())),
        collectives=sum(op.node.op.startswith("Collective") and op.node.device.endswith(":0") for op in training),
    )


def report(provenance: Provenance, built: BuiltModel) -> None:
    """Logs the forecasts for one GPU and for the fewest that can share the batch, and warns of what would fail."""
    experiment, size = built.experiment, built.budget.batch_size
    counts = [n for n in _COUNTS if experiment.batch_size_per_replica or not size % (n * experiment.accumulation_steps)]
    for gpus in [1, *counts[:1]]:
        where = "one GPU" if gpus == 1 else f"{gpus} GPUs"
        try:
            found = forecast(provenance, gpus, built.memory)
        except (UsageError, RuntimeError, TypeError, ValueError) as error:
            log.warning("On %s, this experiment would fail before its first step: %s", where, error)
            continue
        rows = _rows(found, experiment)
        if gpus > 1:
            rows["collectives"] = (
                f"{found.collectives} in {'each part of ' if experiment.accumulation_steps > 1 else ''}a step"
            )
            rows["batch size"] = f"can be shared by {_series(counts)} of up to {_COUNTS[-1]} GPUs"
        log.info("On %s (traced, not run):\n%s", where, console.columns(rows))
        for failure in _failures(found, experiment):
            log.warning("On %s, this experiment would fail: %s", where, failure)
    if not counts:
        log.info("A batch of %d cannot be shared by %d to %d GPUs.", size, _COUNTS[0], _COUNTS[-1])


def _rows(found: Forecast, experiment: Experiment) -> dict[str, str]:
    verdict = found.verdict
    if verdict.extent is Extent.NOTHING:
        xla = f"off: {verdict.obstacle}"
    else:
        xla = (
            f"{'compiles' if found.is_compiled else 'off by Experiment.xla, but could compile'} {verdict.extent.value}"
        )
    is_rounded = found.precision == "float32" and experiment.tensor_float_32
    rows = {
        "XLA": xla,
        "precision": found.precision + (", with TensorFloat-32 matrix products from Ampere on" if is_rounded else ""),
        "no GPU kernel": _listed(found.on_cpu, "These run on the CPU, with a copy each way."),
        "not deterministic": _listed(found.refusing),
    }
    if found.is_compiled and verdict.scatters and experiment.deterministic_ops:
        rows["scatters"] = _listed(verdict.scatters, "With op determinism, XLA can run these serially.")
    return rows


def _failures(found: Forecast, experiment: Experiment) -> Iterable[str]:
    verdict = found.verdict
    if experiment.xla is True and verdict.extent is Extent.NOTHING and not verdict.needs_all_reduce:
        yield f"Experiment.xla is True, but {verdict.obstacle}."
    if experiment.deterministic_ops and found.refusing:
        yield (
            f"{found.refusing[0]} has no deterministic GPU kernel. Replace it, or set Experiment.deterministic_ops = "
            "False and do without an exact resume."
        )


def _listed(items: Iterable[str], consequence: str = "") -> str:
    if not (items := list(items)):
        return "none"
    more = [f"and {len(items) - _MOST_LISTED} more"] if len(items) > _MOST_LISTED else []
    return f"{'; '.join([*items[:_MOST_LISTED], *more])}. {consequence}".strip()


def _series(counts: list[int]) -> str:
    return " or ".join(filter(None, [", ".join(map(str, counts[:-1])), str(counts[-1])]))
