"""Every name that a gin file can use, as `--mode=list` prints it."""

from collections.abc import Iterator
from typing import NamedTuple

from expkit import registry
from expkit.config import types
from expkit.config.factory import is_required
from expkit.config.spec import as_written
from expkit.config.statements import render
from expkit.config.syntax import SHIPPED
from expkit.parameters import Role


class Parameter(NamedTuple):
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
    components = [component for kind in (None, *registry.KINDS) for component in of_kind(kind)]
    return "\n\n".join([*map(_describe, components), "\n".join(["Shipped configs", *configs])])


def of_kind(kind: str | None) -> list[registry.Component]:
    return [component for _, component in sorted(registry.components().items()) if component.kind == kind]


def parameters(component: registry.Component) -> Iterator[Parameter]:
    for name, parameter in component.parameters.items():
        default = None if is_required(parameter) else render(as_written(parameter.default))
        role = registry.marker(parameter, Role)
        yield Parameter(
            name, default, types.describe(parameter.annotation), None if role is None else role.name.lower()
        )


def _describe(component: registry.Component) -> str:
    lines = [f"{component.selector}: {component.summary}"]
    for name, default, values, role in parameters(component):
        binding = f"{name} = {default}" if default else f"{name} (required)"
        lines.append(f"  {binding:<44}  # {values}{f' [{role}]' if role else ''}")
    return "\n".join(lines)
