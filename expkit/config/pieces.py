"""Cuts a module into its top-level statements, and says what each defines and mentions. It runs none of them."""

import ast
import builtins
import contextlib
import dataclasses
import importlib.util
from collections.abc import Collection, Iterator

from expkit.config import code
from expkit.config.code import File

TOP_LEVEL = "the top level"

# The methods of a task that only evaluation calls.
_HOOKS = ("evaluate", "evaluate_whole", "metrics", "summarize")
# With one of these, code can reach a definition without naming it.
_DYNAMIC_BUILTINS = {"getattr", "globals", "locals", "vars", "eval", "exec", "__import__"}
_DYNAMIC_NAMES = {"__dict__", "__globals__", "f_globals", "__subclasses__", "__getattribute__", "read_pickle"}
_DYNAMIC_LIBRARIES = (
    *(
        "importlib",
        "inspect",
        "pkgutil",
        "pydoc",
        "runpy",
        "sys.modules",
        "operator.attrgetter",
        "operator.methodcaller",
    ),
    *("pickle", "cloudpickle", "dill", "joblib.load", "torch.load", "yaml.load", "yaml.unsafe_load"),
    *("fire", "hydra", "expkit.run", "builtins"),
)
# These leave a definition where it is. Any other decorator may enter it in a table, through which code can reach it.
_PLAIN_DECORATORS = (
    *("functools", "dataclasses", "contextlib", "typing", "abc", "tensorflow.function"),
    *("staticmethod", "classmethod", "property"),
)
_REGISTER = ("expkit.register", "expkit.registry.register")
# These keep no list of their subclasses, as TFDS's builders do.
_PLAIN_BASES = ("expkit", "keras", "tensorflow.keras", "tensorflow.Module", "torch", "typing", "enum", "abc")
_PLAIN_CALLS = ("pathlib.Path", "dataclasses.field", "enum.auto", "tuple", "list", "dict", "set", "frozenset", "float")

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """A top-level statement, or an evaluation hook of a task.

    Attributes:
        name: The name of its function or class, or `TOP_LEVEL`.
        defines: The names that it binds, if that is all it does. Empty if it may have other effects.
        is_dynamic: It may reach definitions that it does not name.
    """

    module: str
    name: str
    text: str
    defines: frozenset[str]
    mentions: frozenset[str]
    is_dynamic: bool = False
    is_import: bool = False
    is_hook: bool = False


@dataclasses.dataclass(frozen=True)
class Context:
    """What cutting one module needs to know of the others.

    Attributes:
        modules: The names of all of the user's modules.
        tasks: The module and name of each class whose evaluation hooks are pieces of their own.
        script: The module that runs as a program. Its gin files are unseen, so they may name any registered component.
        has_registry: Some class is told of its subclasses, so defining one has an effect.
    """

    modules: Collection[str]
    tasks: Collection[tuple[str, str]]
    script: str | None
    has_registry: bool


def of(file: File, context: Context) -> list[Piece]:
    if not (tree := code.syntax_tree(file.content)):
        return [Piece(file.name, TOP_LEVEL, file.digest, frozenset(), frozenset(), is_dynamic=True)]
    cutter = _Cutter(file, tree, context)
    return [piece for statement in tree.body for piece in cutter.pieces(statement)]


