"""The root of every config."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast

import tensorflow as tf

from expkit import registry
from expkit.errors import UsageError
from expkit.optimizers.schedules import constant
from expkit.optimizers.standard import adam
from expkit.parameters import (
    ActionFactory,
    DatasetFactory,
    Evaluation,
    MetricFactory,
    NonNegativeFloat,
    NonNegativeInt,
    Operating,
    OptimizerFactory,
    OverriddenBy,
    PositiveFloat,
    PositiveInt,
    Range,
    ScheduleFactory,
    StrategyFactory,
    TaskFactory,
)
from expkit.runtime import strategies
from expkit.runtime.patches import ALL_PATCHES, Patch
from expkit.statistics.fitting import Fitting

T = TypeVar("T")

MAIN_SET = "eval"
TRAINING_SET = "train"

_BATCH = Range(at_least=1, at_most=2**24)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experiment:
    """What to train, on what, for how long, and what to record. docs/configs.md describes each setting."""

    task: TaskFactory
    train_data: DatasetFactory
    optimizer: OptimizerFactory = adam
    learning_rate: NonNegativeFloat = 1e-3
    schedule: ScheduleFactory = constant
    variable_groups: tuple[Mapping[str, Any], ...] = ()
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16", "auto"] = "float32"
    tensor_float_32: bool = True
    seed: Annotated[int, Range(at_least=0, below=2**32)] = 0
    batch_size: Annotated[int, _BATCH, OverriddenBy("batch_size_per_replica")] = 128
    batch_size_per_replica: Annotated[int | None, _BATCH] = None
    scale_rate_with_replicas: bool = False
    accumulation_steps: Annotated[int, _BATCH] = 1
    global_batch_norm: bool = True
    batch_norm_momentum: Annotated[float | None, Range(at_least=0, below=1)] = None
    clip_norm: PositiveFloat | None = None
    global_clip_norm: PositiveFloat | None = None
    ema_decay: Annotated[float | None, Range(above=0, below=1)] = None
    train_steps: NonNegativeInt | None = None
    train_epochs: Annotated[NonNegativeFloat, OverriddenBy("train_steps")] = 1.0
    steps_per_epoch: PositiveInt | None = None
    actions: tuple[ActionFactory, ...] = ()

    eval_data: Evaluation[Mapping[str, DatasetFactory] | None] = None
    reference_data: Evaluation[Mapping[str, DatasetFactory] | None] = None
    metrics: Evaluation[tuple[MetricFactory, ...]] = ()
    eval_batch_size: Evaluation[PositiveInt] = 256
    eval_steps: Evaluation[PositiveInt | None] = None
    score_seen: Evaluation[Literal["nothing", "unlabelled", "all"]] = "nothing"
    calibrate: Evaluation[bool] = False
    threshold_for: Evaluation[Literal["f1"] | Mapping[str, float] | None] = None
    positive_class: Evaluation[str | None] = None

    strategy: Operating[StrategyFactory] = strategies.auto
    trusted_network: Operating[bool] = False
    xla: Operating[bool | Literal["auto"]] = "auto"
    eager: Operating[bool] = False
    deterministic_ops: Operating[bool] = True
    patches: Operating[tuple[Patch, ...]] = ALL_PATCHES
    log_every: Operating[PositiveInt | None] = None
    log_every_epochs: Operating[Annotated[PositiveFloat | None, OverriddenBy("log_every")]] = None
    eval_every: Operating[PositiveInt | None] = None
    eval_every_epochs: Operating[Annotated[PositiveFloat | None, OverriddenBy("eval_every")]] = None
    checkpoint_every: Operating[PositiveInt | None] = None
    checkpoint_every_epochs: Operating[Annotated[PositiveFloat | None, OverriddenBy("checkpoint_every")]] = None
    checkpoint_every_minutes: Operating[PositiveFloat | None] = 30.0
    keep_checkpoints: Operating[PositiveInt | None] = 5
    keep_for_watchers: Operating[NonNegativeInt] = 20
    mirror: Operating[Path | str | None] = None
    histograms: Operating[bool] = False
    profile_steps: Operating[tuple[PositiveInt, PositiveInt] | None] = None

    @property
    def fitting(self) -> Fitting:
        """What is fitted to a classifier on validation data."""
        return Fitting(self.calibrate, self.threshold_for, self.positive_class)


COMPONENT = registry.Component("Experiment", Experiment)
registry.add(COMPONENT)


def instantiate(factory: Any, kind: Callable[..., T], *arguments: Any) -> T:
    """Calls a factory from the config, and checks that it returns an instance of the class `kind`."""
    made = factory(*arguments)
    if not isinstance(made, cast(type, kind)):
        hint = " Bind it to dataset.from_tf_data.function." if isinstance(made, tf.data.Dataset) else ""
        raise UsageError(f"{factory!r} must return a {kind.__name__}, but it returned a {type(made).__name__}.{hint}")
    return cast(T, made)
