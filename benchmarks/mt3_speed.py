"""Measures adapted images per second, compared with a plain implementation.

    python -m benchmarks.mt3_speed

The plain one takes one image per call: it copies the weights into a second model, runs the target and the copy on the
views, takes an optimizer step, and classifies before and after. It is one compiled graph with the same views, and its
logits must agree. The two take turns, and the medians over the rounds are reported.
"""

import argparse
import functools
import statistics
import time

from expkit.runtime import startup

startup.load()

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402

from expkit import DataInfo, Random  # noqa: E402
from expkit.augment.planes import to_unit  # noqa: E402
from expkit.experiments.mt3 import Meta, byol_loss  # noqa: E402
from expkit.models.preactivation import preact_resnet  # noqa: E402

RATE = 0.1
# The image's shape, the encoder's settings, the pairs of views, and the images in a round.
SIZES = {
    "small": ((12, 12, 1), {"units": 1, "width": 16, "groups": 4, "features": 64}, 8, 100),
    "published": ((32, 32, 3), {}, 32, 2),
}


def compare(size: str, rounds: int) -> None:
    shape, encoder, pairs, count = SIZES[size]
    features = {"image": tf.TensorSpec(shape, tf.uint8), "label": tf.TensorSpec([], tf.int32)}
    data = DataInfo(count, features, tuple("0123456789"))
    task = Meta(functools.partial(preact_resnet, **encoder), adapt_rate=RATE, adapt_pairs=pairs)
    keras.utils.set_random_seed(0)
    model, copy = task.build(data), task.build(data)
    adapting = [variable for variable in copy.trainable_variables if not variable.path.startswith("classifier/")]
    optimizer = keras.optimizers.SGD(RATE)
    optimizer.build(adapting)
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)

    @tf.function(autograph=False)
    def ours(images: tf.Tensor) -> tf.Tensor:
        return task.logits_by_step(model, images, Random(0, tf.range(count)))

    @tf.function(autograph=False)
    def plain(image: tf.Tensor) -> tf.Tensor:
        for own, trained in zip(copy.variables, model.variables, strict=True):
            own.assign(trained)
        views = task.adaptation_views(image, Random(0, tf.range(1)))
        # The image is duplicated, as in expkit, so that oneDNN's slow path for a batch of one does not dominate.
        twice = to_unit(tf.stack([image, image]))
        before, targets = model(twice)["logits"][0], model(views)["projection"]
        with tf.GradientTape() as tape:
            loss = byol_loss(copy(views)["prediction"], targets)
        optimizer.apply(tape.gradient(loss, adapting), adapting)
        return tf.stack([before, copy(twice)["logits"][0]])

    ways = {"expkit": lambda: ours(images).numpy(), "plain": lambda: np.stack([plain(image) for image in images])}
    np.testing.assert_allclose(*(way() for way in ways.values()), atol=1e-2)
    clocks = {"second": time.perf_counter, "CPU second": time.process_time}
    rates: dict[tuple[str, str], list[float]] = {(name, unit): [] for name in ways for unit in clocks}
    for _ in range(rounds):
        for name, way in ways.items():
            started = {unit: clock() for unit, clock in clocks.items()}
            way()
            for unit, clock in clocks.items():
                rates[name, unit].append(count / (clock() - started[unit]))
    for unit in clocks:
        ratios = np.divide(rates["expkit", unit], rates["plain", unit])
        each = ", ".join(f"{name} {statistics.median(rates[name, unit]):.3g}" for name in ways)
        spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
        print(f"{size}, images per {unit}: {each}; ratio {np.median(ratios):.2f} ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for size in arguments.sizes:
        compare(size, arguments.rounds)


if __name__ == "__main__":
    main()
