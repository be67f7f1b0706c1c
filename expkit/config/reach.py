"""Finds the parts of the user's modules that training or a job reaches, and those that only evaluation does.

A statement reaches every definition whose name it mentions, in any module. That finds too much and never too little.
A module's top-level statements always count. A function or class counts only if it is reached.
"""

import functools
import hashlib
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from expkit.config import pieces as cutting
from expkit.config.code import File
from expkit.config.pieces import TOP_LEVEL, Piece

NOTHING = "none"

# A module, and the name of a function or class at its top level.
Definition = tuple[str, str]

_REGISTRY = re.compile(rb"__init_subclass__|metaclass|tfds|tensorflow_datasets")


class Digest(NamedTuple):
    """A hash of what counts of one module, and one of each function or class in that, by its name."""

    value: str
    parts: dict[str, str]


class Digests(NamedTuple):
    """`is_dynamic` says that the code may reach what it does not name, so that all of it counts for training."""

    training: Digest
    evaluation: Digest
    is_dynamic: bool = False


@functools.lru_cache(maxsize=64)
def divided(
    files: tuple[File, ...],
    trained: frozenset[Definition] = frozenset(),
    evaluated: frozenset[Definition] = frozenset(),
    tasks: frozenset[Definition] = frozenset(),
    script: str | None = None,
) -> dict[str, Digests]:
    """Returns the hashes of each module.

    Args:
        trained: The components that training or a job calls.
        evaluated: The components that evaluation may call.
        tasks: The classes whose evaluation hooks it calls.
        script: The module that runs as a program, if one does.
    """
    has_registry = any(_REGISTRY.search(file.content) for file in files)
    context = cutting.Context({file.name for file in files}, tasks, script, has_registry)
    pieces = [piece for file in files for piece in cutting.of(file, context)]

    def defining(wanted: Collection[Definition]) -> list[Piece]:
        return [piece for piece in pieces if any((piece.module, name) in wanted for name in piece.defines)]

    scoring = _reached([*defining(evaluated), *(piece for piece in pieces if piece.is_hook)], pieces)
    training = _reached([*defining(trained), *(piece for piece in pieces if not piece.defines)], pieces)
    is_dynamic = any(piece.is_dynamic for piece in training)
    # An import or an alias counts itself, but does not reach the function that it names unless something uses it.
    training |= {piece for piece in pieces if is_dynamic or (piece.name == TOP_LEVEL and piece not in scoring)}
    scoring = (set(pieces) if any(piece.is_dynamic for piece in scoring) else scoring) - training
    return {
        file.name: Digests(
            _digest([piece for piece in pieces if piece.module == file.name and piece in training]),
            _digest([piece for piece in pieces if piece.module == file.name and piece in scoring]),
            is_dynamic,
        )
        for file in files
    }


def _reached(roots: list[Piece], pieces: list[Piece]) -> set[Piece]:
    by_name: dict[str, list[Piece]] = {}
    for piece in pieces:
        for name in piece.defines:
            by_name.setdefault(name, []).append(piece)
    imported = {name for piece in pieces if piece.is_import or not piece.defines for name in piece.mentions}
    reached, waiting = set(roots), list(roots)
    while waiting:
        piece = waiting.pop()
        for other in (other for name in piece.mentions for other in by_name.get(name, ())):
            # Many modules import the same names. Another module's import matters only if it may be passed on.
            is_passed_on = other.mentions or other.defines & imported or other.module.split(".")[-1] in piece.mentions
            if other not in reached and (not other.is_import or other.module == piece.module or is_passed_on):
                reached.add(other)
                waiting.append(other)
    return reached


def _digest(pieces: list[Piece]) -> Digest:
    names = dict.fromkeys(piece.name for piece in pieces)
    return Digest(_hash(pieces), {name: _hash(own for own in pieces if own.name == name) for name in names})


def _hash(pieces: Iterable[Piece]) -> str:
    text = "\n".join(piece.text for piece in pieces)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8] if text else NOTHING
