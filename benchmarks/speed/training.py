"""End-to-end training speed of a tiny network, where loop overhead dominates, and a large one, where it does not."""

import functools
import math
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import expkit
from benchmarks.speed import pytorch, samples, usual
from benchmarks.speed.contest import Baseline, Contest, Lap
from expkit.data import ArraySource
from expkit.experiments.simclr import SimCLR, nt_xent
from expkit.models.resnet import resnet
from expkit.optimizers.lars import lars
from expkit.runtime import conv_gradients, fused_norm, internals, patches

MLP_BATCH, MLP_LAP = 32, 2000
MLP = [
    "Experiment.task = @task.classification",
    "task.classification.encoder = @model.mlp",
    "model.mlp.widths = [64]",
    f"Experiment.batch_size = {MLP_BATCH}",
]
PAIRS, PAIRS_LAP = 64, 2


def config(folder: Path, bindings: list[str]) -> Path:
    (path := folder / "benchmark.gin").write_text("\n".join(bindings))
    return path


def train(file: Path | str, bindings: list[str], folder: Path, lap: Lap, steps: int, units: float) -> None:
    """Starts an ordinary run that is timed by an action. Each lap of `steps` steps counts as `units` of work."""

    @expkit.register("action", "lap")
    class Timer(expkit.Action):
        def __call__(self, results: Any, control: Any) -> None:
            if control.step % steps == 0:
                lap.rate(units)

    endless = ["Experiment.actions = [@action.lap]", "Experiment.train_steps = 10000000"]
    expkit.run(file, [*bindings, *endless], "train", tempfile.mkdtemp(dir=folder))


def _mlp(folder: Path, lap: Lap) -> None:
    cadence = ["Experiment.log_every = 100", f"Experiment.checkpoint_every = {MLP_LAP // 2}"]
    train(config(folder, MLP), [*samples.array_bindings(folder), *cadence], folder, lap, MLP_LAP, MLP_LAP)


def _fit(folder: Path, lap: Lap, steps_per_execution: int, verbose: int | str) -> None:
    """The `Model.fit` baseline, which writes neither logs nor checkpoints."""
    images, labels = samples.arrays(folder)
    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(64, activation="relu")]
    model = keras.Sequential([keras.Input(images.shape[1:], dtype="uint8"), *layers, keras.layers.Dense(10)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"], steps_per_execution=steps_per_execution)
    timer = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: lap.rate(MLP_LAP))
    model.fit(images, labels, MLP_BATCH, epochs=10**6, verbose=verbose, callbacks=[timer])


def _simclr(
    folder: Path, lap: Lap, per_pair: float = 1.0, precision: str = "float32", settings: Sequence[str] = ()
) -> None:
    bindings = [f"Experiment.batch_size = {PAIRS}", f"Experiment.log_every = {PAIRS_LAP}"]
    bindings += [f"Experiment.precision = {precision!r}", *settings]
    train(
        "simclr_cifar10.gin",
        [*samples.array_bindings(folder), *bindings],
        folder,
        lap,
        PAIRS_LAP,
        PAIRS_LAP * PAIRS * per_pair,
    )


def _simclr_script(folder: Path, lap: Lap, first_import: str = "expkit") -> None:
    """Runs `own_component` in a new process, without the variables that this one has set for TensorFlow."""
    bindings = [f"Experiment.batch_size = {PAIRS}", f"Experiment.log_every = {PAIRS_LAP}"]
    arguments = [tempfile.mkdtemp(dir=folder), *samples.array_bindings(folder), *bindings]
    code = f"import {first_import}, benchmarks.speed.own_component"
    plain = {
        name: value for name, value in os.environ.items() if name not in ("TF_ENABLE_ONEDNN_OPTS", "KERAS_BACKEND")
    }
    pytorch.relay([sys.executable, "-c", code, *arguments], PAIRS_LAP * PAIRS, lap, plain)


def _without(patch: str, folder: Path, lap: Lap, precision: str = "float32") -> None:
    others = [other for other in patches.ALL_PATCHES if other != patch]
    _simclr(folder, lap, precision=precision, settings=[f"Experiment.patches = {others}"])


def _network(folder: Path) -> keras.Model:
    images, labels = samples.arrays(folder)
    source = ArraySource({"image": images, "label": labels}, list("0123456789"))
    return SimCLR(functools.partial(resnet, depth=18)).build(source.info)


def _plain_step(model: keras.Model) -> Any:
    optimizer = lars(0.1, weight_decay=1e-4, exclude=["^classifier/"])
    optimizer.build(model.trainable_variables)

    def step(first: tf.Tensor, second: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            outputs = model(tf.concat([first, second], 0), training=True)
            probe = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.tile(labels, [2]), outputs["logits"])
            loss = nt_xent(*tf.split(outputs["projection"], 2), temperature=0.5) + tf.reduce_mean(probe)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step


def _bare_loop(folder: Path, lap: Lap) -> None:
    model = _network(folder)
    for layer in internals.all_layers(model):
        fused_norm.fuse(layer)  # As in a run, so that only the loop and the input differ.
    conv_gradients.use_fast_gradients()
    step = _plain_step(model)
    batch = (*tf.random.uniform([2, PAIRS, 32, 32, 3]), tf.range(PAIRS) % 10)

    @tf.function
    def steps(batch: tuple[tf.Tensor, ...]) -> tf.Tensor:
        loss = 0.0
        for _ in tf.range(PAIRS_LAP):
            loss = step(*batch)
        return loss

    while True:
        steps(batch).numpy()
        lap.rate(PAIRS_LAP * PAIRS)


def _usual_script(folder: Path, lap: Lap) -> None:
    step = tf.function(_plain_step(_network(folder)))
    examples = tf.data.Dataset.from_tensor_slices(samples.arrays(folder)).shuffle(10_000).repeat()
    for number, batch in enumerate(usual.pairs(examples, 32, 0.5, False, PAIRS), start=1):
        step(*batch).numpy()
        if number % PAIRS_LAP == 0:
            lap.rate(PAIRS_LAP * PAIRS)


def _simclr_flops(folder: Path, lap: Lap) -> None:
    """Reports GFLOP/s, counting convolutions and dense layers for two views: once forwards and twice backwards."""
    layers = [layer for layer in internals.all_layers(_network(folder)) if hasattr(layer, "kernel")]
    products = sum(math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1]) for layer in layers)
    _simclr(folder, lap, per_pair=2 * products * 3 * 2 / 1e9)


