"""Tells whether a host would run the same expkit and the same packages as this process."""

import contextlib
import hashlib
import importlib.metadata
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from expkit import version
from expkit.config.spec import Spec
from expkit.runs import provenance

Versions = dict[str, str | None]

PACKAGE = Path(version.__file__).parent


def needed_by(specs: Iterable[Spec]) -> Versions:
    """Returns the versions here of expkit's own dependencies, and of the packages that the user's code imports."""
    files = {name: file for spec in specs for name, file in spec.code.files.items()}
    imported = {name.partition(".")[0] for file in files.values() for name in file.imports()}
    imported |= {name for spec in specs for name in spec.code.packages}
    imported -= {*sys.stdlib_module_names, *files, "expkit", "gin", "keras", "numpy", "tensorflow"}
    names = {*provenance.versions(tuple(sorted(imported))), "distributed"}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # A checkout need not be installed.
        required = importlib.metadata.requires("expkit") or ()
        names |= {re.split(r"[^\w.-]", line)[0] for line in required if "extra ==" not in line}
    return {name: own for name, own in installed(names).items() if own}


def installed(names: Iterable[str]) -> Versions:
    found: Versions = dict.fromkeys(names)
    for name in found:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found | {"python": f"{sys.version_info.major}.{sys.version_info.minor}", "expkit": _own_version()}


def differences(needed: Versions) -> str:
    """Says what this host has instead, or nothing."""
    here = installed(needed)
    return ", ".join(
        f"{name} {here[name]} instead of {own}" if here[name] else f"no {name}"
        for name, own in sorted(needed.items())
        if here[name] != own
    )


def _own_version() -> str:
    """Two checkouts may have the same version number, so their source counts too."""
    # In a checkout the methods are behind a link, which `rglob` does not follow.
    sources = {*PACKAGE.rglob("*.py"), *(PACKAGE / "experiments").rglob("*.py")}
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()
    return f"{version.__version__} (source {digest[:8]})"
