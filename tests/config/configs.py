"""Loads configs in this process, without running them."""

import contextlib
import textwrap
from pathlib import Path

import pytest

from expkit import UsageError, experiment
from expkit.config import settings, spec, syntax


def write(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), "utf-8")
    return path


@contextlib.contextmanager
def loading(*bindings, files=("simclr.gin",)):
    with spec.load(syntax.read(files, bindings), experiment.COMPONENT) as checked:
        yield checked


def load(*bindings, files=("simclr.gin",)):
    with loading(*bindings, files=files) as checked:
        return checked


LAUNCHERS = {"slurm.gin", "dask.gin", "local_workers.gin"}  # No experiments themselves; tests/engines runs them.
SHIPPED_EXPERIMENTS = sorted({path.name for path in syntax.SHIPPED.glob("*.gin")} - LAUNCHERS)


def placeholders(name):
    """Returns bindings for the macros that a shipped config leaves to its user."""
    latest = {binding.key: binding.value for binding in syntax.read([name]).bindings}
    return [f"{key}='somewhere'" for key, value in latest.items() if repr(value) == "%gin.REQUIRED"]


def values(checked):
    return {key: setting["value"] for key, setting in checked.settings.items()}


def digest(*bindings, files=("simclr.gin",)):
    return settings.digest(load(*bindings, files=files).settings)


def refusal(*bindings, files=("simclr.gin",)):
    with pytest.raises(UsageError) as caught:
        load(*bindings, files=files)
    return str(caught.value)


def extend(text):
    """Writes mine.gin, which includes simclr.gin on line 1 and goes on with `text`."""
    return [write("mine.gin", "include 'simclr.gin'\n" + textwrap.dedent(text).lstrip("\n"))]
