"""Splits the script's own arguments as HfArgumentParser and TrlParser do, without knowing what it declares."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from preflight.core.edits import Spelling
from preflight.core.plugins import Unavailable
from preflight.facts.request import Environ
from preflight.facts.training import Arguments, Setting, Source
from preflight.system.files import BadFile, read_json, read_yaml

CONFIG_FLAGS = ("config", "config_file", "config_path", "cfg", "train_args_file")
# How the names begin of the libraries' flags that take a truth value, for which "1" and "no" are such values too.
SWITCHES = ("bf16", "fp16", "tf32", "do_", "use_", "load_in_", "gradient_checkpointing", "packing", "push_to_hub")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def read_arguments(line: Sequence[str], environ: Environ) -> Arguments:
    words: dict[str, tuple[str, ...]] = {}
    typed: dict[str, str] = {}
    name = None
    for word in line:
        if is_flag(word):
            flag, equals, value = word.partition("=")
            name = flag.lstrip("-").replace("-", "_")
            typed[name], words[name] = flag, (value,) if equals else ()
            name = None if equals else name
        elif name is not None:
            words[name] += (word,)
    flags = {
        name: Setting(
            _value_of(name, values), Source("flag", typed[name]), Spelling("flag" if values else "switch", typed[name])
        )
        for name, values in words.items()
    }
    named = [*line[:1], *(word for flag in CONFIG_FLAGS for word in words.get(flag, ())[:1])]
    file = next((word for word in named if word.endswith(CONFIG_SUFFIXES) and not is_flag(word)), None)
    document, refusal = _read_config(file, environ) if file else (None, None)
    return Arguments(words=words, flags=flags, file=file, document=document, refusal=refusal)


def is_flag(word: str) -> bool:
    """As argparse decides: a negative number, or a word with a space, is a value."""
    return bool(re.fullmatch(r"--?[A-Za-z_][^ =]*(=.*)?", word, re.DOTALL))


def file_key(name: str, file: str) -> Spelling:
    """The spelling of a key in a YAML or JSON file."""
    return Spelling("json key" if file.endswith(".json") else "yaml key", name, file)


def file_settings(arguments: Arguments) -> dict[str, Setting]:
    source = Source("file", arguments.file or "")
    return {
        name: Setting(number_or_text(value), source, file_key(name, source.where))
        for name, value in (arguments.document or {}).items()
        if isinstance(name, str)
    }


def truth(value: object) -> bool | None:
    """As HfArgumentParser and accelerate read a word; None for any other."""
    word = str(value).lower()
    if word in ("yes", "true", "t", "y", "1", "on"):
        return True
    return False if word in ("no", "false", "f", "n", "0", "off") else None


def number_or_text(value: Any) -> Any:
    """PyYAML leaves 1e-5 as text, and the parser that gets it makes a number of it."""
    if isinstance(value, str) and re.fullmatch(r"[-+]?(\d[\d_]{0,30}\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", value):
        try:
            return int(value) if value.lstrip("+-").replace("_", "").isdigit() else float(value)
        except ValueError:
            return value
    return value


def _value_of(name: str, values: tuple[str, ...]) -> Any:
    if len(values) == 1 and name.startswith(SWITCHES) and truth(values[0]) is not None:
        return truth(values[0])
    typed = [truth(word) if word.lower() in ("true", "false") else number_or_text(word) for word in values]
    return typed if typed[1:] else typed[0] if typed else True


def _read_config(file: str, environ: Environ) -> tuple[Mapping[str, Any] | None, str | None]:
    try:
        document = (read_json if file.endswith(".json") else read_yaml)(environ.path(file))
    except BadFile as refusal:
        return None, str(refusal)
    except Unavailable:
        return None, None
    return (document if isinstance(document, dict) else None), None
