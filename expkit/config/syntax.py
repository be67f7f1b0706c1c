"""Turns gin files and `--gin_bindings` into statements, with gin's own parser."""

import ast
import contextlib
import contextvars
import os
import re
import textwrap
import tokenize
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gin import config_parser

from expkit.config.statements import Binding, Import, Key, Macro, Origin, Reference, Source, StoredCode, render
from expkit.errors import UsageError, suggest
from expkit.runtime import process_state

SHIPPED = (Path(__file__).parent.parent / "gin_configs").resolve()
FOUND_IN = "# found in "
CODE_COPY = "# Uses the copy of the code in "
MOST_BYTES = 1_000_000
MOST_STATEMENTS = 10_000

_UNDECODED = "\uffff"  # Stands for a byte that is not UTF-8. Unicode reserves it for such uses.
_NOT_UTF_8 = "This is not UTF-8. Save the file as UTF-8."
_texts: contextvars.ContextVar[dict[str, str]] = contextvars.ContextVar("texts")


def read(files: Sequence[str | Path], bindings: Sequence[str] = ()) -> Source:
    """Reads `files` in order, then `bindings`."""
    reader = _Reader()
    paths = [find(str(name), None) for name in files]
    for path in paths:
        reader.read_file(path, ())
    for text in bindings:
        reader.read_text(textwrap.dedent(text).strip(), None, (None,))
    return Source(paths[0] if paths else None, reader.imports, reader.bindings, reader.code)


def find(name: str, asked_at: Origin | None) -> Path:
    """Finds a gin file next to the including file, then in the working directory, then among the shipped configs."""
    including = asked_at.file if asked_at else None
    folders = [*([including.parent] if including else []), Path.cwd(), SHIPPED]
    candidates = list(dict.fromkeys(folder / os.path.expanduser(name) for folder in folders))  # noqa: PTH111
    found = [path.resolve() for path in candidates if path.is_file()]
    if found:
        # A user's own simclr.gin may build on the shipped file of that name.
        return next((path for path in found if path != including), found[0])
    siblings = {str(Path(name).parent / path.name) for tried in candidates for path in tried.parent.glob("*.gin")}
    raise UsageError(
        f"{asked_at or '--gin_file'}: there is no gin file '{name}'.{suggest(name, siblings)} Searched:\n"
        + "\n".join(f"  {path}" for path in candidates)
    )


def recording() -> contextlib.AbstractContextManager[dict[str, str]]:
    """Yields the text of each file that the block reads, by its path."""
    return process_state.holding(_texts, {})


def rewritten(text: str, replace: Callable[[Binding], str | None]) -> str:
    """Returns gin text in which each binding is what `replace` returns for it. None leaves it as it is written."""
    lines, statements = text.split("\n"), _parse(text, None)
    ends = [*(own.location.line_num - 1 for own in statements[1:]), len(lines)]
    for statement, end in reversed(list(zip(statements, ends, strict=False))):
        first = statement.location.line_num - 1
        if not isinstance(statement, config_parser.BindingStatement):
            continue
        if (new := replace(_binding(statement, Origin(None, first + 1, "")))) is not None:
            while not lines[end - 1].partition("#")[0].strip():  # Those belong to the next statement.
                end -= 1
            lines[first:end] = [new] if new else []
    return "\n".join(lines)


def stored_code(text: str, path: Path) -> StoredCode | None:
    """Returns the copy of the code that the config `text` names, if `path` lies in the run or sweep that has it."""
    if not (named := re.search(rf"^{CODE_COPY}(code/[0-9a-f]+)$", text, re.MULTILINE)):
        return None
    folder = next((parent / named[1] for parent in path.parents if (parent / named[1]).is_dir()), None)
    return StoredCode(folder) if folder else None


class _Reader:
    def __init__(self) -> None:
        self.imports: list[Import] = []
        self.bindings: list[Binding] = []
        self.code: StoredCode | None = None
        self._statements = 0

    def read_file(self, path: Path, parents: tuple[Path | None, ...]) -> None:
        try:
            if path.stat().st_size > MOST_BYTES:
                raise UsageError(f"{path}: a gin file may have {MOST_BYTES:,} bytes at most.")
            # Invalid UTF-8 is harmless in a comment, and the parser rejects it in a value.
            text = path.read_text("utf-8-sig", errors="surrogateescape")
        except OSError as error:
            raise UsageError(f"{path}: cannot be read: {error.strerror}.") from None
        if not text.strip():
            raise UsageError(f"{path}: this file is empty. Has it been saved?")
        if "\0" in text:
            raise UsageError(f"{path}:1: this is UTF-16 or binary data. Save the file as UTF-8.")
        _texts.get({})[str(path)] = text
        self.code = self.code or stored_code(text, path)
        self.read_text(text, path, (*parents, path))

    def read_text(self, text: str, file: Path | None, parents: tuple[Path | None, ...]) -> None:
        for statement in _parse(text, file):
            origin = Origin(file, statement.location.line_num, statement.location.line_content.strip(), parents[:-1])
            self._statements += 1
            if self._statements > MOST_STATEMENTS:
                raise UsageError(f"{origin}: a config may have {MOST_STATEMENTS:,} statements at most.")
            if isinstance(statement, config_parser.IncludeStatement):
                path = find(statement.filename, origin)
                if path in parents:
                    cycle = " -> ".join(str(member) for member in (*parents[parents.index(path) :], path))
                    raise UsageError(f"{origin}: include cycle: {cycle}")
                self.read_file(path, parents)
            elif isinstance(statement, config_parser.ImportStatement):
                # expkit's own components are always registered, so no config depends on where they are defined.
                if statement.module.partition(".")[0] != "expkit":
                    self.imports.append(_import(statement.module, origin))
            elif isinstance(statement, config_parser.BindingStatement):
                self.bindings.append(_binding(statement, origin))


