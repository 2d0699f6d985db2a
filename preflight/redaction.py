"""Keeps tokens and passwords out of everything that we print or store."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

HIDDEN = "***"
SHORTEST = 6  # a shorter value would blank out ordinary words and numbers

_KEY = r"(?:api|access|secret|private|auth|wandb)[-_.]?key"
_WORD = rf"(?:token|secret|passw(?:or)?d|passphrase|credentials?|{_KEY}|auth)"
_NOT_SPECIAL = "(?<!eos_)(?<!bos_)(?<!pad_)(?<!unk_)"
_SECRET_NAME = re.compile(rf"(?i){_NOT_SPECIAL}{_WORD}$|(?-i:_KEY)$")
_WANDB_FLAGS, _WANDB_KEY_LENGTH = ("use_wandb", "use-wandb"), 40  # OpenRLHF's takes the key; others' are switches
# What a text must hold to be worth compiling the pattern for; and the pattern, whose first group is kept.
_SHAPES = (
    ("://", r"(://)[^/\s]{1,512}(?=@)"),
    ("://", r"(://[^/\s:]{1,512}:)(?!\d*\.\.\.)[^/\s@]{1,512}\.\.\."),  # cut short before its @
    ("?", r"(?i)([?&](?:[\w-]{0,20}signature|sig|key)=)[^\s&'\"`]+"),
    ("", r"\b()(?:hf_|ghp_|gho_|github_pat_|glpat-|sk-|wandb_v1_)[A-Za-z0-9][\w-]{23,}"),
    ("=", rf"(?i)((?:{_WORD}|(?-i:_KEY))=)(?:'[^']*'|\"[^\"]*\"|[^\s&'\"`]+)"),
    ("--", rf"(?i)(--[\w.-]{{0,40}}?{_WORD} +)(?:'[^']*'|\"[^\"]*\"|[^\s`-][^\s`]*)"),
    ("{", rf"(?i)({_NOT_SPECIAL}{_WORD}['\"\\]{{1,6}} *: *['\"\\]{{1,6}})[^'\"\s]+"),  # in JSON, perhaps quoted
    ("wandb", rf"(use[-_]wandb[ =]['\"]?)[\w-]{{{_WANDB_KEY_LENGTH},}}"),
    ("bearer ", r"(?i)\b(bearer +)[\w.~+/=-]{16,}"),
    ("authorization:", r"(?i)(authorization: *(?:basic|token) +)[^\s'\"]+"),
    ("-key:", r"(?i)(api-key: *)[^\s'\"]+"),
)


def is_secret(name: str) -> bool:
    """Whether a variable or flag of this name holds a secret."""
    return bool(_SECRET_NAME.search(name))


def secrets_in(variables: Mapping[str, str], words: Sequence[str] = ()) -> set[str]:
    """The secret values of an environment and a command line."""
    pairs = [*variables.items(), *(word.partition("=")[::2] for word in words)]
    pairs += [(flag, value) for flag, value in itertools.pairwise(words) if flag[:1] == "-" != value[:1]]
    named = {value for name, value in pairs if is_secret(name) and len(value) >= SHORTEST}
    return named | {value for name, value in pairs if name.endswith(_WANDB_FLAGS) and len(value) >= _WANDB_KEY_LENGTH}


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide the given values, and whatever has the shape of a secret."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
        for end in range(min(len(secret), 200), 3, -1) if "..." in text else ():  # a text that was cut short
            text = text.replace(f"{secret[:end]}...", f"{HIDDEN}...")
    lowered = text.lower()
    for sign, shape in _SHAPES:
        if sign in lowered:
            text = re.sub(shape, rf"\1{HIDDEN}", text)
    return text


def redact_all(value: Any, secrets: Iterable[str] = ()) -> Any:
    """`redact` every string in JSON-like data."""
    if isinstance(value, str | os.PathLike):
        return redact(str(value), secrets)
    if isinstance(value, Mapping):
        return {key: redact_all(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item, secrets) for item in value]
    return value
