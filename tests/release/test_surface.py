"""A program or gin file that was written against a release keeps working."""

import importlib
import inspect
import json
from pathlib import Path

import pytest

from expkit.commands.request import MODES
from expkit.config.syntax import SHIPPED
from expkit.runs.record import FORMAT_VERSION
from tests.release import surface

SNAPSHOT = Path(__file__).with_name("surface-0.1.2.json").read_text()
# A new record has the present format.
RELEASED = json.loads(SNAPSHOT.replace("format_version=1", f"format_version={FORMAT_VERSION}"))

# What no manual has shown, and is gone.
del RELEASED["modules"]["expkit.data.folders"]
for module, names in {"catalog": ["divide", "share"], "image_files": ["ImageFiles"], "tables": ["read_table"]}.items():
    for name in names:
        del RELEASED["modules"][f"expkit.data.{module}"][name]
# What CHANGELOG.md has an upgrade step for.
for module in ("expkit", "expkit.data", "expkit.data.source"):
    described = RELEASED["modules"][module]["DataInfo"]
    del described["division"], described["may_overlap"]
    described["__init__"] = [own.replace("division=''", "is_test=False") for own in described["__init__"]]
WITH_NEW_SPLITS = {"mt3.gin", "simclr.gin", "simclr_fashion_mnist.gin", "simclr_finetune.gin", "simclr_linear_eval.gin"}
WITH_NEW_SPLITS |= {f"{method}_cifar10.gin" for method in ("baseline", "joint", "mt3", "simclr")}


def assert_same_calls_work(old, new, where):
    """Parameters keep their kind, name, default and position, and any new one is optional."""
    for parameter in old:
        assert parameter in new or any(now.startswith(f"{parameter}=") for now in new), f"{where}: {parameter}"
    old_order, new_order = ([p.partition("=")[0] for p in side if p.startswith("positional")] for side in (old, new))
    assert new_order[: len(old_order)] == old_order, where
    assert all("=" in now or now.startswith("var_") for now in set(new) - set(old)), where


def assert_still_offers(old, value, where):
    if isinstance(old, list):
        assert_same_calls_work(old, surface.parameters(value), where)
    elif isinstance(old, dict):
        assert inspect.isclass(value), where
        now = surface.members(value)
        for name, member in old.items():
            assert name in now, f"{where}.{name}"
            if member != surface.PROPERTY:
                assert_same_calls_work(member, now[name], f"{where}.{name}")
    else:
        assert inspect.ismodule(value) == (old == "module"), where


def test_every_module_has_its_names_and_arguments():
    # All are imported first, since importing a submodule can replace a function of the same name in its package.
    modules = {name: importlib.import_module(name) for name in RELEASED["modules"]}
    for name, items in RELEASED["modules"].items():
        for item, old in items.items():
            assert_still_offers(old, getattr(modules[name], item), f"{name}.{item}")


def test_every_module_can_be_taken_from_its_package():
    for name in RELEASED["modules"]:
        package, _, last = name.rpartition(".")
        if package and last not in RELEASED["modules"][package]:
            exec(f"from {package} import {last} as taken", found := {})
            assert found["taken"] is importlib.import_module(name)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (["positional_or_keyword a"], ["positional_or_keyword b"]),
        (["positional_or_keyword a=1"], ["positional_or_keyword a=2"]),
        (["positional_or_keyword a"], ["positional_or_keyword a", "keyword_only b"]),
        (["positional_or_keyword a=1"], ["positional_or_keyword b=1", "positional_or_keyword a=1"]),
    ],
)
def test_the_comparison_notices_a_break(old, new):
    with pytest.raises(AssertionError):
        assert_same_calls_work(old, new, "function")


def test_every_binding_flag_and_mode_is_there_with_its_default():
    for name in RELEASED["modules"]:
        importlib.import_module(name)
    now = surface.bindings()
    for selector, old in RELEASED["bindings"].items():
        assert old.keys() <= now[selector].keys(), selector
        # A parameter that was required may gain a default, since every config of the release sets it.
        assert {item for item in old.items() if item[1] != "required"} <= now[selector].items(), selector
        assert "required" not in {now[selector][name] for name in now[selector].keys() - old.keys()}, selector
    assert RELEASED["flags"].items() <= surface.flags().items()
    assert set(RELEASED["modes"]) <= set(MODES)


def test_every_shipped_config_is_there_and_finds_its_run(workdir):
    for config, name in RELEASED["configs"].items():
        assert (SHIPPED / config).is_file()
        assert name is None or (surface.run_name(config) == name) != (config in WITH_NEW_SPLITS), config
