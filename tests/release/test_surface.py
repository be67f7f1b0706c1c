"""A program or gin file that was written from a release's manual keeps working."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from expkit import Task, protocols
from expkit.commands.request import MODES
from expkit.config.syntax import SHIPPED
from tests.release import surface

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("surface-*.json"))}
FIRST = RELEASES["surface-0.2.0"]

# What CHANGELOG.md has an upgrade step for.
for described in (FIRST["names"][name] for name in ("expkit.DataInfo", "expkit.data.DataInfo")):
    del described["division"], described["may_overlap"]
    described["__init__"] = [own.replace("division=''", "is_test=False") for own in described["__init__"]]
for name in ("expkit.Task", "expkit.vision.ImageTask"):
    del FIRST["names"][name]["always_prepare"]
del FIRST["names"]["expkit.actions.Control"]["__init__"]  # An action is given one, and never makes one.
FIRST["flags"]["jobs"] = "None"  # Still 1 on this machine.
FIRST["names"]["expkit.run"] = [own.replace("jobs=1", "jobs=None") for own in FIRST["names"]["expkit.run"]]
# A task defines these as it did, although `Task` itself no longer has them.
PROTOCOLS = [own for own in vars(protocols).values() if getattr(own, "__module__", "") == protocols.__name__]
OPTIONAL_HOOKS = {
    name: member
    for own in filter(inspect.isclass, PROTOCOLS)
    for name, member in surface.members(own).items()
    if name != "__init__"
}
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
        now = (OPTIONAL_HOOKS if issubclass(value, Task) else {}) | surface.members(value)
        for name, member in old.items():
            assert name in now, f"{where}.{name}"
            if member != surface.PROPERTY:
                assert_same_calls_work(member, now[name], f"{where}.{name}")
    else:
        assert inspect.ismodule(value) == (old == "module"), where


@pytest.mark.parametrize(("release", "name"), [(key, name) for key, own in RELEASES.items() for name in own["names"]])
def test_a_name_of_the_manual_is_there_with_its_members_and_arguments(release, name):
    assert_still_offers(RELEASES[release]["names"][name], pkgutil.resolve_name(name), name)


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


@pytest.mark.parametrize("release", RELEASES)
def test_every_binding_flag_and_mode_is_there_with_its_default(release):
    now = surface.bindings()
    for selector, old in RELEASES[release]["bindings"].items():
        assert old.keys() <= now[selector].keys(), selector
        # A parameter that was required may gain a default, since every config of the release sets it.
        assert {item for item in old.items() if item[1] != "required"} <= now[selector].items(), selector
        assert "required" not in {now[selector][name] for name in now[selector].keys() - old.keys()}, selector
    assert RELEASES[release]["flags"].items() <= surface.flags().items()
    assert set(RELEASES[release]["modes"]) <= set(MODES)


@pytest.mark.parametrize("release", RELEASES)
def test_every_shipped_config_is_there_and_finds_its_run(release, workdir):
    assert all((SHIPPED / config).is_file() for config in RELEASES[release]["configs"])
    renamed = {
        config for config, name in RELEASES[release]["configs"].items() if name and surface.run_name(config) != name
    }
    assert renamed == (WITH_NEW_SPLITS if RELEASES[release] is FIRST else set())
