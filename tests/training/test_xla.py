"""The accelerator path, on XLA's CPU backend: one replica's whole step is one program."""

import re

import numpy as np
import pytest

from expkit.session.session import Session
from expkit.training.loop import Loop
from tests.config.configs import loading
from tests.training.short_runs import EAGER

pytestmark = pytest.mark.slow

COMMON = [
    "Experiment.train_data = @dataset.npz",
    "dataset.npz.path = 'images.npz'",
    "Experiment.eval_data = None",
    "Experiment.schedule = @schedule.constant",
    "Experiment.batch_size = 4",
    "model.convnet.widths = [4]",
    "model.convnet.strides = [4]",
]
# Every stage of the views, and LARS.
SIMCLR = [
    "task.simclr.encoder = @model.convnet",
    "task.simclr.projection_layers = 1",
    "augment.simclr_views.blur_probability = 0.5",
    "Experiment.precision = 'mixed_bfloat16'",
]
CLASSIFICATION = [
    "task.classification.augment = @augment.crop_and_flip",
    "augment.crop_and_flip.min_area = 0.5",
    "task.classification.dropout = 0.0",
    "Experiment.global_clip_norm = 1.0",
]


@pytest.mark.parametrize(
    ("config", "bindings", "compute_type", "tolerance"),
    [("simclr_cifar10.gin", SIMCLR, "bf16", 0.03), ("classify.gin", CLASSIFICATION, "f32", 1e-4)],
    ids=["simclr", "classification"],
)
def test_the_whole_step_is_one_program(workdir, config, bindings, compute_type, tolerance):
    images = np.random.default_rng(0).integers(256, size=(12, 20, 20, 3), dtype=np.uint8)
    np.savez("images.npz", x_train=images, y_train=np.arange(12) % 3)
    losses = {}
    for xla in (False, True):
        with loading(*COMMON, *bindings, "Experiment.xla = True" if xla else EAGER, files=[config]) as spec:
            loop = Loop(Session.of(spec), None)
            losses[xla] = [loop.stepper.run(step, 1, 1.0)["train/total_loss"] for step in range(3)]
    assert losses[True] == pytest.approx(losses[False], rel=tolerance)

    around = loop.stepper.graph.get_operations()
    (call,) = (op for op in around if op.type.endswith("PartitionedCall"))
    assert call.get_attr("_XlaMustCompile")
    assert not [op.type for op in around if re.search("Conv|MatMul|Variable", op.type)]

    program = loop.stepper.lowered("stablehlo")
    assert "custom_call" not in program
    assert re.search(rf"stablehlo.convolution.*x{compute_type}>", program)
    # Raw pixels go in. So do the step's number and the rate: as constants, they would have XLA compile at every step.
    signature = re.search(r"func.func @main\((.*)\) ->", program)[1]
    assert re.findall(r"tensor<(.*?)>", signature)[:4] == ["4x20x20x3xui8", "4xi32", "i64", "f32"]
    assert program.count("may_alias") == sum(map(len, loop.variables.values()))
