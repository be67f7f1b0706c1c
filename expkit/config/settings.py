"""A config as a flat table of values, for naming runs and for comparing them."""

import dataclasses
import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from expkit.config import gin_state, types
from expkit.config.factory import Factory
from expkit.config.secrets import Concealed
from expkit.config.statements import Macro, leaves, map_leaves, render
from expkit.parameters import Role
from expkit.redaction import HIDDEN

_ROLE_NAMES = {role: role.name.lower() for role in Role}
_ROLES = {name: role for role, name in _ROLE_NAMES.items()}
_MOST_PARTS = 4
_WRITTEN_AS_IN_PYTHON = (type(None), bool, int, str)


class Place(TypedDict):
    """Where a file is: `path` leads there from the `index`th path of a setting, from a module's folder, or else from
    the working directory. `part` is that of `reads.Target`."""

    setting: NotRequired[str]
    index: NotRequired[int]
    module: NotRequired[str]
    path: str
    part: str


class Setting(TypedDict):
    """One entry, as run.json stores it: canonical gin text, the name of a `Role`, and whether it is the default.

    In an origin, a file's entry has its `place`, and an evaluation set's says whether it `is_test`. A module's entry
    has the hash of the `whole` module, and in `parts` that of each function or class, by name. `accepted` has the other
    values that the user has called equivalent, with '' for the entry's absence.
    """

    value: str
    role: str
    default: bool
    is_path: NotRequired[bool]
    place: NotRequired[Place]
    whole: NotRequired[str]
    parts: NotRequired[dict[str, str]]
    accepted: NotRequired[list[str]]
    is_test: NotRequired[bool]


Settings = dict[str, Setting]


@dataclasses.dataclass(frozen=True)
class Change:
    """A setting that differs. None stands for one that is absent. `parts` names the functions that differ in code."""

    key: str
    old: str | None
    new: str | None
    role: Role
    parts: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    def __str__(self) -> str:
        where = (
            f" ({', '.join(self.parts[:_MOST_PARTS])}{', ...' * bool(self.parts[_MOST_PARTS:])})" if self.parts else ""
        )
        return f"{self.key}{where}: {self.old or '(not set)'} -> {self.new or '(not set)'}"


def flatten(roots: Sequence[Factory]) -> Settings:
    """Lists every value that `roots` lead to. A component that is used in several roles gets the highest.

    A setting that is a secret is left out, so that giving, changing or removing one changes no run.
    """
    settings: Settings = {}

    def put(key: str, value: str, role: Role, default: bool) -> None:
        if key not in settings or role > role_of(settings[key]):
            settings[key] = {"value": value, "role": _ROLE_NAMES[role], "default": default}

    def visit(factory: Factory, inherited: Role) -> None:
        component, prefix = factory.component, factory.name and f"{factory.name}."
        for name, argument in factory.arguments.items():
            key, value, role = prefix + name, argument.value, min(inherited, component.roles[name])
            is_plain = type(value) in _WRITTEN_AS_IN_PYTHON and not _is_path(value)
            if is_plain or (type(value) is float and math.isfinite(value)):
                put(key, repr(value), role, argument.is_default)  # Most are, and a sweep has this many times over.
                continue
            if (not is_literal(value) and not argument.binding) or (type(value) is Concealed and value == HIDDEN):
                continue
            for child in leaves(value):
                if isinstance(child, Factory):
                    visit(child, role)
            lighter: list[Factory] = []
            if isinstance(value, list | tuple):
                # Adding an operating component to a list, such as an action, leaves the list's own entry unchanged.
                lighter = [item for item in value if isinstance(item, Factory) and item.component.role < role]
                value = [item for item in value if item not in lighter]
                for item in lighter:
                    put(f"{key}[{item!r}]", "True", item.component.role, False)
            is_empty = bool(lighter) and not value and component.parameters[name].default in ((), [])
            put(key, render(map_leaves(_named, value), canonical=True), role, argument.is_default or is_empty)
            if any(map(_is_path, leaves(value))):
                settings[key]["is_path"] = True

    for root in roots:
        visit(root, Role.TRAINING)
    return dict(sorted(settings.items()))


def _is_path(leaf: Any) -> bool:
    """A study binds a job's output as text, which a parameter without an annotation keeps."""
    return isinstance(leaf, Path) or (type(leaf) is str and bool(types.output_around(leaf)))


def entry(value: str, role: Role = Role.TRAINING, default: bool = False) -> Setting:
    return Setting(value=value, role=_ROLE_NAMES[role], default=default)


def paths_in(value: str) -> list[str]:
    """Returns the absolute paths in the gin text of a setting."""
    return re.findall(r"'(/[^'\n]*)'", value)


def selectors_in(value: str) -> set[str]:
    """Returns the components, without their scopes, that the gin text of a setting refers to."""
    return set(re.findall(r"@(?:[\w.]+/)*([\w.]+)", value))


def role_of(setting: Setting) -> Role:
    return _ROLES[setting["role"]]


def is_literal(value: Any) -> bool:
    """Whether gin text can express `value`."""
    kinds = (type(None), bool, int, float, str, Concealed, bytes, Factory)
    return all((type(leaf) in kinds or isinstance(leaf, Path)) and leaf == leaf for leaf in leaves(value))


def digest(settings: Settings, salt: str = "") -> str:
    """Returns eight hex digits that name the training settings.

    Defaults are left out, so that a parameter added by a later release does not rename a run. Paths below the working
    directory, where the runs are too, count as relative, so that moving a project keeps the names too.
    """
    here = f"{Path.cwd()}{os.sep}"
    named = {
        key: setting["value"].replace(f"'{here}", "'")
        for key, setting in settings.items()
        if role_of(setting) is Role.TRAINING and not setting["default"]
    }
    return hashlib.sha256((salt + json.dumps(named, sort_keys=True)).encode()).hexdigest()[:8]


def changes(old: Mapping[str, Setting], new: Mapping[str, Setting], at_least: Role = Role.OPERATING) -> list[Change]:
    """Lists the settings of this role and above that differ. A missing setting equals a default one."""
    found = []
    same = {key for key, setting in old.items() if key in new and new[key]["value"] == setting["value"]}
    for key in sorted((old.keys() | new.keys()) - same):
        present = [side[key] for side in (old, new) if key in side]
        before, after = (side[key]["value"] if key in side else None for side in (old, new))
        role = max(map(role_of, present))
        if role >= at_least and not (len(present) == 1 and present[0]["default"]):
            found.append(Change(key, before, after, role, _parts_that_differ(*present) if present[1:] else ()))
    return found


def _parts_that_differ(old: Setting, new: Setting) -> tuple[str, ...]:
    if "parts" not in old or "parts" not in new:
        return ()
    return tuple(name for name in old["parts"] | new["parts"] if old["parts"].get(name) != new["parts"].get(name))


def _named(leaf: Any) -> Any:
    """Replaces an object from a `gin.constant` by its name, since its `repr` may hold a memory address."""
    if is_literal(leaf):
        return leaf
    return Macro(gin_state.constant_name(leaf) or re.sub(r" at 0x\w+", "", repr(leaf)))
