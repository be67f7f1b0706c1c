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
    """What to train, on what, for how long, and what to record.

    Attributes:
        task: Defines the model and the loss.
        train_data: The data set to train on.
        optimizer: Each update of the task gets its own instance.
        learning_rate: The base rate, which the schedule scales. Shipped configs set it to `%LEARNING_RATE`.
        schedule: How the learning rate changes over the run.
        variable_groups: Dicts that freeze variables, or give them their own learning rate or weight decay.
        precision: Float16 uses dynamic loss scaling, and an overflow on any replica skips the update on all. 'auto'
            chooses bfloat16 on a TPU, on a GPU of compute capability 8.0 or more, or on a CPU with `avx512_bf16`;
            float16 from 7.0; and otherwise float32. Losses, metrics and exports are always float32. A run cannot switch
            to or from float16 midway, since checkpoints hold the loss scale.
        tensor_float_32: Lets GPUs from Ampere on round the inputs of float32 matrix products to 10 bits of mantissa.
        seed: Determines the initial weights, the data order and the augmentation.
        batch_size: The global batch size, over all replicas. It is refused if the free memory cannot hold two batches.
        batch_size_per_replica: Overrides `batch_size`, which becomes this times the number of replicas.
        scale_rate_with_replicas: Multiplies the learning rate by the number of replicas.
        accumulation_steps: Splits each batch into this many parts, and accumulates their gradients for one update.
            Batch norm sees one part at a time.
        global_batch_norm: Takes batch norm's statistics over all replicas. False gives each replica its own.
        batch_norm_momentum: Replaces the momentum of every batch norm layer. expkit's own networks use 0.9.
        clip_norm: Clips each variable's gradient to this norm.
        global_clip_norm: Clips the global norm of all gradients to this value.
        ema_decay: The decay of a moving average of the weights and batch-norm statistics, which evaluation, actions and
            exports then use. After t steps it is capped at t/(t+9). Evaluate with None to score the raw weights.
        train_steps: The total number of steps. It overrides `train_epochs`.
        train_epochs: The number of epochs, rounded up to whole steps.
        steps_per_epoch: An upper limit on the steps of an epoch, for every setting that is given in epochs.
        actions: expkit's callbacks. Those that cannot change the weights, such as `keep_best`, are operating settings.
        eval_data: The evaluation sets by name. The main one is named `eval`.
        reference_data: Data sets by name, for metrics that compare with a second set.
        metrics: Metrics to add to the task's own, such as `@metric.knn`.
        eval_batch_size: The global batch size in evaluation and prediction.
        eval_steps: The most batches to evaluate from each set.
        score_seen: Which examples that the weights have seen are scored all the same. 'unlabelled' means those that
            were seen only without their labels, as in pretraining.
        calibrate: Divides a classifier's logits by the temperature, from 0.05 to 20, with the lowest cross-entropy on
            validation data. If that data has no mistake, the temperature stays 1.
        threshold_for: Fits a decision threshold on validation data: for the best F1, or for a wanted share such as
            `{'sensitivity': 0.9}`.
        positive_class: Which of two classes is the one to find. None is the second. A threshold needs it, unless the
            second class is named like `1`, `true`, `yes` or `positive`.
        strategy: The distribution strategy.
        trusted_network: Lets workers listen on all interfaces, which those on several machines need.
        xla: Whether XLA compiles the training step. 'auto' does so on GPUs, as far as XLA can.
        eager: Runs each step in Python, for debugging.
        deterministic_ops: Turns on TensorFlow's op determinism, which an exact resume needs.
        patches: The changes that expkit makes to TensorFlow and to Keras layers while a run lasts. [] makes none.
        log_every: Steps between log lines. If neither this nor `log_every_epochs` is set, it is 100.
        log_every_epochs: The same in epochs. A setting in steps overrides its twin in epochs.
        eval_every: Steps between evaluations during training. By default there are none.
        eval_every_epochs: The same in epochs.
        checkpoint_every: Steps between checkpoints. The last step is always saved.
        checkpoint_every_epochs: The same in epochs.
        checkpoint_every_minutes: Also saves when this many minutes have passed since the last checkpoint.
        keep_checkpoints: How many of the newest checkpoints to keep. None keeps all. Falling back from a damaged one
            needs two or more.
        keep_for_watchers: Up to this many older checkpoints are also kept, until a watcher has evaluated them.
        mirror: A second folder or an fsspec URL, to which the run is copied.
        histograms: Writes histograms of the weights and gradients to TensorBoard.
        profile_steps: The first and last step to profile. The extra `profile` adds TensorBoard's viewer.
    """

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
