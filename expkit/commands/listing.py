"""Every name that a gin file can use: as `--mode=list` prints it, and as a page of the manual."""

import inspect
import re
from collections.abc import Iterator
from typing import NamedTuple

from expkit import registry
from expkit.config import types
from expkit.config.factory import is_required
from expkit.config.spec import as_written
from expkit.config.statements import render
from expkit.config.syntax import SHIPPED
from expkit.parameters import Role

_INTRODUCTION = """# Components

Everything that a gin file can select with `@kind.name`, and each parameter that it can bind. `make reference` writes
this page from the registry, and `--mode=list` prints a shorter form that includes your own components.
[Configs](configs.md) describes `Experiment`, [sweeps](sweeps.md) `sweep` and [the cluster page](cluster.md) the
launchers. A parameter marked *evaluation* or *operating*
[does not make a new run](configs.md#kinds-of-setting-and-the-runs-name)."""


class _Parameter(NamedTuple):
    name: str
    default: str | None
    values: str
    role: str | None


def text() -> str:
    """Returns each component with its summary and parameters, then the shipped configs."""
    configs = [
        f"  {path.relative_to(SHIPPED)}: {path.read_text('utf-8').splitlines()[0].lstrip('# ')}"
        for path in sorted(SHIPPED.rglob("*.gin"))
        if path.parent.name != "base" and path.parent.parent.name != "studies"
    ]
    components = [component for kind in (None, *registry.KINDS) for component in _of_kind(kind)]
    return "\n\n".join([*map(_describe, components), "\n".join(["Shipped configs", *configs])])


def markdown() -> str:
    """Returns docs/components.md: the components that ship, with their whole docstrings."""
    index = ["| Kind | Names |", "|---|---|"]
    sections: list[str] = []
    for kind in registry.KINDS:
        shipped = [component for component in _of_kind(kind) if component.module.startswith("expkit.")]
        if not shipped:
            continue
        names = (component.selector.removeprefix(f"{kind}.") for component in shipped)
        index.append(f"| `{kind}` | {', '.join(f'[{name}](#{kind}{name})' for name in names)} |")
        sections += map(_section, shipped)
    return "\n\n".join([_INTRODUCTION, "\n".join(index), *sections]) + "\n"


def _of_kind(kind: str | None) -> list[registry.Component]:
    return [component for _, component in sorted(registry.components().items()) if component.kind == kind]


def _parameters(component: registry.Component) -> Iterator[_Parameter]:
    for name, parameter in component.parameters.items():
        default = None if is_required(parameter) else render(as_written(parameter.default))
        role = registry.marker(parameter, Role)
        yield _Parameter(
            name, default, types.describe(parameter.annotation), None if role is None else role.name.lower()
        )


def _describe(component: registry.Component) -> str:
    lines = [f"{component.selector}: {component.summary}"]
    for name, default, values, role in _parameters(component):
        binding = f"{name} = {default}" if default else f"{name} (required)"
        lines.append(f"  {binding:<44}  # {values}{f' [{role}]' if role else ''}")
    return "\n".join(lines)


def _section(component: registry.Component) -> str:
    prose, _, arguments = (inspect.getdoc(component.target) or "").partition("\n\nArgs:\n")
    entries = re.findall(r"^    (\w+): (.*(?:\n     .*)*)", arguments, re.MULTILINE)
    meanings = {name: " ".join(meaning.split()) for name, meaning in entries}
    rows = []
    for name, default, values, role in _parameters(component):
        values = re.sub(r"a reference, (@\w+)\.<name>", r"`\1`", values) + (f"; *{role}*" if role else "")
        cells = (f"`{name}`", f"`{default}`" if default else "required", values, meanings.get(name, ""))
        rows.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    table = ["\n".join(["| Parameter | Default | Values | Meaning |", "|---|---|---|---|", *rows])] if rows else []
    return "\n\n".join([f"## `{component.selector}`", prose, *table])
