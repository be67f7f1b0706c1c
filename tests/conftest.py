"""The environment and the order of the tests. It imports no TensorFlow, which xdist's controller does not need."""

import os
from pathlib import Path

import pytest

from expkit.runtime import startup

ROOT = Path(__file__).parent.parent

# Before TensorFlow loads: no test may look for cloud credentials.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Several tests run at once on few cores, and the threads of a pool spin while they wait for each other.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# For the fork server, which does not inherit sys.path.
os.environ["PYTHONPATH"] = str(ROOT)
# Now, since the conftest.py of a folder on the command line may import TensorFlow before tests/fixtures.py does.
startup.configure_environment()

# These test TensorFlow's kernels, or compare bits: with stored runs, with a Slurm job's, and after a resume.
_REAL_DEFAULTS = ("tests/runtime/", "tests/release/", "tests/engines/test_slurm.py", "tests/training/test_resume.py")
_LONGEST = (
    "docs",
    "shipped_configs",
    "examples",
    "shipped_studies",
    "gpu_check",
    "workers",
    "slurm",
    "hosts",
    "supervised",
    "stored_runs",
    "reuse",
    "faults",
    "quickstart",
    "formats",
    "install",
)


def pytest_configure(config):
    if not config.getoption("numprocesses", None):
        config.pluginmanager.import_plugin("tests.fixtures")


def pytest_collection_modifyitems(items):
    """Starts with the longest files, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _LONGEST)
    for item in items:
        if item.nodeid.startswith(_REAL_DEFAULTS):
            item.add_marker(pytest.mark.real_defaults)
