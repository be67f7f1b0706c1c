"""The code of a config as inputs: what training depends on, and what only evaluation does."""

import inspect
import weakref

from expkit import registry
from expkit.config import reach, settings
from expkit.config.settings import Setting, Settings
from expkit.config.spec import Spec
from expkit.parameters import Role
from expkit.version import __version__

TRAINING, EVALUATION = "code of ", "evaluation code of "
# Tells inputs without code of the user's from those that do not know their code.
KNOWN = "code"
# Upgrading expkit outdates no run, but a run that it happens to on the way records that.
RELEASE = f"{TRAINING}expkit"

_known = weakref.WeakKeyDictionary[Spec, Settings]()


def of(spec: Spec) -> Settings:
    """Returns entries for the user's modules, for components of a notebook, and for installed packages."""
    if spec not in _known:
        _known[spec] = _of(spec)
    return _known[spec]


def of_module(digest: reach.Digest, whole: str, role: Role = Role.TRAINING, default: bool = True) -> Setting:
    return Setting(value=digest.value, role=role.name.lower(), default=default, whole=whole, parts=digest.parts)


def is_dynamic(spec: Spec) -> bool:
    """Whether the code that training or a job reaches may use definitions that it does not name."""
    return any(own.is_dynamic for own in _divided(spec, _selectors(spec, Role.TRAINING), set()).values())


def _of(spec: Spec) -> Settings:
    components = registry.components().values()
    trained, evaluated = (_selectors(spec, role) for role in (Role.TRAINING, Role.EVALUATION))
    if not spec.is_job:
        evaluated |= {component.selector for component in components if component.kind == "metric"}
    # An import that supplies nothing to training may come and go, as a setting at its default may.
    essential = set(spec.code.files) - {name for module in spec.modules for name in module.files}
    scoring: set[str] = set()
    for module in spec.modules:
        registered = {component.selector for component in components if component.module in module.files}
        if not registered or registered & trained:
            essential |= set(module.files)
        elif registered & evaluated:
            scoring |= set(module.files)

    inputs = {KNOWN: settings.entry("recorded", default=True), RELEASE: settings.entry(__version__, default=True)}
    for name, digests in _divided(spec, trained, evaluated).items():
        whole = spec.code.files[name].digest
        if name in scoring - essential:
            both = f"{digests.training.value}+{digests.evaluation.value}"
            parts = reach.Digest(both, digests.training.parts | digests.evaluation.parts)
            inputs[EVALUATION + name] = of_module(parts, whole, Role.EVALUATION)
        else:
            is_optional = name not in essential or digests.training.value == reach.NOTHING
            inputs[TRAINING + name] = of_module(digests.training, whole, default=is_optional)
            inputs[EVALUATION + name] = of_module(digests.evaluation, whole, Role.EVALUATION)
    for selector, digest in spec.code.definitions.items():
        if selector in evaluated - trained:
            inputs[EVALUATION + selector] = settings.entry(digest, Role.EVALUATION, default=True)
        else:
            inputs[TRAINING + selector] = settings.entry(digest, default=selector not in trained)
    imported = {name for module in essential for name in spec.code.files[module].imports()}
    for package, digest in spec.code.packages.items():
        registered = {own.selector for own in components if f"{own.module}.".startswith(f"{package}.")}
        if registered & evaluated and not registered & trained and package not in imported:
            inputs[EVALUATION + package] = settings.entry(digest, Role.EVALUATION, default=True)
        else:
            inputs[TRAINING + package] = settings.entry(digest, default=True)
    return inputs


def _selectors(spec: Spec, role: Role) -> set[str]:
    values = " ".join(setting["value"] for setting in spec.settings.values() if settings.role_of(setting) is role)
    return settings.selectors_in(values)


def _divided(spec: Spec, trained: set[str], evaluated: set[str]) -> dict[str, reach.Digests]:
    if not spec.code.files:
        return {}
    if spec.code.definitions.keys() & trained:  # What a notebook's components reach in the files is unknown.
        nothing = reach.Digest(reach.NOTHING, {})
        return {name: reach.Digests(reach.Digest(f.digest, {}), nothing, True) for name, f in spec.code.files.items()}
    used = {own.selector: own for own in (*registry.components().values(), *spec.components)}
    tasks = [own.target for own in used.values() if own.kind == "task" and inspect.isclass(own.target)]
    tasks = [] if spec.is_job else tasks
    return reach.divided(
        tuple(spec.code.files.values()),
        trained=frozenset(_definition(used[selector].target) for selector in trained & used.keys()),
        evaluated=frozenset(_definition(used[selector].target) for selector in evaluated & used.keys()),
        tasks=frozenset(_definition(base) for task in tasks for base in task.__mro__),
    )


def _definition(target: object) -> reach.Definition:
    target = getattr(target, "func", target)  # A functools.partial.
    return getattr(target, "__module__", ""), getattr(target, "__qualname__", "").partition(".")[0]
