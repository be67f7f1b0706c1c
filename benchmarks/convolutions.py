"""Times the forward pass and both gradients of every convolution in the shipped networks, and of some other layers.

    python -m benchmarks.convolutions [NETWORK ...] [--unpatched] [--all]

It measures once with ONEDNN_MAX_CPU_ISA=AVX2 and once without, each in a process of its own on one thread, and prints
each network's slowest gradients as multiples of their forward pass. It fails if one takes more than five times as long.
"""

import argparse
import dataclasses
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from expkit import models  # First, so that TensorFlow starts with expkit's defaults.

# isort: split
import keras
import tensorflow as tf

from expkit.runtime import patches, startup

_TARGET = 5
_TURNS = 3
_ISA = "ONEDNN_MAX_CPU_ISA"
_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")
_FORWARD = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def _hippocampus_unet(shape: Sequence[int]) -> keras.Model:
    return models.unet.planned_unet(shape, [(1, 1, 1), *[(2, 2, 2)] * 3], [(3, 3, 3)] * 4)


def _restorer(network: Callable[..., keras.Model], shape: Sequence[int]) -> keras.Model:
    bands = {f"s{sensor}_{date}": 2 * sensor for sensor in (1, 2) for date in ("tm1", "t", "tp1")}
    return network({key: (*shape[:-1], count) for key, count in bands.items()}, {"s2_target": (*shape[:-1], 4)})


