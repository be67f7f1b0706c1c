"""Loads TensorFlow for the tests, and has the fixtures that all of them can use."""

import gc
import os

import pytest

from expkit.runtime import startup

startup.load()

import tensorflow as tf  # noqa: E402

from expkit.runtime import internals, process_state  # noqa: E402
from tests import bare, once, shortcuts  # noqa: E402
from tests.processes import Process  # noqa: E402

# Two logical CPUs, so that any test can mirror. This cannot be changed once TensorFlow has run an op.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


def pytest_collection_finish():
    """Keeps the garbage collector from scanning the test modules and their imports again and again."""
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """A hook comes before fixtures of any scope, so a module's shared runs are made as its tests' own are."""
    shortcuts.switch(on=not item.get_closest_marker("real_defaults"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps remembered example counts out of the user's cache folder."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def shared_folder(tmp_path_factory):
    """Each of xdist's workers has its own temporary folder, inside the session's."""
    own = tmp_path_factory.getbasetemp()
    (folder := (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "shared").mkdir(exist_ok=True)
    os.environ[once.FOLDER] = str(folder)


@pytest.fixture(autouse=True)
def no_patch_outlives_a_test():
    """Many tests build a `Session` themselves, outside any run."""
    with process_state.restored():
        internals.preserve_global_state()
        yield


@pytest.fixture(autouse=True)
def bare_if_marked(request):
    """Fixtures of a wider scope come before this one, so their runs are whole."""
    mark = request.node.get_closest_marker("bare")
    kept = set(mark.args if mark else bare.PRODUCTS)
    assert kept <= set(bare.PRODUCTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(bare.SPARED, " ".join(set(bare.PRODUCTS) - kept))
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
