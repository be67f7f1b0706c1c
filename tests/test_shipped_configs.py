"""Every shipped config runs, made small by its row in tests/shrunk.py."""

import math

import pytest

from expkit.config.syntax import SHIPPED
from tests.config.configs import SHIPPED_EXPERIMENTS, placeholders
from tests.config.configs import load as load_config
from tests.data.tfds_fixture import write_config
from tests.runs_on_disk import assert_same_run, load
from tests.shrunk import CONVNET, SHRUNK, adapting, bindings_for

# For these, the stored config alone must also repeat the run.
ONE_PER_METHOD = {"simclr.gin", "classify.gin", "mt3.gin", "medical.gin", "restoration.gin"}


def test_each_config_has_a_row():
    assert sorted(SHRUNK) == SHIPPED_EXPERIMENTS


@pytest.mark.parametrize("name", SHIPPED_EXPERIMENTS)
def test_the_length_and_the_rate_can_be_set_alone(workdir, name):
    required = placeholders(name)
    assert load_config(*required, "Experiment.train_steps=1", files=[name]).root().train_steps == 1
    assert load_config(*required, "LEARNING_RATE=0.125", files=[name]).root().learning_rate == 0.125


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_EXPERIMENTS)
def test_it_trains_evaluates_and_exports(cli, workdir, name):
    printed = cli(f"--gin_file={name}", "--mode=train_then_eval", *SHRUNK[name].flags(workdir / "data")).stderr
    (run,) = workdir.glob(f"runs/{name.removesuffix('.gin')}-*")
    result = load(run / "result.json")
    assert result["global_step"] == 2
    assert any(key.endswith("/examples") and count > 0 for key, count in result.items())
    assert all(map(math.isfinite, result.values()))
    assert (run / "export/saved_model/saved_model.pb").exists()
    assert "warning" not in printed.lower()
    if name in ONE_PER_METHOD:
        cli(f"--gin_file={run}/operative_config.gin", "--mode=train", "--run_dir=again")
        assert_same_run(workdir / "again", run)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in SHIPPED.glob("sweeps/*.gin")))
def test_a_shipped_sweep_runs(cli, workdir, name):
    few = ["sweep.trials=2"] if "search" in name else ["sweep.seeds=None", "sweep.grid={'LEARNING_RATE': [0.1, 0.2]}"]
    flags = [*SHRUNK["simclr.gin"].flags(workdir), *(f"--gin_bindings={binding}" for binding in few)]
    assert cli(f"--gin_file=sweeps/{name}", "--jobs=2", *flags).stdout.count("completed") == 2


def imagenet_and_subset(folder):
    bindings = SHRUNK["simclr_imagenet.gin"].data(folder)
    whole = next(folder.glob("imagenet2012/*"))
    write_config(whole, folder, "imagenet2012_subset", "1pct", "5.0.0")
    return bindings


TINY_ENCODER = ["task.simclr.encoder=@model.convnet", *CONVNET]
STUDIES = {
    "simclr_paper.gin": (
        lambda folder: [
            "*:sweep.seeds=1",
            "pretrain:sweep.grid=None",
            "finetune:sweep.grid=None",
            "scratch:sweep.grid=None",
        ],
        ["finetune", "linear", "pretrain", "scratch"],
    ),
    "mt3_gain.gin": (
        lambda folder: [
            "*:sweep.seeds=1",
            "choose:sweep.grid=None",
            "meta:Experiment.train_steps=0",
            "baseline:task.classification.encoder=@model.mlp",
            *(f"*:{b}" for b in (*SHRUNK["mt3_fashion_mnist.gin"].bindings(folder)[4:], *adapting("joint"))),
        ],
        ["baseline", "choose", "joint", "meta"],
    ),
    "simclr_cifar10_protocol.gin": (
        lambda folder: [f"*:{b}" for b in (*TINY_ENCODER, *SHRUNK["simclr_cifar10.gin"].data(folder))],
        ["cifar10_linear", "simclr_cifar10"],
    ),
    "simclr_imagenet_protocol.gin": (
        lambda folder: [f"*:{b}" for b in (*TINY_ENCODER, "task.simclr.image_size=40", *imagenet_and_subset(folder))],
        ["imagenet_linear", "imagenet_one_percent", "simclr_imagenet"],
    ),
    "fashion_mnist_one_percent.gin": (
        lambda folder: [
            "*:sweep.grid={'SEED': [1]}",
            *(f"*:{b}" for b in SHRUNK["simclr_fashion_mnist.gin"].data(folder)),
        ],
        ["finetune", "scratch", "simclr_fashion_mnist"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in SHIPPED.glob("studies/*.gin")))
def test_a_shipped_study_runs(cli, workdir, name):
    fewer, stages = STUDIES[name]
    shrunk = [binding for binding in bindings_for([f"studies/{name}"]) if "mt3" not in name or "convnet" not in binding]
    bindings = dict.fromkeys([*shrunk, *fewer(workdir)])
    cli(f"--gin_file=studies/{name}", "--jobs=2", *(f"--gin_bindings={binding}" for binding in bindings))
    assert sorted(path.parts[-3] for path in workdir.glob("runs/*/*/*/result.json")) == stages
