"""Choices of hardware, against described devices."""

import json
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import tensorflow as tf

from expkit import UsageError
from expkit.runtime import gpus, internals, precision, process_state, strategies, topology


class Described(tuple):
    """A tuple that takes attributes, as a strategy does."""


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine by its GPUs' compute capabilities. Strategies become their name and arguments."""

    monkeypatch.setattr(strategies, "_mirrored", strategies._mirrored.__wrapped__)

    def describe(*capabilities):
        present = [SimpleNamespace(name=f"/device:GPU:{i}", capability=c) for i, c in enumerate(capabilities)]
        everything = [SimpleNamespace(name="/device:CPU:0"), *present]
        for function in ("get_visible_devices", "list_logical_devices"):
            monkeypatch.setattr(tf.config, function, lambda kind=None: present if kind else everything)
        details = lambda gpu: {"compute_capability": gpu.capability}  # noqa: E731
        monkeypatch.setattr(tf.config.experimental, "get_device_details", details)
        monkeypatch.setattr(internals, "mirrored_strategy", lambda names: ("Mirrored", list(names)))
        for name in ("OneDevice", "MultiWorkerMirrored", "TPU"):
            monkeypatch.setattr(tf.distribute, f"{name}Strategy", lambda *given, name=name: Described((name, *given)))
        return [gpu.name for gpu in present]

    return describe


def test_auto_takes_workers_then_gpus_then_the_cpu(machine, monkeypatch):
    machine()
    assert strategies.auto() == ("OneDevice", "/device:CPU:0")
    machine((8, 0))
    assert strategies.auto() == ("OneDevice", "/device:GPU:0")
    both = machine((8, 0), (8, 0))
    assert strategies.auto() == ("Mirrored", both)

    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "worker", "index": 0}}))
    with strategies.joining(trusted_network=True):
        name, resolver, options = strategy = strategies.auto()
    assert (name, resolver.task_id, options.implementation.name) == ("MultiWorkerMirrored", 1, "NCCL")
    assert (strategy.timeout_seconds, options.timeout_seconds) == (900, None)
    with strategies.alone():
        assert strategies.multi_worker()[0] == "Mirrored"


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: strategies.one_device("GPU:1"), "no device 'GPU:1'. TensorFlow sees CPU:0"),
        (strategies.mirrored, "sees no GPU"),
        (strategies.multi_worker, "local_workers.gin"),
        (strategies.tpu, "has no TPU"),
    ],
)
def test_absent_hardware_is_an_error(machine, monkeypatch, tmp_path, ask, message):
    machine()
    monkeypatch.setattr(strategies, "_TPU_FILES", tmp_path)
    monkeypatch.delenv("TPU_NAME", raising=False)
    with pytest.raises(UsageError, match=message):
        ask()


@pytest.mark.parametrize("ask", [strategies.auto, strategies.one_device, strategies.mirrored])
def test_a_job_that_was_given_gpus_does_not_fall_back_to_the_cpu(machine, monkeypatch, tmp_path, ask):
    machine()
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr(gpus, "DRIVER", tmp_path)
    with pytest.raises(UsageError, match=r"CUDA libraries did not load.*\[gpu\]"):
        ask()
    assert strategies.one_device("CPU") == ("OneDevice", "/device:CPU:0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert strategies.auto() == ("OneDevice", "/device:CPU:0")


def test_a_local_tpu_is_refused_without_its_runtime(machine, monkeypatch, tmp_path):
    machine()
    (tmp_path / "accel0").touch()
    monkeypatch.setattr(strategies, "_TPU_FILES", tmp_path)
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", None)
    monkeypatch.delenv("TPU_NAME", raising=False)
    with pytest.raises(UsageError, match="tensorflow-tpu"):
        strategies.tpu()


def test_tensor_float_32_is_a_setting_that_lasts_for_the_run(machine):
    assert not precision.uses_tensor_float_32(machine((7, 5)))
    ampere = machine((8, 0))
    with process_state.restored():
        precision.forbid_tensor_float_32()
        assert not precision.uses_tensor_float_32(ampere)
    assert precision.uses_tensor_float_32(ampere)


def test_a_tpu_is_resolved_connected_and_initialised(machine, monkeypatch):
    machine()
    cloud = mock.Mock()
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", cloud.resolve)
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", cloud.connect)
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", cloud.initialize)
    resolver = cloud.resolve.return_value
    assert strategies.tpu("pod", "zone", "project") == ("TPU", resolver)
    assert cloud.mock_calls == [
        mock.call.resolve("pod", "zone", "project"),
        mock.call.connect(resolver),
        mock.call.initialize(resolver),
    ]


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ([(6, 1)], "float32"),
        ([(7, 0)], "mixed_float16"),
        ([(9, 0), (7, 5)], "mixed_float16"),
        ([(8, 0)], "mixed_bfloat16"),
        ([(10, 0)], "mixed_bfloat16"),
    ],
)
def test_auto_precision_follows_the_weakest_gpu(machine, capabilities, expected):
    assert precision.resolve("auto", machine(*capabilities)) == expected


