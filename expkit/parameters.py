"""Annotations for the parameters of components: ranges, kinds of reference, and what a setting affects.

They are checked when a config is read, so a wrong value is reported with its file and line. A parameter that the
caller supplies, such as a model's input shape, goes before a `/` in the signature and cannot be bound.
"""

import dataclasses
import enum
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

T = TypeVar("T")


class Role(enum.IntEnum):
    """What a setting affects. A component inherits the role of the parameter that refers to it."""

    LAUNCH = -1  # How runs are started. It is not part of any run's config.
    OPERATING = 0  # Neither weights nor scores.
    EVALUATION = 1  # Only the scores.
    TRAINING = 2  # The weights. This is the default.


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds on a number, as in `Annotated[float, Range(at_least=0, below=1)]`."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def __contains__(self, value: float) -> bool:
        return (
            (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )

    def __str__(self) -> str:
        bounds = dataclasses.asdict(self).items()
        return " and ".join(f"{name.replace('_', ' ')} {bound}" for name, bound in bounds if bound is not None)


@dataclasses.dataclass(frozen=True)
class Kind:
    """Restricts a reference to registered components of one kind."""

    name: str


@dataclasses.dataclass(frozen=True)
class OverriddenBy:
    """Marks a parameter that has no effect while the sibling parameter `name` is not None."""

    name: str


@dataclasses.dataclass(frozen=True)
class Template:
    """Marks the words of a command, in which braces name a macro or one of the `given` values."""

    given: tuple[str, ...] = ()


class Secrecy(enum.Enum):
    """Says whether a parameter is a secret, where its name and its value would mislead."""

    SECRET = enum.auto()
    NOT_SECRET = enum.auto()


Secret = Annotated[T, Secrecy.SECRET]
NotSecret = Annotated[T, Secrecy.NOT_SECRET]
Operating = Annotated[T, Role.OPERATING]
Evaluation = Annotated[T, Role.EVALUATION]

PositiveInt = Annotated[int, Range(at_least=1)]
NonNegativeInt = Annotated[int, Range(at_least=0)]
PositiveFloat = Annotated[float, Range(above=0)]
NonNegativeFloat = Annotated[float, Range(at_least=0)]
Fraction = Annotated[float, Range(at_least=0, at_most=1)]

ActionFactory = Annotated[Callable[..., Any], Kind("action")]
AugmentFactory = Annotated[Callable[..., Any], Kind("augment")]
DatasetFactory = Annotated[Callable[..., Any], Kind("dataset")]
LossFactory = Annotated[Callable[..., Any], Kind("loss")]
MetricFactory = Annotated[Callable[..., Any], Kind("metric")]
ModelFactory = Annotated[Callable[..., Any], Kind("model")]
OptimizerFactory = Annotated[Callable[..., Any], Kind("optimizer")]
ScheduleFactory = Annotated[Callable[..., Any], Kind("schedule")]
StrategyFactory = Annotated[Callable[..., Any], Kind("strategy")]
TaskFactory = Annotated[Callable[..., Any], Kind("task")]