class _Cutter:
    def __init__(self, file: File, tree: ast.Module, context: Context) -> None:
        self._module, self._context = file.name, context
        self._imported: dict[str, set[str]] = {}
        package = file.name if file.is_package else file.name.rpartition(".")[0]
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                full = alias.name if alias.asname else alias.name.partition(".")[0]
                if isinstance(node, ast.ImportFrom):
                    full = "." * node.level + ".".join(filter(None, [node.module, alias.name]))
                    with contextlib.suppress(ImportError):
                        full = importlib.util.resolve_name(full, package)
                self._imported.setdefault(alias.asname or alias.name.partition(".")[0], set()).add(full)
        self._bound = {node.name for node in tree.body if isinstance(node, _Definition)}
        for statement in (own for own in tree.body if not isinstance(own, _Definition)):
            self._bound |= {node.name for node in ast.walk(statement) if isinstance(node, _Definition)}
            self._bound |= {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}

    def pieces(self, statement: ast.stmt) -> Iterator[Piece]:
        if isinstance(statement, ast.Import):
            yield from (self._import(ast.Import([alias]), alias) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                yield self._import(ast.ImportFrom(statement.module, [alias], statement.level), alias)
        elif isinstance(statement, _Definition):
            yield from self._definition(statement)
        elif _is_main_block(statement) and self._module != self._context.script:
            yield from (piece for own in getattr(statement, "orelse", ()) for piece in self.pieces(own))
        else:
            yield self._piece(statement, TOP_LEVEL, _assigned(statement))

    def _import(self, statement: ast.stmt, alias: ast.alias) -> Piece:
        piece = self._piece(
            statement, TOP_LEVEL, [] if alias.name == "*" else [alias.asname or alias.name.split(".")[0]]
        )
        mentions = frozenset() if isinstance(statement, ast.Import) else piece.mentions
        return dataclasses.replace(piece, mentions=mentions, is_import=True)

    def _definition(self, definition: _Definition) -> Iterator[Piece]:
        name = definition.name
        if name in ("__getattr__", "__dir__") or not self._is_plain(definition):
            yield self._piece(definition, name, [])
            return
        for evaluated in _evaluated_at_once(definition):
            if self._has_effect(evaluated):
                yield self._piece(evaluated, name, [])
        if isinstance(definition, ast.ClassDef) and (self._module, name) in self._context.tasks:
            hooks = [own for own in definition.body if isinstance(own, ast.FunctionDef) and own.name in _HOOKS]
            definition.body = [own for own in definition.body if own not in hooks]
            for hook in hooks:
                yield dataclasses.replace(self._piece(hook, f"{name}.{hook.name}", [hook.name]), is_hook=True)
        yield self._piece(definition, name, [name])

    def _piece(self, node: ast.AST, name: str, defines: list[str]) -> Piece:
        mentions: set[str] = set()
        # The inner parts of `a.b.c`, and a `getattr` whose name is written out, with its object.
        explained: set[ast.AST] = set()
        is_dynamic = False
        for own in ast.walk(node):
            if isinstance(own, ast.alias):
                mentions.add(own.name)
                is_dynamic |= own.name == "*"
            elif isinstance(own, ast.Call) and (attribute := _literal_attribute(own)):
                mentions.add(attribute)
                explained.update([own.func, own.args[0]])
            elif isinstance(own, ast.keyword):
                is_dynamic |= own.arg == "allow_pickle"
            elif isinstance(own, ast.Name | ast.Attribute):
                mentions.add(own.id if isinstance(own, ast.Name) else own.attr)
                explained.update([own.value] if isinstance(own, ast.Attribute) else [])
                is_dynamic |= own not in explained and self._is_dynamic(own)
        is_dynamic |= bool(mentions & _DYNAMIC_NAMES)
        return Piece(self._module, name, ast.unparse(node), frozenset(defines), frozenset(mentions), is_dynamic)

    def _is_dynamic(self, node: ast.expr) -> bool:
        """A module that is passed on as a value may have any of its functions called."""
        return any(
            name in _DYNAMIC_BUILTINS or name in self._context.modules or _is_within(name, _DYNAMIC_LIBRARIES)
            for name in self._meanings(node)
        )

    def _meanings(self, node: ast.expr) -> set[str]:
        """Returns the full names that a dotted name may stand for. It is '' for something of the module's own."""
        if isinstance(node, ast.Attribute):
            return {base and f"{base}.{node.attr}" for base in self._meanings(node.value)}
        if isinstance(node, ast.Subscript):
            return self._meanings(node.value)
        if not isinstance(node, ast.Name):
            return {""}
        outside = self._imported.get(node.id) or {node.id if hasattr(builtins, node.id) else ""}
        return outside | ({""} if node.id in self._bound else set())

    def _is_from(self, node: ast.expr, known: tuple[str, ...]) -> bool:
        names = self._meanings(node.func if isinstance(node, ast.Call) else node)
        return all(_is_within(name, known) and name.partition(".")[0] not in self._context.modules for name in names)

    def _is_plain(self, definition: _Definition) -> bool:
        """Whether nothing but its name can lead to it."""
        known = (*_PLAIN_DECORATORS, *(() if self._context.script else _REGISTER))
        for decorator in definition.decorator_list:
            is_accessor = isinstance(decorator, ast.Attribute) and decorator.attr in ("setter", "deleter")
            if not (is_accessor or self._is_from(decorator, known)):
                return False
        if not isinstance(definition, ast.ClassDef):
            return True
        members = (own for own in definition.body if isinstance(own, _Definition))
        return (
            not definition.keywords
            and all(map(self._is_plain_base, definition.bases))
            and all(map(self._is_plain, members))
        )

    def _is_plain_base(self, base: ast.expr) -> bool:
        def is_plain(name: str) -> bool:
            if not name or name.partition(".")[0] in {own.partition(".")[0] for own in self._context.modules}:
                return not self._context.has_registry
            return hasattr(builtins, name) or _is_within(name, _PLAIN_BASES)

        return not isinstance(base, ast.Call) and all(map(is_plain, self._meanings(base)))

    def _has_effect(self, node: ast.AST) -> bool:
        if isinstance(node, ast.stmt) and not _is_assignment_to_names(node):
            return True
        calls = (own for own in ast.walk(node) if isinstance(own, ast.Call))
        has_assignment = any(isinstance(own, ast.NamedExpr) for own in ast.walk(node))
        return has_assignment or not all(self._is_from(call, _PLAIN_CALLS) for call in calls)


def _evaluated_at_once(definition: _Definition) -> Iterator[ast.AST]:
    """Yields what a definition runs as its module is imported: arguments of decorators, defaults, a class's body."""
    for decorator in definition.decorator_list:
        yield from (*decorator.args, *decorator.keywords) if isinstance(decorator, ast.Call) else ()
    if not isinstance(definition, ast.ClassDef):
        yield from filter(None, (*definition.args.defaults, *definition.args.kw_defaults))
        return
    for member in definition.body:
        if isinstance(member, _Definition):
            yield from _evaluated_at_once(member)
        elif not (isinstance(member, ast.AnnAssign) and member.value is None):
            yield member


def _is_assignment_to_names(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign):
        return all(isinstance(target, ast.Name) for target in statement.targets)
    return isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)


def _assigned(statement: ast.stmt) -> list[str]:
    if not _is_assignment_to_names(statement) or any(isinstance(own, ast.Call) for own in ast.walk(statement)):
        return []
    return [own.id for own in ast.walk(statement) if isinstance(own, ast.Name) and type(own.ctx) is ast.Store]


def _is_main_block(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _literal_attribute(call: ast.Call) -> str | None:
    if isinstance(call.func, ast.Name) and call.func.id in ("getattr", "hasattr") and len(call.args) > 1:
        name = call.args[1]
        return name.value if isinstance(name, ast.Constant) and isinstance(name.value, str) else None
    return None


def _is_within(name: str, known: tuple[str, ...]) -> bool:
    return any(f"{name}.".startswith(f"{own}.") for own in known)