def test_auto_precision_on_a_tpu():
    assert precision.resolve("auto", ["/job:worker/device:TPU:0"]) == "mixed_bfloat16"


@pytest.mark.parametrize(
    ("flags", "has_kernels", "expected"),
    [
        ("avx512f avx512_bf16 fsrm", True, "mixed_bfloat16"),
        ("avx512f avx512_bf16 fsrm", False, "float32"),
        ("avx2 avx512f", True, "float32"),
    ],
)
def test_auto_precision_on_a_cpu(monkeypatch, tmp_path, flags, has_kernels, expected):
    (tmp_path / "cpuinfo").write_text(f"flags\t\t: {flags}\n")
    monkeypatch.setattr("expkit.runtime.machine._CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr("expkit.runtime.internals.onednn_takes_bfloat16", lambda: has_kernels)
    assert precision.resolve("auto", ["/device:CPU:0"]) == expected


def test_a_slurm_step_becomes_a_list_of_workers(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="n1\nn2\nn7\n"))
    step = {"STEP_NUM_TASKS": "5", "STEP_NODELIST": "n[1-2,7]", "STEP_TASKS_PER_NODE": "2(x2),1", "JOB_ID": "1"}
    environment = {f"SLURM_{name}": value for name, value in {**step, "NODEID": "1", "LOCALID": "1"}.items()}
    workers = topology.detect(environment)
    assert workers.addresses == ("n1:12014", "n1:12015", "n2:12014", "n2:12015", "n7:12014")
    assert workers.index == 3
    assert topology.detect({"SLURM_NTASKS": "4", "SLURM_JOB_NUM_NODES": "2"}) is None


@pytest.mark.parametrize(
    "text",
    [
        "{'cluster': 1}",
        '{"cluster": {"worker": ["a:1", "b:1"]}}',
        '{"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 2}}',
        '{"cluster": {"worker": ["a:1"], "ps": ["b:1"]}, "task": {"type": "worker", "index": 0}}',
    ],
)
def test_a_wrong_tf_config_is_named(text):
    with pytest.raises(UsageError, match="TF_CONFIG"):
        topology.detect({"TF_CONFIG": text})


@pytest.mark.parametrize("other", ["node2:5", "0.0.0.0:5", "192.0.2.1:5", "localhost.example:5"])
def test_workers_beyond_loopback_need_a_trusted_network(machine, monkeypatch, other):
    machine()
    monkeypatch.setenv("TF_CONFIG", topology.Topology(("localhost:4", other), 0, "").tf_config())
    with pytest.raises(UsageError, match=r"Experiment\.trusted_network = True"):
        strategies.auto()
    with strategies.joining(trusted_network=True):
        assert strategies.auto()[0] == "MultiWorkerMirrored"


def test_a_system_that_cannot_keep_workers_on_loopback_refuses_them(machine, monkeypatch):
    machine()
    monkeypatch.setenv("TF_CONFIG", topology.Topology(("localhost:4", "[::1]:5"), 0, "").tf_config())
    monkeypatch.setattr("platform.release", lambda: "4.18.0-553.el8")
    monkeypatch.setattr(strategies.internals, "has_computed", lambda: False)
    with process_state.restored(), pytest.raises(UsageError, match=r"Linux 5\.9.*trusted_network"):
        strategies.auto()
