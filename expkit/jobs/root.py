"""`Job`, the root of a config that calls a function or runs a command instead of training."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from expkit import registry
from expkit.config.statements import Binding, Key
from expkit.parameters import Kind, Operating, PositiveInt, Range, Template

NAME = "Job"
OUTPUT, SEED, STEPS = "output", "seed", "steps"


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobRoot:
    """A function or a command, with what it reads.

    Attributes:
        function: A function that is registered as a `job`.
        command: The words of a command, instead of `function`.
        inputs: Further files and folders whose content counts.
        seed: The value of `{seed}`, or of a function's parameter `seed`. A stage inherits its parent's.
        steps: The value of `{steps}` for a whole run, in the script's own unit.
        ignored: Files and folders that are no inputs although the job reads or names them, such as a cache.
        mirror: As for `Experiment`. An unfinished output is not copied.
    """

    function: Annotated[Callable[..., Any], Kind("job")] | None = None
    command: Annotated[tuple[str, ...] | None, Template(given=(OUTPUT, SEED, STEPS))] = None
    inputs: tuple[Path, ...] = ()
    seed: Annotated[int, Range(at_least=0, below=2**32)] = 0
    steps: PositiveInt | None = None
    ignored: Operating[tuple[Path, ...]] = ()
    mirror: Operating[Path | str | None] = None


# Not registered, since a user's own configurable may be called `Job`.
COMPONENT = registry.Component(NAME, JobRoot)


def is_root_of(bindings: Iterable[Binding]) -> bool:
    """Whether these bindings are a job's. An experiment may have a configurable of its own that is called `Job`."""
    keys = {binding.key for binding in bindings}
    is_chosen = bool(keys & {Key("", NAME, "function"), Key("", NAME, "command")})
    return is_chosen and not any(key.selector == "Experiment" for key in keys)
