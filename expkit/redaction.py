"""Recognises passwords, tokens and keys, and hides them in text that is about to be stored, sent or shown.

A secret is no part of a run's identity, so taking an ordinary setting for one could give a stale result. That is why a
name such as `pad_token` or `label_key`, which is common in both senses, counts only together with its value.
"""

import functools
import re
from collections.abc import Iterator, Sequence

HIDDEN = "***"

_ISSUERS = (
    "api|access|account|app|auth|aws|bearer|client|encryption|github|gitlab|hf|hub|huggingface|kaggle|licen[cs]e|mlflow"
    "|oauth|openai|private|refresh|sas|secret|security|service|signing|slack|ssh|subscription|tracking|wandb"
)
_ALWAYS = re.compile(
    rf"(.*_)?(password|passwd|passphrase|pwd|secret|authorization|cookie|webhook(_url)?|({_ISSUERS})_?(token|key))s?"
    r"|(.*_)?(access_key_id|session_token)|auth|.*password"
)
_TOKEN = re.compile(r"(.*_)?(token|credentials?)")
_KEY = re.compile(r"(?!.*(cache|hash|object|blob|file)_key)(.*_)?key")
_WORD_OR_FILE = re.compile(r"[A-Za-z_-]{1,15}|.*[\s<>\[\]].*|\W+|.*\.(json|txt|pem|ya?ml)")
_RANDOM = re.compile(r"(?=[\w+=-]*$).*?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}.*")

# A password may hold an @. If it holds a slash, it must not begin like a port.
_PASSWORD = re.compile(r"""://[^\s/:@\[]*:(?:([^\s/]+)|(?!\d+[/?#])([^\s'"]+?))@(?!sha256:)""")
_TOKEN_AS_USER = re.compile(r"https?://([^\s/:@]+)(?::|:x-oauth-basic|:\*\*\*)?@", re.IGNORECASE)
_QUERY = re.compile(r"""://[^\s?'"]{0,4096}\?([^\s#'"]*)""")
_SIGNATURE = re.compile(r"(x-\w+-)?(sig|signature)|hmac|rlkey")
# These change with each signing, unlike the parameters that say which object is meant.
_SIGNED_WITH = re.compile(
    r"x-(amz|goog|oss)-.*|exp|expires|policy|key-pair-id|googleaccessid|s[eiprstv]|sip|spr|srt|sk\w+"
)
_ASSIGNMENT = re.compile(
    r"""(?<![\w/-])-{0,2}([A-Za-z_][\w-]{0,80})(?=['"]?\s{0,80}(?::\s?\w+\s?)?[=:]\s{0,80}(['"])((?:(?!\2)[^\\\n]|\\.)*)\2"""
    r"""|=(?![$@{]|%[A-Za-z_])([^\s;&,'"()\[\]]+)(?![^\s;&,'"]))"""
)
_BEARER = re.compile(r"\b(?:Bearer|Authorization: \w+) (?![a-z]+\b)([\w.~+/=-]{8,}|\*\*\*)")
_SHORTEST_UNQUOTED = 8

# What this process has learnt from its configs. It is kept, since errors are printed after a command has ended.
_values: set[str] = set()
_names: set[str] = set()


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """Returns the last part of a dotted name in snake case."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.rpartition(".")[2]).lower()


def is_secret(name: str, value: str) -> bool:
    """Whether a setting, variable or header of this name holds a secret as its whole value."""
    words = _words(name)
    if value in ("", "None", "True", "False"):
        return False
    if _ALWAYS.fullmatch(words):
        return True
    if _TOKEN.fullmatch(words):
        return value == HIDDEN or not _WORD_OR_FILE.fullmatch(value)
    return bool(_KEY.fullmatch(words) and (value == HIDDEN or _RANDOM.fullmatch(value[:256])))


def secret_parts(text: str) -> list[str]:
    """Returns the passwords and signatures of the URLs in `text`, and what it assigns to the names of secrets."""
    return [text[start:end] for start, end in _spans(text)]


def hide_parts(text: str) -> str:
    """Hides the `secret_parts`. The result depends on the text alone, so it can be part of an identity."""
    return _hidden(text, _spans(text))


def remember(value: str, name: str | None = None) -> None:
    """Has `redact` hide this value wherever it appears, and any value that is assigned to this name."""
    if value and value != HIDDEN:
        _values.update([value, repr(value)[1:-1]])
    if name:
        _names.add(name.rpartition(".")[2])


def redact(text: str) -> str:
    """Hides the `secret_parts` and all that was remembered. Any message, diff or log line passes through here."""
    if text in _values:
        return HIDDEN
    text = _hidden(text, _spans(text, frozenset(_names)))
    for value in sorted(_values, key=len, reverse=True):
        for quote in ("",) if len(value) >= _SHORTEST_UNQUOTED else "'\"":
            text = text.replace(f"{quote}{value}{quote}", f"{quote}{HIDDEN}{quote}")
    return text


def redact_command(words: Sequence[str]) -> list[str]:
    """Redacts a command line, where a secret may also be the word after its flag."""
    return [
        HIDDEN if flag.startswith("-") and "=" not in flag and is_secret(flag.lstrip("-"), word) else redact(word)
        for flag, word in zip(["", *words], words, strict=False)
    ]


def _hidden(text: str, spans: list[tuple[int, int]]) -> str:
    for start, end in reversed(spans):
        text = text[:start] + HIDDEN + text[end:]
    return text


def _spans(text: str, names: frozenset[str] = frozenset()) -> list[tuple[int, int]]:
    """Returns the places of the secrets in order, with those that overlap joined."""
    found = [match.span(1) for match in _BEARER.finditer(text)]
    found += _in_urls(text) if "://" in text else ()
    for match in _ASSIGNMENT.finditer(text) if "=" in text or ":" in text else ():
        group = 3 if match[2] else 4
        if match[group] and (match[1] in names or is_secret(match[1], match[group])):
            found.append(match.span(group))
    joined: list[tuple[int, int]] = []
    for start, end in sorted(found):
        if joined and start < joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _in_urls(text: str) -> Iterator[tuple[int, int]]:
    yield from (match.span(1 if match[1] else 2) for match in _PASSWORD.finditer(text))
    for match in _TOKEN_AS_USER.finditer(text):
        if match[1] == HIDDEN or _RANDOM.fullmatch(match[1]) or match[0][-2] == ":" or "x-oauth-basic" in match[0]:
            yield match.span(1)
    for query in _QUERY.finditer(text):
        pairs = list(re.compile(r"([^&=]+)=([^&]+)").finditer(text, *query.span(1)))
        secret = [p for p in pairs if _SIGNATURE.fullmatch(p[1].lower()) or is_secret(p[1], p[2])]
        yield from (p.span(2) for p in pairs if p in secret or (secret and _SIGNED_WITH.fullmatch(p[1].lower())))
