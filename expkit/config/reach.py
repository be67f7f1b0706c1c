"""Divides the user's modules into what only evaluation reaches, and the rest.

A statement reaches every definition whose name it mentions, in any module. That finds too much and never too little,
so what stays in doubt counts for training.
"""

import ast
import dataclasses
import functools
import hashlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from expkit.config import code
from expkit.config.code import File

# The methods of a task that only evaluation calls.
_HOOKS = ("evaluate", "evaluate_whole", "metrics", "summarize")
# With one of these, code can reach a definition without naming it.
_DYNAMIC = frozenset({"getattr", "globals", "vars", "eval", "exec", "__dict__", "attrgetter", "methodcaller", "*"})

NOTHING = "none"

# A module, and the name of a function or class at its top level.
Definition = tuple[str, str]


class Digests(NamedTuple):
    training: str
    evaluation: str


@dataclasses.dataclass(frozen=True, eq=False)
class _Piece:
    """A top-level statement, or an evaluation hook of a task. It `defines` nothing if it may have other effects."""

    module: str
    text: str
    defines: frozenset[str]
    mentions: frozenset[str]
    is_import: bool = False
    is_hook: bool = False


@functools.lru_cache(maxsize=64)
def divided(
    files: tuple[File, ...],
    trained: frozenset[Definition],
    evaluated: frozenset[Definition],
    tasks: frozenset[Definition],
) -> dict[str, Digests]:
    """Returns two hashes for each module.

    Args:
        trained: The components that training calls.
        evaluated: The components that evaluation may call.
        tasks: The classes whose evaluation hooks it calls.
    """
    pieces = [piece for file in files for piece in _pieces(file, tasks)]

    def defining(wanted: Collection[Definition]) -> list[_Piece]:
        return [piece for piece in pieces if any((piece.module, name) in wanted for name in piece.defines)]

    scoring = _reached([*defining(evaluated), *(piece for piece in pieces if piece.is_hook)], pieces)
    training = _reached([*defining(trained), *(piece for piece in pieces if piece not in scoring)], pieces)
    if any(piece.mentions & _DYNAMIC for piece in training):
        training = set(pieces)
    digests = {}
    for file in files:
        own = [piece for piece in pieces if piece.module == file.name]
        digests[file.name] = Digests(
            training=_hash(piece for piece in own if piece in training),
            evaluation=_hash(piece for piece in own if piece not in training),
        )
    return digests


def _reached(roots: list[_Piece], pieces: list[_Piece]) -> set[_Piece]:
    by_name: dict[str, list[_Piece]] = {}
    for piece in pieces:
        for name in piece.defines:
            by_name.setdefault(name, []).append(piece)
    imported = {name for piece in pieces if piece.is_import for name in piece.mentions}
    reached, waiting = set(roots), list(roots)
    while waiting:
        piece = waiting.pop()
        for other in (other for name in piece.mentions for other in by_name.get(name, ())):
            # Many modules import the same names. Another module's import matters only if it is passed on.
            is_passed_on = other.defines & imported or other.module.rpartition(".")[2] in piece.mentions
            if other not in reached and (not other.is_import or other.module == piece.module or is_passed_on):
                reached.add(other)
                waiting.append(other)
    return reached


def _pieces(file: File, tasks: Collection[Definition]) -> list[_Piece]:
    if not (tree := code.syntax_tree(file.content)):
        return [_Piece(file.name, file.digest, frozenset(), _DYNAMIC)]
    pieces = []
    for statement in tree.body:
        if isinstance(statement, ast.ClassDef) and (file.name, statement.name) in tasks:
            hooks = [own for own in statement.body if isinstance(own, ast.FunctionDef) and own.name in _HOOKS]
            statement.body = [own for own in statement.body if own not in hooks]
            pieces += [dataclasses.replace(_piece(file.name, hook), is_hook=True) for hook in hooks]
        if isinstance(statement, ast.Import):
            pieces += [_piece(file.name, ast.Import([alias])) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            single = (ast.ImportFrom(statement.module, [alias], statement.level) for alias in statement.names)
            pieces += [_piece(file.name, own) for own in single]
        else:
            pieces.append(_piece(file.name, statement))
    return pieces


def _piece(module: str, statement: ast.stmt) -> _Piece:
    is_import = isinstance(statement, ast.Import | ast.ImportFrom)
    mentions = set() if isinstance(statement, ast.Import) else set(filter(None, map(_mentioned, ast.walk(statement))))
    return _Piece(module, ast.unparse(statement), frozenset(_defined(statement)), frozenset(mentions), is_import)


def _defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        # Any other decorator may enter it in a table, through which training could reach it.
        is_plain = all(_is_harmless(ast.unparse(decorator)) for decorator in statement.decorator_list)
        return [statement.name] if is_plain else []
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        names = [target.id for target in targets if isinstance(target, ast.Name)]
        has_call = any(isinstance(node, ast.Call) for node in ast.walk(statement))
        return names if len(names) == len(targets) and not has_call else []
    return []


def _is_harmless(decorator: str) -> bool:
    name = decorator.partition("(")[0]
    harmless = ("dataclass", "function", "cache", "lru_cache", "staticmethod", "override")
    return name in ("register", "expkit.register") or name.rpartition(".")[2] in harmless


def _mentioned(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.name if isinstance(node, ast.alias) else None


def _hash(pieces: Iterable[_Piece]) -> str:
    text = "\n".join(piece.text for piece in pieces)
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8] if text else NOTHING
