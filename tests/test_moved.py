"""The import paths of earlier releases. tests/release checks the names in them."""

import importlib
import pickle
import pkgutil
import subprocess
import sys

import pytest

from expkit._moved import MOVED


def test_an_old_path_gives_the_same_object_as_the_new_one():
    for old, new in MOVED.items():
        assert pkgutil.resolve_name(old if ":" in old else f"{old}:") is pkgutil.resolve_name(
            new if ":" in new else f"{new}:"
        )
        assert ":" in new or importlib.import_module(old).__spec__.name == new


@pytest.mark.parametrize(
    "name", ["digits", "example_records", "hdf5", "image_folder", "npz", "subset", "tensor_records", "tfds"]
)
def test_a_function_is_not_replaced_by_the_module_of_its_name(name):
    function = getattr(importlib.import_module(f"expkit.data.{name}"), name)
    assert callable(function)
    assert getattr(importlib.import_module("expkit.data"), name) is function


def test_an_old_pickle_loads():
    assert pickle.loads(b"cexpkit.budget\nBudget\n.").__module__ == "expkit.optimizers.budget"


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(ImportError):
        importlib.import_module("expkit.training.nothing")
    assert not hasattr(importlib.import_module("expkit.training"), "nothing")


def test_old_paths_load_nothing_until_they_are_used():
    code = """if True:
        import sys, expkit
        assert "expkit.commands" not in sys.modules
        from expkit.cli import main
        from expkit.sweeps import plan
        assert expkit.request.MODES and expkit.runs.patience.Patience
        assert not {"tensorflow", "keras", "numpy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)