def _matrix_products(folder: Path, lap: Lap, side: int = 3072, count: int = 4) -> None:
    matrix = tf.random.normal([side, side])
    while True:
        for _ in range(count):
            tf.matmul(matrix, matrix)[0, 0].numpy()
        lap.rate(count * 2 * side**3 / 1e9)


def _torchvision(precision: str, target: float) -> Baseline:
    contender = functools.partial(pytorch.laps, precision, PAIRS, PAIRS_LAP, PAIRS_LAP * PAIRS)
    return Baseline("PyTorch with torchvision's transforms", contender, target, needs_pytorch=True)


_write_cifar = functools.partial(samples.write_arrays, shape=(32, 32, 3), examples=10_000)

CONTESTS = {
    "mlp": Contest(
        "Small MLP, logs and checkpoints on",
        "steps/s",
        _mlp,
        [
            Baseline("`Model.fit`", functools.partial(_fit, steps_per_execution=1, verbose="auto"), 6, stock=True),
            Baseline(
                "`Model.fit`, 500 steps per execution",
                functools.partial(_fit, steps_per_execution=500, verbose=0),
                1,
                stock=True,
            ),
            Baseline(
                "Lightning",
                functools.partial(pytorch.laps, "mlp", MLP_BATCH, MLP_LAP, MLP_LAP),
                12.7,
                needs_pytorch=True,
            ),
        ],
        functools.partial(samples.write_arrays, shape=(8, 8, 1), examples=MLP_BATCH * MLP_LAP),
        turns=5,
    ),
    "simclr": Contest(
        "SimCLR ResNet-18, 32 px",
        "pairs/s",
        _simclr,
        [
            Baseline("A bare loop on a constant batch", _bare_loop, 0.97),
            Baseline("The usual script", _usual_script, 2, stock=True),
            Baseline("The usual script with oneDNN", _usual_script, 1),
            _torchvision("float32", 1.3),
        ],
        _write_cifar,
    ),
    "simclr_script": Contest(
        "SimCLR ResNet-18, 32 px, from a script with its own component",
        "pairs/s",
        _simclr_script,
        [
            _torchvision("float32", 1.2),
            Baseline(
                "The same with TensorFlow imported first",
                functools.partial(_simclr_script, first_import="tensorflow"),
                None,
            ),
        ],
        _write_cifar,
    ),
    "bfloat16": Contest(
        "SimCLR ResNet-18, 32 px, in bfloat16",
        "pairs/s",
        functools.partial(_simclr, precision="mixed_bfloat16"),
        [
            _torchvision("mixed_bfloat16", 1.2),
            Baseline("expkit in float32", _simclr, None),
            Baseline(
                "expkit without fused batch norm",
                functools.partial(_without, "fused_bfloat16_norm", precision="mixed_bfloat16"),
                None,
            ),
        ],
        _write_cifar,
    ),
    "kernel_gradient": Contest(
        "SimCLR ResNet-18, 32 px",
        "pairs/s",
        _simclr,
        [Baseline("expkit with oneDNN's kernel gradient", functools.partial(_without, "kernel_gradient"), None)],
        _write_cifar,
    ),
    "flops": Contest(
        "SimCLR ResNet-18, 32 px",
        "GFLOP/s",
        _simclr_flops,
        [Baseline("Matrix products", _matrix_products, None)],
        _write_cifar,
    ),
}
