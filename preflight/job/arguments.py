"""Splits the script's own arguments as HfArgumentParser and TrlParser do, without knowing what it declares."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from preflight.core.edits import OPPOSITES, Spelling
from preflight.core.plugins import Unavailable
from preflight.facts.request import Environ
from preflight.facts.training import Arguments, Setting, Source
from preflight.system.files import BadFile, read_json, read_yaml

CONFIG_FLAGS = ("config", "config_file", "config_path", "cfg", "train_args_file")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
# How the names begin of the libraries' flags that take a truth value, for which "1" and "no" are such values too.
SWITCHES = ("bf16", "fp16", "tf32", "do_", "use_", "load_in_", "gradient_checkpointing", "packing", "push_to_hub")
OVERRIDE = r"\+*[\w.@]+="  # as in config=sft.yaml
NUMBER = r"[-+]?(\d[\d_]{0,30}\.?\d*|\.\d+)([eE][-+]?\d{1,3})?"


def read_arguments(argv: Sequence[str], environ: Environ) -> Arguments:
    """Read the script's flags, and the config file that they name."""
    words: dict[str, tuple[str, ...]] = {}
    flags: dict[str, Setting] = {}
    for flag, values in _split_at_flags(argv):
        name = key_of(flag)
        spelling = Spelling("flag" if values else "switch", flag)
        words[name] = tuple(values)
        flags[name] = Setting(_value_of(name, values), Source("flag", flag), spelling)
    file = _config_file(argv, words)
    if file is None:
        return Arguments(words=words, flags=flags)
    document, refusal = _read_config(file, environ)
    missing = refusal is not None and not os.path.exists(environ.path(file))
    return Arguments(words=words, flags=flags, file=file, document=document, refusal=refusal, file_missing=missing)


def is_flag(word: str) -> bool:
    """Say whether argparse takes this for a flag. A negative number, or a word with a space, is a value."""
    return bool(re.fullmatch(r"--?[A-Za-z_][^ =]*(=.*)?", word, re.DOTALL))


def key_of(flag: str) -> str:
    """Return the name under which a parser stores a flag: --max-length is max_length."""
    return flag.lstrip("-").replace("-", "_")


def file_key(name: str, file: str) -> Spelling:
    """Return the spelling of a key in a YAML or JSON file."""
    return Spelling("json key" if file.endswith(".json") else "yaml key", name, file)


def file_settings(arguments: Arguments) -> dict[str, Setting]:
    """Return what the script's config file sets."""
    if arguments.file is None or arguments.document is None:
        return {}
    source = Source("file", arguments.file)
    return {
        name: Setting(number_or_text(value), source, file_key(name, arguments.file))
        for name, value in arguments.document.items()
        if isinstance(name, str)
    }


def negated(setting: Setting) -> Setting:
    """Return what --no_x says of x."""
    if setting.spelling is None:
        return Setting(False, setting.source)
    return Setting(False, setting.source, setting.spelling._replace(words=OPPOSITES))


def truth(value: object) -> bool | None:
    """Read a word as HfArgumentParser and accelerate do; None if it is no truth value."""
    word = str(value).lower()
    if word in ("yes", "true", "t", "y", "1", "on"):
        return True
    if word in ("no", "false", "f", "n", "0", "off"):
        return False
    return None


def number_or_text(value: Any) -> Any:
    """Make a number of text that is one. PyYAML leaves 1e-5 as text, and the parser that gets it converts it."""
    if not isinstance(value, str) or not re.fullmatch(NUMBER, value):
        return value
    is_whole = value.lstrip("+-").replace("_", "").isdigit()
    try:
        return int(value) if is_whole else float(value)
    except ValueError:
        return value


def _split_at_flags(argv: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Pair each flag with its values. Words before the first flag, or after --flag=value, belong to none."""
    pairs: list[tuple[str, list[str]]] = []
    takes_more = False
    for word in argv:
        if is_flag(word):
            flag, equals, value = word.partition("=")
            pairs.append((flag, [value] if equals else []))
            takes_more = not equals
        elif takes_more:
            pairs[-1][1].append(word)
    return pairs


def _value_of(name: str, words: list[str]) -> Any:
    if not words:
        return True
    if len(words) > 1:
        return [_scalar(word) for word in words]
    if name.startswith(SWITCHES) and truth(words[0]) is not None:
        return truth(words[0])
    return _scalar(words[0])


def _scalar(word: str) -> Any:
    if word.lower() in ("true", "false"):
        return truth(word)
    return number_or_text(word)


def _config_file(argv: Sequence[str], words: Mapping[str, tuple[str, ...]]) -> str | None:
    """Find the file that stands first, or that a flag such as --config names."""
    candidates = list(argv[:1])
    for flag in CONFIG_FLAGS:
        candidates += words.get(flag, ())[:1]
    for word in candidates:
        is_other_syntax = is_flag(word) or word.startswith("@") or re.match(OVERRIDE, word)
        if word.endswith(CONFIG_SUFFIXES) and not is_other_syntax:
            return word
    return None


def _read_config(file: str, environ: Environ) -> tuple[Mapping[str, Any] | None, str | None]:
    """Return the file's settings, or why its reader would refuse it. Both are None where it was not read."""
    read = read_json if file.endswith(".json") else read_yaml
    try:
        document = read(environ.path(file))
    except BadFile as refusal:
        return None, str(refusal)
    except Unavailable:
        return None, None
    if not isinstance(document, dict):
        return None, None
    return document, None
