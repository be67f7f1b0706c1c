"""Describes what a release's manual shows of it, as JSON: Python names, bindings, flags, modes and configs.

A release is frozen by running this file in a checkout of that release, and is never frozen again:

    PYTHONPATH=. python <this file> >surface-<version>.json
"""

import ast
import contextlib
import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

PROPERTY = "property"


def default(value):
    """Returns a text for a default value that does not depend on where its functions and classes are defined."""
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__name__
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(default, value))}]"
    plain = value is None or isinstance(value, bool | int | float | str | bytes | Path | enum.Enum)
    return repr(value) if plain else f"<{type(value).__name__}>"


def parameters(function):
    """Returns each parameter as '<kind> <name>' or '<kind> <name>=<default>'."""
    return [
        f"{p.kind.name.lower()} {p.name}" + ("" if p.default is p.empty else f"={default(p.default)}")
        for p in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """Returns the constructor, methods and attributes that a class has from expkit's own code."""
    found = {}
    for owner in reversed([base for base in cls.__mro__ if base.__module__.startswith("expkit")]):
        for name in vars(owner):
            if name in ("__init__", "__call__") or not name.startswith("_"):
                value = getattr(cls, name)
                found[name] = parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else PROPERTY
        # Fields, and whatever the methods assign to `self`.
        found |= dict.fromkeys(set(attributes(owner)) - set(found), PROPERTY)
    return dict(sorted(found.items()))


def attributes(cls):
    if dataclasses.is_dataclass(cls):
        yield from (field.name for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
        if is_own and isinstance(node.ctx, ast.Store) and not node.attr.startswith("_"):
            yield node.attr


def describe(value):
    if inspect.isclass(value) and value.__module__.startswith("expkit"):
        return members(value)
    if inspect.isfunction(value) or hasattr(value, "__wrapped__"):
        return parameters(value)
    return "module" if inspect.ismodule(value) else "value"


def shown_names(manual):
    """Returns the dotted names of the manual that exist, each described as far as the manual shows its members."""
    names = set(re.findall(r"(?<![\w./-])expkit(?:\.\w+)+", manual))
    for module, imported in re.findall(r"from (expkit[\w.]*) import ([\w, ]+)", manual):
        names |= {f"{module}.{name}" for name in re.findall(r"\w+", imported)}
    names |= {f"expkit.parameters.{name}" for name in re.findall(r"^(\w+) = (?:Annotated|Callable)", manual, re.M)}
    words, found = {"__init__", *re.findall(r"\w+", manual)}, {}
    for name in sorted(names):
        with contextlib.suppress(ImportError, AttributeError):  # Such as the name of a file.
            described = describe(pkgutil.resolve_name(name))
            is_class = isinstance(described, dict)
            found[name] = {key: own for key, own in described.items() if key in words} if is_class else described
    return found


def bindings():
    """Returns the parameters that a gin file can bind, each with its default."""
    from expkit import registry

    return {
        selector: {
            name: "required" if parameter.default is parameter.empty else default(parameter.default)
            for name, parameter in component.parameters.items()
        }
        for selector, component in sorted(registry.components().items())
        if component.module.partition(".")[0] == "expkit"
    }


def flags():
    values = importlib.import_module("expkit.commands.cli")._define_flags()
    return {name: default(values[name].default) for name in sorted(values)}


def run_name(config):
    """Returns the default run directory of a shipped config, which follows from all of its training settings."""
    from expkit import experiment
    from expkit.config import settings, spec, syntax

    required = [str(b.key) for b in syntax.read([config]).bindings if repr(b.value) == "%gin.REQUIRED"]
    source = syntax.read([config], [f"{key}='/somewhere'" for key in required])
    with spec.load(source, experiment.COMPONENT) as checked:
        return settings.digest(checked.settings)


def freeze():
    importlib.import_module("expkit.runtime.startup").import_components()
    shipped = importlib.import_module("expkit.config.syntax").SHIPPED
    pages = [Path("README.md"), *Path("docs").glob("*.md"), *Path("examples").rglob("*.py")]
    manual = "\n".join(page.read_text("utf-8") for page in pages if page.name != "architecture.md")
    configs = sorted(path.relative_to(shipped).as_posix() for path in shipped.rglob("*.gin"))
    importlib.import_module("expkit.commands.cli")  # It registers the sweep's settings.
    experiments = [name for name in configs if "/" not in name and name not in ("slurm.gin", "local_workers.gin")]
    return {
        "names": shown_names(manual),
        "bindings": bindings(),
        "flags": flags(),
        "modes": list(importlib.import_module("expkit.commands.request").MODES),
        "configs": {name: run_name(name) if name in experiments else None for name in configs},
    }


def as_text(surface):
    """Returns JSON with a line for each name, component or flag."""

    def section(rows):
        if isinstance(rows, list):
            return json.dumps(rows)
        return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items()) + "\n}"

    return "{" + ",\n".join(f"{json.dumps(name)}: {section(rows)}" for name, rows in surface.items()) + "}"


if __name__ == "__main__":
    print(as_text(freeze()))
