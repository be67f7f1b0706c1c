import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# Before TensorFlow loads: no test may look for cloud credentials.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Two tests run at once on two cores, and oneDNN's threads wait long for each other when they must share one.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# For the fork server, which does not inherit sys.path.
os.environ["PYTHONPATH"] = str(ROOT)

from expkit.runtime import startup  # noqa: E402

startup.load()

import tensorflow as tf  # noqa: E402

from expkit.runtime import internals, process_state  # noqa: E402
from tests.processes import Process  # noqa: E402

# Two logical CPUs, so that any test can mirror. This cannot be changed once TensorFlow has run an op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def pytest_collection_modifyitems(items):
    """Starts with the longest files, so that no worker is left alone with one at the end."""
    longest = ("docs", "shipped_configs", "workers", "slurm", "examples", "gpu_check", "install", "formats")
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps remembered example counts out of the user's cache folder."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def no_patch_outlives_a_test():
    """Many tests build a `Session` themselves, outside any run."""
    with process_state.restored():
        internals.preserve_global_state()
        yield


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def start(workdir):
    """Starts a command line in `workdir`, in a process of its own that ends with the test."""
    started = []

    def start(*arguments, **options):
        started.append(Process(*arguments, **{"cwd": workdir, **options}))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def cli(start):
    """Runs a command line to its end and checks its exit code."""
    return lambda *arguments, code=0, **options: start(*arguments, **options).wait(code)
