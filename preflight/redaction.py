"""Keeps tokens and passwords out of everything that we print or store."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

HIDDEN = "***"
SHORTEST = 6  # a shorter value would blank out ordinary words and numbers

_WORD = r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|(?:api|access|secret|private|auth|wandb)[-_]?key|auth)"
_SECRET_NAME = re.compile(rf"(?i)(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_){_WORD}$|(?-i:_KEY)$")
_SHAPES = (
    (re.compile(r"(://)[^/\s]{1,512}@"), rf"\1{HIDDEN}@"),
    (re.compile(r"\b(?:hf_|ghp_|gho_|github_pat_|glpat-|sk-|wandb_v1_)[A-Za-z0-9][\w-]{23,}"), HIDDEN),
    (re.compile(rf"(?i)({_WORD}=)(?:'[^']*'|\"[^\"]*\"|[^\s&'\"`]+)"), rf"\1{HIDDEN}"),
    (re.compile(rf"(?i)(--[\w.-]{{0,40}}?{_WORD} +)(?:'[^']*'|\"[^\"]*\"|[^\s`-][^\s`]*)"), rf"\1{HIDDEN}"),
    (re.compile(r"(?i)\b(bearer +)[\w.~+/=-]{16,}"), rf"\1{HIDDEN}"),
)


def is_secret(name: str) -> bool:
    """Whether a variable or flag of this name holds a secret."""
    return bool(_SECRET_NAME.search(name))


def secrets_in(variables: Mapping[str, str], words: Sequence[str] = ()) -> set[str]:
    """The secret values of an environment and a command line."""
    pairs = [*variables.items(), *(word.partition("=")[::2] for word in words)]
    pairs += [(flag, value) for flag, value in itertools.pairwise(words) if flag[:1] == "-" != value[:1]]
    return {value for name, value in pairs if is_secret(name) and len(value) >= SHORTEST}


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide the given values, and whatever has the shape of a secret."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for shape, replacement in _SHAPES:
        text = shape.sub(replacement, text)
    return text


def redact_all(value: Any, secrets: Iterable[str] = ()) -> Any:
    """`redact` every string in JSON-like data."""
    if isinstance(value, str):
        return redact(value, secrets)
    if isinstance(value, Mapping):
        return {key: redact_all(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item, secrets) for item in value]
    return value