def _other_layers(shape: Sequence[int]) -> keras.Model:
    """Layers that no shipped network has, and that users' networks do."""
    image, layers = keras.Input(shape), keras.layers
    small, sequence = layers.MaxPooling2D(shape[0] // 2)(image), layers.Reshape((-1, shape[-1]))(image)
    outputs = [
        *(layers.DepthwiseConv2D(size, stride, "same")(image) for size in (3, 5, 7) for stride in (1, 2)),
        *(layers.DepthwiseConv2D(size, padding="same")(small) for size in (3, 7)),
        layers.DepthwiseConv2D(3, padding="same", dilation_rate=2)(image),
        layers.SeparableConv2D(64, 3, padding="same", depth_multiplier=2)(image),
        layers.Conv2D(64, 3, padding="same", dilation_rate=2)(image),
        layers.Conv2DTranspose(64, 4, 2, "same")(image),
        layers.Conv2DTranspose(64, 3, 1, "same")(small),
        layers.Conv3DTranspose(32, 3, 2, "same")(layers.Reshape((16, 8, 8, -1))(image)),
        layers.Conv1D(64, 31, padding="same")(sequence),
    ]
    return keras.Model(image, outputs)


_CIFAR, _PHOTOS, _VOLUMES = (16, 32, 32, 3), (2, 224, 224, 3), (2, 32, 32, 32, 1)
_ENCODERS: dict[str, Callable[..., keras.Model]] = {
    "resnet18": functools.partial(models.resnet.resnet, depth=18),
    "resnet50": models.resnet.resnet,
    "densenet": models.densenet.densenet,
    "inception_resnet": functools.partial(models.inception.inception_resnet, blocks=(1, 1, 1)),
    "alexnet": models.plain.alexnet,
    "vgg": models.plain.vgg,
    "ddsnet": models.plain.ddsnet,
    "unet": functools.partial(models.unet.unet, depth=4, width=16),
}
# Each network with the shape of a batch.
_NETWORKS: list[tuple[str, Callable[..., keras.Model], tuple[int, ...]]] = [
    ("planned_unet", _hippocampus_unet, (2, 32, 48, 40, 1)),
    ("convnet", models.small.convnet, (32, 28, 28, 1)),
    ("preact_resnet", models.preactivation.preact_resnet, _CIFAR),
    ("vit", functools.partial(models.vit.vit, depth=1), _PHOTOS),
    ("resnet50", models.resnet.resnet, _PHOTOS),
    ("resnet50_sk", functools.partial(models.resnet.resnet, sk_ratio=0.0625, se_ratio=0.25), (4, 64, 64, 3)),
    *((name, network, shape) for name, network in _ENCODERS.items() for shape in (_CIFAR, _VOLUMES)),
    ("multi_date_unet", functools.partial(_restorer, models.multi_date.multi_date_unet), (2, 64, 64, 6)),
    ("single_date_resnet", functools.partial(_restorer, models.single_date.single_date_resnet), (2, 64, 64, 6)),
    ("other_layers", _other_layers, (8, 32, 32, 64)),
]


@dataclasses.dataclass(frozen=True)
class Convolution:
    """One op of a traced network. A transposed convolution has the shape of its output as `output`."""

    op_type: str
    inputs: tuple[int, ...]
    kernel: tuple[int, ...]
    output: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str

    def __str__(self) -> str:
        kernel, strides = ("×".join(map(str, sides)) for sides in (self.kernel, self.strides[1:-1]))
        return f"{self.op_type} of {list(self.inputs)} by {kernel}, strides {strides}, {self.padding}"

    def __call__(self, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        op = getattr(tf.raw_ops, self.op_type)
        settings = {"filter": kernel, "strides": self.strides, "dilations": self.dilations, "padding": self.padding}
        if self.op_type in _TRANSPOSED:
            return op(input_sizes=self.output, out_backprop=inputs, **settings)
        return op(input=inputs, **settings)

    def seconds(self) -> list[float]:
        """Returns the least CPU time of the forward pass, the input's gradient and the kernel's, which take turns."""

        def gradient(index: int, inputs: tf.Tensor, kernel: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                tape.watch(source := (inputs, kernel)[index])
                outputs = self(inputs, kernel)
            return tape.gradient(outputs, source, upstream)  # Nothing reads `outputs`, so it is not computed.

        tensors = [tf.fill(shape, 0.5) for shape in (self.inputs, self.kernel, self.output)]
        passes = [
            lambda x, kernel, upstream: self(x, kernel),
            functools.partial(gradient, 0),
            functools.partial(gradient, 1),
        ]
        graphs = [tf.function(own, autograph=False).get_concrete_function(*tensors) for own in passes]
        turns = [[_cpu_seconds(graph, tensors) for graph in graphs] for _ in range(1 + _TURNS)]
        return [min(times) for times in zip(*turns[1:], strict=True)]


def _cpu_seconds(graph: Callable[..., Any], tensors: Sequence[tf.Tensor]) -> float:
    started = time.process_time()
    graph(*tensors)
    return time.process_time() - started


def _convolutions(model: keras.Model, shape: Sequence[int]) -> Iterator[Convolution]:
    specs = tf.nest.map_structure(lambda own: tf.TensorSpec([*shape[:-1], own.shape[-1]]), model.input)
    for op in tf.function(model, autograph=False).get_concrete_function(specs).graph.get_operations():
        if op.type in (*_FORWARD, *_TRANSPOSED):
            tensors = op.inputs[2 if op.type in _TRANSPOSED else 0], op.inputs[1], op.outputs[0]
            inputs, kernel, output = (tuple(tensor.shape) for tensor in tensors)
            strides, dilations = (tuple(op.get_attr(name)) for name in ("strides", "dilations"))
            yield Convolution(op.type, inputs, kernel, output, strides, dilations, op.get_attr("padding").decode())


def _measure(isa: str | None, arguments: argparse.Namespace) -> None:
    os.environ.pop(_ISA, None)
    os.environ.update({_ISA: isa} if isa else {})  # oneDNN reads it at the first op.
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    startup.load()
    patches.apply_to_tensorflow(() if arguments.unpatched else patches.ALL_PATCHES)
    print(f"\n{_ISA}={isa or '(not set)'}\n\n| Network | Batch | Convolutions | Input's gradient | Kernel's |")
    print("|---|---|---|---|---|")
    timed: dict[Convolution, list[float]] = {}
    for name, network, shape in _NETWORKS:
        if arguments.names and name not in arguments.names:
            continue
        own = set(_convolutions(network(shape[1:]), shape))
        timed |= {convolution: convolution.seconds() for convolution in own - set(timed)}
        worst = (f"{max(timed[one][index] / timed[one][0] for one in own):.1f}" for index in (1, 2))
        print(f"| {name} | {list(shape)} | {len(own)} | {' | '.join(worst)} |", flush=True)
    missed = [convolution for convolution, seconds in timed.items() if max(seconds) > _TARGET * seconds[0]]
    print(f"\n{len(missed)} of {len(timed)} have a gradient that takes over {_TARGET} times the forward pass.")
    for convolution in timed if arguments.all else missed:
        forward, of_input, of_kernel = (1000 * seconds for seconds in timed[convolution])
        print(f"{convolution}: forward {forward:.2f} ms, input {of_input:.2f} ms, kernel {of_kernel:.2f} ms")
    sys.exit(bool(missed))


def main() -> None:
    names = sorted({name for name, _, _ in _NETWORKS})
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NETWORK", help=f"By default all of: {', '.join(names)}.")
    parser.add_argument("--unpatched", action="store_true", help="Time TensorFlow's own gradients.")
    parser.add_argument("--all", action="store_true", help="List every convolution, and not only the slow ones.")
    parser.add_argument("--isa", nargs="+", default=["AVX2", ""], help=f"The values of {_ISA}. '' leaves it unset.")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"There is no {min(unknown)}. Choose from {', '.join(names)}.")
    codes = []
    for isa in arguments.isa:
        process = multiprocessing.get_context("fork").Process(target=_measure, args=(isa, arguments))
        process.start()
        process.join()
        codes.append(process.exitcode)
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
