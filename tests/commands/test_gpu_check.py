"""What --mode=check says about GPUs, on a machine that has none."""

import mmap
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import expkit
from expkit.models.resnet import _BLOCKS_PER_GROUP
from expkit.modes.gpu_check import forecast
from expkit.runtime import process_state
from expkit.session.provenance import Provenance
from expkit.training.compiling import Extent
from tests.config.configs import SHIPPED_EXPERIMENTS, loading
from tests.runs_on_disk import TOY
from tests.shrunk import BRIEF, CONVNET, FEW_BLOCKS, NO_JITTER, ONE_LAYER, SHRUNK
from tests.toy import Toy

pytestmark = pytest.mark.slow

AWKWARD = {
    "resize": lambda x: tf.image.resize(x[:, None, :, None], (1, 8), "nearest")[:, 0, ::2, 0],
    "text": lambda x: x + tf.strings.to_number(tf.strings.as_string(tf.stop_gradient(x))),
    "gather": lambda x: tf.gather(x, tf.argsort(x), batch_dims=1),
    "pool": lambda x: tf.nn.max_pool1d(x[..., None], 2, 1, "SAME")[..., 0],
}


@expkit.register("task", "awkward")
class Awkward(Toy):
    def __init__(self, op: str):
        super().__init__()
        self.op = op

    def build(self, data):
        point = keras.Input([4])
        hidden = keras.layers.Lambda(AWKWARD[self.op], output_shape=(4,), name="culprit")(keras.layers.Dense(4)(point))
        return keras.Model(point, keras.layers.Dense(3)(hidden))


@pytest.fixture(autouse=True)
def shallow_resnet(monkeypatch):
    monkeypatch.setitem(_BLOCKS_PER_GROUP, 18, FEW_BLOCKS)


def foreseen(*bindings, gpus=1, files=(TOY,)):
    with process_state.restored(), loading(*bindings, files=files) as spec:
        return forecast(Provenance.of(spec), gpus, {})


def awkward(op):
    return "Experiment.task = @task.awkward", f"task.awkward.op = {op!r}"


def as_shipped(name, folder):
    """Narrows a config's model, and keeps every kind of layer that it has.

    MT3's ResNet is slow to differentiate twice, so only mt3.gin has it here. baseline_cifar10.gin has its first
    derivatives on colour images.
    """
    row = SHRUNK[name]
    dropped = ("image_size", NO_JITTER, *(["model.mlp"] if name == "mt3.gin" else []))
    return [*BRIEF, *(own for own in row.model if not any(word in own for word in dropped)), *row.data(folder)]


def test_a_table_with_strings_is_left_uncompiled(workdir):
    found = foreseen(*as_shipped("table.gin", workdir), files=["table.gin"])
    assert found.verdict.obstacle
    assert not found.is_compiled


# mt3_fashion_mnist.gin has the same step as mt3.gin.
@pytest.mark.parametrize("name", sorted({*SHIPPED_EXPERIMENTS} - {"table.gin", "mt3_fashion_mnist.gin"}))
def test_a_shipped_config_compiles_whole_on_one_gpu(workdir, name):
    found = foreseen(*as_shipped(name, workdir), "Experiment.deterministic_ops = True", files=[name])
    assert (found.verdict.obstacle, found.verdict.extent, found.is_compiled) == ("", Extent.STEP, True)
    assert (found.on_cpu, found.refusing, found.verdict.scatters) == ([], [], ())


@pytest.mark.parametrize("name", ["classify.gin", "medical.gin", "restoration.gin"])
def test_uncompiled_and_accumulated_every_op_has_a_deterministic_gpu_kernel(workdir, name):
    passes = 2 if name == "classify.gin" else 1
    bindings = [*as_shipped(name, workdir), "Experiment.xla = False", f"Experiment.accumulation_steps = {passes}"]
    found = foreseen(*bindings, gpus=2, files=[name])
    assert (found.is_compiled, found.on_cpu, found.refusing) == (False, [], [])