def _import(module: str, origin: Origin) -> Import:
    if module.startswith("__gin__"):
        raise UsageError(f"{origin}: dynamic registration is not supported. Name components with @expkit.register.")
    folder = re.search(rf"""{FOUND_IN}('.*'|".*")$""", origin.text)
    return Import(module, origin, Path(ast.literal_eval(folder[1])) if folder else None)


def _binding(statement: config_parser.BindingStatement, origin: Origin) -> Binding:
    scope, selector, name, value, _ = statement
    key = Key(scope, selector, name) if name else Key.macro(f"{scope}/{selector}" if scope else selector)
    return Binding(key, value, origin)


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
        scope, _, selector = scoped_configurable_name.rpartition("/")
        return Reference(scope, selector, evaluate)

    def macro(self, macro_name: str) -> Macro:
        return Macro(macro_name)


class _Parser(config_parser.ConfigParser):
    """Rejects two things that gin silently drops: the sign of `-%MACRO`, and a repeated dict key."""

    def __init__(self, text: str) -> None:
        super().__init__(text, _Delegate())
        self._keys: list[list[Any]] = []

    def parse_value(self) -> Any:
        negated = self.current_token.string == "-"
        self._keys.append([])
        value = super().parse_value()
        self._keys.pop()
        if negated and isinstance(value, Macro | Reference):
            self._raise_syntax_error(f"Gin has no arithmetic, so {value!r} cannot be negated.")
        return value

    def _parse_dict_item(self) -> tuple[Any, Any]:
        location = self._current_location()
        key, value = super()._parse_dict_item()
        if isinstance(key, list | dict):
            self._raise_syntax_error(f"{render(key)} cannot be a dict key.", location)
        if key in self._keys[-1]:
            self._raise_syntax_error(f"The key {render(key)} appears twice in this dict.", location)
        self._keys[-1].append(key)
        return key, value


def _parse(text: str, file: Path | None) -> list[Any]:
    statements: list[Any] = []
    text = re.sub("[\udc80-\udcff]", _UNDECODED, text)  # From Python 3.12 on, the tokenizer refuses surrogates.
    lines = text.split("\n")
    try:
        for statement in _Parser(text):
            if _UNDECODED in text and ascii(_UNDECODED)[1:-1] in ascii(statement._replace(location=None)):
                raise SyntaxError(_NOT_UTF_8, (None, statement.location.line_num, None, None))
            statements.append(statement)
    except (SyntaxError, tokenize.TokenError, RecursionError) as error:
        if isinstance(error, SyntaxError) and error.lineno and lines[error.lineno - 1 :] not in ([], [""]):
            number, problem = error.lineno, error.msg.strip().rpartition("\n")[2].strip()
        else:  # The text ended inside a statement, which is the first one after those that were read.
            read_up_to = statements[-1].location.line_num if statements else 0
            starts = (n for n, line in enumerate(lines, 1) if n > read_up_to and re.match(r"\s*[\w./]+\s*=", line))
            number, problem = next(starts, len(lines)), "A value is missing, or a bracket or quote is never closed."
        line = lines[number - 1].strip()
        if _UNDECODED in line.partition("#")[0]:
            problem = _NOT_UTF_8
        line = line.replace(_UNDECODED, "?")
        shown = f"\n    {line}" if file else ""
        raise UsageError(f"{Origin(file, number, line)}: {problem}{shown}{_advice(line, file is None)}") from None
    return statements


def _advice(line: str, is_flag: bool) -> str:
    """Guesses what was meant by a line that gin cannot parse."""
    code = line.partition("#")[0].strip()
    if odd := re.search("[\u2018\u2019\u201c\u201d\u00a0\u2212\u2013\u200b\ufeff]", code):
        return f"\nThe line has the typographic character U+{ord(odd[0]):04X}. Retype it with plain quotes and signs."
    if unquoted := re.fullmatch(r"""include\s+([^'"]+)""", code):
        return f"\nA file name needs quotes: include {unquoted[1]!r}"
    key, _, value = (part.strip() for part in code.partition("="))
    if code.endswith("="):
        return "\nThe value is missing. If it comes from a shell variable, is that set?"
    if not value or re.search(r"""^[@%]|['"]""", value):
        return ""
    if literal := {"true": "True", "false": "False", "none": "None", "null": "None"}.get(value.lower()):
        return f"\nWrite it as in Python: {key} = {literal}"
    if re.fullmatch(r"[\d.,e\s*/+-]*\d[\d.,e\s*/+-]*", value) and value[0] not in "/.":
        return "\nWrite one number, such as 0.001 or 1e5, without commas or arithmetic. Text needs quotes."
    if value[0] in "[({":
        return "\nText inside brackets needs quotes too, as in ['a', 'b']."
    quoted = f'--gin_bindings="{key}={value!r}"' if is_flag else f"{key} = {value!r}"
    where = " of its own, inside those of the shell" if is_flag else ""
    advice = f"\nText needs quotes{where}: {quoted}"
    if re.fullmatch(r"\w+(\.\w+)?", value):
        advice += "\nA component needs an @ instead, as in @optimizer.adam."
    return advice
