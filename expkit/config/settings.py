"""A config as a flat table of values, for naming runs and for comparing them."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from expkit.config import gin_state
from expkit.config.factory import Factory
from expkit.config.statements import Macro, leaves, map_leaves, render
from expkit.config.types import marker
from expkit.parameters import Role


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

    In an origin, the entry of a file has its `place`, and that of a part of a module the hash of the `whole` module.
    That of an evaluation set says whether it `is_test`.
    """

    value: str
    role: str
    default: bool
    is_path: NotRequired[bool]
    place: NotRequired[Place]
    whole: NotRequired[str]
    is_test: NotRequired[bool]


Settings = dict[str, Setting]


@dataclasses.dataclass(frozen=True)
class Change:
    """A setting that differs. None stands for one that is absent."""

    key: str
    old: str | None
    new: str | None
    role: Role

    def __str__(self) -> str:
        return f"{self.key}: {self.old or '(not set)'} -> {self.new or '(not set)'}"


def flatten(roots: Sequence[Factory]) -> Settings:
    """Lists every value that `roots` lead to. A component that is used in several roles gets the highest."""
    settings: Settings = {}

    def put(key: str, value: str, role: Role, default: bool) -> None:
        if key not in settings or role > role_of(settings[key]):
            settings[key] = Setting(value=value, role=role.name.lower(), default=default)

    def visit(factory: Factory, inherited: Role) -> None:
        for name, argument in factory.arguments.items():
            parameter, key, value = factory.component.parameters[name], str(factory.key(name)), argument.value
            if not is_literal(value) and not argument.binding:
                continue
            own = marker(parameter, Role)
            role = min(inherited, factory.component.role, Role.TRAINING if own is None else own)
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
            is_default = argument.is_default or (bool(lighter) and not value and parameter.default in ((), []))
            put(key, render(map_leaves(_named, value), canonical=True), role, is_default)
            if any(isinstance(leaf, Path) for leaf in leaves(value)):
                settings[key]["is_path"] = True

    for root in roots:
        visit(root, Role.TRAINING)
    return dict(sorted(settings.items()))


def role_of(setting: Setting) -> Role:
    return Role[setting["role"].upper()]


def is_literal(value: Any) -> bool:
    """Whether gin text can express `value`."""
    kinds = (type(None), bool, int, float, str, bytes, Factory)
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
    for key in sorted({*old, *new}):
        present = [side[key] for side in (old, new) if key in side]
        before, after = (side[key]["value"] if key in side else None for side in (old, new))
        role = max(map(role_of, present))
        if before != after and role >= at_least and not (len(present) == 1 and present[0]["default"]):
            found.append(Change(key, before, after, role))
    return found


def _named(leaf: Any) -> Any:
    """Replaces an object from a `gin.constant` by its name, since its `repr` may hold a memory address."""
    if is_literal(leaf):
        return leaf
    return Macro(gin_state.constant_name(leaf) or re.sub(r" at 0x\w+", "", repr(leaf)))
