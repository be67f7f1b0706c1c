"""The `report.` bindings. They belong to no run, so changing them retrains and reevaluates nothing."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from expkit import registry
from expkit.config import names
from expkit.config.statements import Binding, Macro, Reference, Source, leaves, map_leaves, render
from expkit.errors import UsageError, suggest
from expkit.parameters import Range


@dataclasses.dataclass(frozen=True)
class ReportSettings:
    """Shapes the paper's table. These settings belong to no run, so editing them trains nothing.

    Attributes:
        rows: The settings whose values make the rows. A key may be shortened to any unambiguous ending. `stage` is the
            stage or sweep, `case` the name of a case, and `run` the run.
        columns: Likewise, the settings whose values make the columns.
        metrics: The scores to show. `eval/` may be left out.
        only: Settings, each with a value or a list of values. Other runs are left out of the table.
        names: What to print for a key, a metric, a stage or a value. Names stay text, so `$x$` is not typeset as
            mathematics.
        percent: Whether to show scores in percent, or which. By default accuracies, F1, precision, recall, Dice and IoU
            are.
        decimals: The default is 1 for percentages, and otherwise three significant digits.
        compare: Pairs of settings whose difference gets an interval, each written like `only`. A side may name its own
            'metric'.
    """

    rows: tuple[str, ...] | None = None
    columns: tuple[str, ...] = ()
    metrics: tuple[str, ...] | None = None
    only: Mapping[str, Any] | None = None
    names: Mapping[Any, str] | None = None
    percent: bool | tuple[str, ...] | None = None
    decimals: Annotated[int, Range(at_least=0, at_most=12)] | None = None
    compare: tuple[tuple[Mapping[str, Any], Mapping[str, Any]], ...] = ()


# Not registered, since a user's own configurable may be called `report`.
_COMPONENT = registry.Component("report", ReportSettings)


def is_setting(binding: Binding) -> bool:
    return binding.key.selector == _COMPONENT.selector and not binding.key.scope


def among(source: Source) -> list[Binding]:
    """Returns the `report.` bindings that cannot belong to a user's own `report`. It imports no module."""
    known = _COMPONENT.parameters
    ours = (binding for binding in source.bindings if is_setting(binding))
    return [b for b in ours if not source.imports or b.key.name in known or suggest(b.key.name, known)]


def read(bindings: Iterable[Binding]) -> ReportSettings:
    """Raises `UsageError` with the file and line of a wrong one."""
    values = {}
    for binding in bindings:
        name = binding.key.name
        if any(isinstance(leaf, Macro) for leaf in leaves(binding.value)):
            raise UsageError(f"{binding.origin}: report.{name} cannot use macros. Write the value itself.")
        # A reference only names the value of a setting here.
        value = map_leaves(lambda leaf: repr(leaf) if isinstance(leaf, Reference) else leaf, binding.value)
        values[name] = names.converted(binding, value, _COMPONENT)
    return ReportSettings(**values)


def text(bindings: Iterable[Binding]) -> str:
    return "".join(f"{binding.key} = {render(binding.value)}\n" for binding in bindings)
