"""`--mode=list`: every name that a gin file can use."""

from expkit import registry
from expkit.config import types
from expkit.config.factory import is_required
from expkit.config.spec import as_written
from expkit.config.statements import render
from expkit.config.syntax import SHIPPED
from expkit.parameters import Role


def text() -> str:
    """Returns each component with its summary and parameters, then the shipped configs."""
    order = [None, *registry.KINDS]
    components = sorted(registry.components().values(), key=lambda item: (order.index(item.kind), item.selector))
    configs = [
        f"  {path.relative_to(SHIPPED)}: {path.read_text('utf-8').splitlines()[0].lstrip('# ')}"
        for path in sorted(SHIPPED.rglob("*.gin"))
        if path.parent.name != "base"
    ]
    return "\n\n".join([*map(_describe, components), "\n".join(["Shipped configs", *configs])])


def _describe(component: registry.Component) -> str:
    lines = [f"{component.selector}: {component.summary}"]
    for name, parameter in component.parameters.items():
        default = "(required)" if is_required(parameter) else f"= {render(as_written(parameter.default))}"
        role = types.marker(parameter, Role)
        note = "" if role is None else f" [{role.name.lower()}]"
        lines.append(f"  {f'{name} {default}':<44}  # {types.describe(parameter.annotation)}{note}")
    return "\n".join(lines)