def test_batch_norm_over_all_replicas_costs_two_collectives_in_each_layer():
    headless = ["task.simclr.projection_layers = 0", "task.simclr.projection_hidden_width = None", NO_JITTER]
    bindings = [*BRIEF, *CONVNET, *headless]
    synchronized, own = (
        foreseen(*bindings, f"Experiment.global_batch_norm = {value}", gpus=2, files=["simclr.gin"])
        for value in (True, False)
    )
    assert (synchronized.is_compiled, synchronized.on_cpu, synchronized.refusing) == (False, [], [])
    assert "global_batch_norm = False" in synchronized.verdict.obstacle
    assert (own.verdict.extent, own.is_compiled, own.on_cpu) == (Extent.MODEL, True, [])
    without_any = foreseen(*BRIEF, "task.simclr.encoder = @model.mlp", *headless, gpus=2, files=["simclr.gin"])
    assert own.collectives == without_any.collectives
    assert synchronized.collectives == without_any.collectives + 2 * 2


def test_with_its_own_batch_norm_a_classifier_compiles_each_replicas_gradients():
    found = foreseen(*ONE_LAYER, "Experiment.global_batch_norm = False", gpus=2, files=["classify.gin"])
    assert (found.verdict.extent, found.is_compiled, found.collectives) == (Extent.GRADIENTS, True, 2)


def test_the_op_and_the_layer_are_named():
    text = foreseen(*awkward("text"))
    assert text.verdict.obstacle == "XLA has no kernel for AsString in layer 'culprit'"
    assert "AsString on float32 in layer 'culprit'" in text.on_cpu
    assert foreseen(*awkward("resize")).refusing == [
        "ResizeNearestNeighborGrad on float32 in the gradient of layer 'culprit'"
    ]
    assert "in the gradient of layer 'culprit'" in foreseen(*awkward("gather")).verdict.scatters
    assert foreseen(*awkward("pool")).verdict.extent is Extent.STEP
    unpatched = foreseen(*awkward("pool"), "Experiment.patches = []")
    assert unpatched.verdict.obstacle.startswith("XLA stops at MaxPoolGrad in the gradient of layer 'culprit': GPU Max")


def test_check_prints_the_forecast_and_warns_of_what_would_fail(workdir, capsys):
    expkit.run(TOY, [*awkward("resize"), "Experiment.batch_size = 15"], "check")
    printed = capsys.readouterr().err
    for line in ("On one GPU (traced, not run)", "On 3 GPUs (traced", "shared by 3 or 5 of", "TensorFloat-32"):
        assert line in printed
    assert "Warning: On one GPU, this experiment would fail: ResizeNearestNeighborGrad" in printed


def test_check_refuses_a_batch_that_the_jobs_gpus_cannot_share(workdir):
    with pytest.raises(expkit.UsageError, match=r"among 6 replica.*Set it to 12 or 18, or use 4 replica"):
        expkit.run(TOY, ["slurm.nodes = 2", "slurm.gpus_per_node = 3", "Experiment.trusted_network = True"], "check")
    with pytest.raises(expkit.UsageError, match=r"slurm.nodes is 2.*trusted_network"):
        expkit.run(TOY, ["slurm.nodes = 2"], "train")


def test_xla_true_names_the_obstacle_instead_of_crashing(workdir):
    with pytest.raises(expkit.UsageError, match="no kernel for AsString in layer 'culprit'"):
        expkit.run(TOY, [*awkward("text"), "Experiment.xla = True"], "train")


def test_tensorflow_still_refuses_the_ops_that_are_listed_as_not_deterministic():
    with Path(tf.sysconfig.get_lib(), "libtensorflow_cc.so.2").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for words in (
        "deterministic GPU implementation of AdjustContrastv2 is not",
        "deterministic GPU implementation of ResizeNearestNeighborGrad is not",
        "deterministic GPU implementation of SparseTensorDenseMatmulOp is not",
        "fused batch-norm backprop, when training is disabled, is not",
        "not yet supported for Dilation2DBackpropFilter",
        "not yet supported for MaxPoolGradWithArgmax",
        "not yet supported in GPU implementation of DenseBincount",
        "not yet supported in GPU implementation of FakeQuantWithMinMaxVarsGradient",
        "implementation of CropAndResizeBackpropImage not available",
    ):
        assert library.find(words.encode()) > 0, words
