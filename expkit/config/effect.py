"""Finds bindings that would have no effect.

Every binding must supply a value to the experiment. The exception is a binding that was in use until a later statement
from another source displaced it. So a file may replace the optimizer that an included file configured, but may not
configure an optimizer that it does not use. Each file is one source, and all `--gin_bindings` together are another.

An included file does not count as displacing a statement of the file that includes it. That case is reported, because
it means that a setting was written above an `include` that undoes it.
"""

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Sequence

from expkit.config.graph import Graph
from expkit.config.statements import Binding, Key, Macro, render
from expkit.errors import UsageError, suggest

log = logging.getLogger(__name__)


def problems(
    bindings: Sequence[Binding],
    follow: Callable[[Sequence[Binding]], Graph],
    suspects: Collection[Binding] | None = None,
) -> list[str]:
    """Returns an error message for each of `bindings` that breaks the rule in this module's docstring.

    Args:
        follow: Builds the `Graph` of a prefix of `bindings`.
        suspects: If given, only these bindings are checked.
    """
    graph_of_first = functools.cache(lambda count: follow(bindings[:count]))
    graph = graph_of_first(len(bindings))

    includes = {(parent, binding.origin.file) for binding in bindings for parent in binding.origin.included_by}

    def is_included(later: Binding, binding: Binding) -> bool:
        return (binding.origin.file, later.origin.file) in includes

    def was_displaced(index: int) -> bool:
        binding = bindings[index]
        return any(
            bindings[later].origin.file != binding.origin.file
            and not is_included(bindings[later], binding)
            and binding in graph_of_first(later).used
            and binding not in graph_of_first(later + 1).used
            for later in range(index + 1, len(bindings))
        )

    found = []
    for index, binding in enumerate(bindings):
        if suspects is not None and binding not in suspects:
            continue
        latest = graph.latest[binding.key]
        if latest is not binding:
            if render(binding.value) == render(latest.value):
                continue
            if is_included(latest, binding) and latest in graph.used:
                found.append(_undone(binding, latest))
            elif binding.origin.file and binding.origin.file == latest.origin.file:
                log.warning(
                    "%s: %s is set again on line %d, which wins.", binding.origin, latest.key, latest.origin.line
                )
        elif binding in graph.used or was_displaced(index):
            continue
        elif not (winner := graph.outranked.get(binding)):
            found.append(f"{binding.origin}: {binding.key} has no effect: {explain(binding.key, graph)}")
        elif winner.origin.file == binding.origin.file or bindings.index(winner) > index:
            log.warning("%s: %s is ignored, since %s wins over it.", binding.origin, binding.key, winner.key)
        elif binding.value is not None:
            found.append(
                f"{binding.origin}: {binding.key} has no effect, since {winner.key} ({winner.origin}) wins over it. "
                f"Also set {winner.key} = None."
            )
    return found


def latest_by_name(bindings: Iterable[Binding]) -> dict[str, Binding]:
    """Returns the last binding of each parameter of a component that no graph leads to, such as `sweep`.

    A second dict or list in one file is refused, since it may be meant to add to the first.
    """
    latest: dict[str, Binding] = {}
    in_file: dict[tuple[object, str], Binding] = {}
    for binding in bindings:
        key, where = binding.key, binding.origin
        earlier = in_file.get((where.file, key.name)) if where.file else None
        if earlier and earlier.origin.line < where.line and render(earlier.value) != render(binding.value):
            if all(isinstance(own.value, dict | list | tuple | Macro) for own in (earlier, binding)):
                raise UsageError(
                    f"{earlier.origin}: {key} is set again on line {where.line}, which would drop this one. Put all "
                    f"entries into one {key}, or delete one of the two."
                )
            log.warning("%s: %s is set again on line %d, which wins.", earlier.origin, key, where.line)
        latest[key.name] = in_file[where.file, key.name] = binding
    for (file, name), own in in_file.items():
        if file and file in latest[name].origin.included_by and render(own.value) != render(latest[name].value):
            raise UsageError(_undone(own, latest[name]))
    return latest


def _undone(binding: Binding, included: Binding) -> str:
    return (
        f"{binding.origin}: {binding.key} has no effect, since the included {included.origin} is read after it and "
        "sets it again. Put the binding below the last `include` that leads there."
    )


def explain(key: Key, graph: Graph) -> str:
    factories = graph.factories()
    if not key.selector:
        macros = [binding.key.name for binding in graph.used if not binding.key.selector]
        keys = [str(factory.key(name)) for factory in factories for name in factory.arguments]
        same_name = [full for full in keys if full.endswith(f".{key.name.lower()}")]
        hint = suggest(key.name, macros) or (f" Did you mean '{same_name[0]}'?" if same_name else "")
        return f"nothing that this experiment uses reads the macro %{key.name}.{hint}"
    users = [factory for factory in factories if factory.component.selector == key.selector]
    if not users:
        kind = key.selector.partition(".")[0]
        others = sorted({f"@{factory.component.selector}" for factory in factories if factory.component.kind == kind})
        return f"this experiment never uses @{key.selector}." + (f" It uses {', '.join(others)}." if others else "")
    inside = [user for user in users if not key.scope or f"{user.scope}/".startswith(f"{key.scope}/")]
    if inside:
        return f"a scoped binding wins wherever it is used. Set {' or '.join(str(u.key(key.name)) for u in inside)}."
    hint = suggest(key.scope, [user.scope for user in users])
    return f"nothing uses the scope '{key.scope}' here.{hint} In use: {', '.join(map(repr, users))}."
