"""A framework's settings, read from its YAML file, its flags and its overrides, each with its source."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from preflight.core.text import quote
from preflight.facts.training import Source
from preflight.job.arguments import number_or_text, truth
from preflight.job.context import Context, Refused
from preflight.system.files import YAML_LIMIT, BadFile, read_json, read_text, read_yaml

WORDS = {"true": True, "false": False, "none": None, "null": None}
REFERENCE = r"\$\{([^${}]*)\}"
LONGEST_VALUE = 4096  # of one with references, which can double at each step
DEEPEST_KEY = 4


class Settings:
    """Values by dotted key, as "train.micro_batch_size". What is read later overrules what was read before."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.values: dict[str, Any] = {}
        self.sources: dict[str, Source] = {}
        self.file: str | None = None
        self.partial = False  # a file was left unread, so what isn't set here may be set there

    def set(self, key: str, value: Any, source: Source) -> None:
        """A mapping is kept whole, and under its members' keys too."""
        self.values[key], self.sources[key] = value, source
        if isinstance(value, dict) and key.count(".") < DEEPEST_KEY:
            for name, member in value.items():
                self.set(f"{key}.{name}", member, source)

    def read_file(self, name: str, *, unique_keys: bool = False) -> None:
        """A YAML or JSON file. `unique_keys` is for tools that read it with OmegaConf."""
        if "://" in name:
            self.partial = True
            return
        path = self.context.environ.path(name)
        try:
            content = read_json(path) if name.endswith(".json") else read_yaml(path)
            if not isinstance(content, dict):
                raise BadFile("holds no settings of the form `key: value`")
            if unique_keys and not name.endswith(".json"):
                _refuse_duplicates(read_text(path, YAML_LIMIT))
        except BadFile as error:
            fix = f"Mend {quote(name)}." if path.is_file() else f"Give its path from {quote(self.context.environ.cwd)}."
            raise Refused(f"{name} {error}", cause="The job would stop as it reads its settings.", fix=fix) from None
        self.file = name
        for key, value in content.items():
            self.set(str(key), value, Source("file", name))

    def read_flags(self, words: Sequence[str]) -> None:
        """`--key value`, `--key=value`, `--key a b`, and `--key` alone for true."""
        for flag, given in split_flags(words):
            values = [scalar(word) for word in given]
            value = values if len(values) > 1 else values[0] if values else True
            self.set(key_of(flag), value, Source("flag", flag))

    def read_overrides(self, words: Sequence[str]) -> None:
        """OmegaConf's `key=value`."""
        for word in words:
            key, equals, text = word.partition("=")
            if equals:
                self.set(key, scalar(text), Source("flag", f"{key}="))

    def resolve(self) -> None:
        """Expand OmegaConf's `${key}` and `${oc.env:NAME,default}`. One that can't be expanded is left as it is."""
        for _ in range(4):
            for key, value in self.values.items():
                if isinstance(value, str) and "${" in value and len(value) <= LONGEST_VALUE:
                    expanded = re.sub(REFERENCE, self._referent, value)
                    self.values[key] = scalar(expanded) if len(expanded) <= LONGEST_VALUE else value

    def _referent(self, reference: re.Match[str]) -> str:
        name = reference[1].strip()
        value = self.values.get(name)
        if name.startswith("oc.env:"):
            variable, _, default = name.removeprefix("oc.env:").partition(",")
            value = self.context.environ.variables.get(variable.strip(), default.strip() or None)
        return str(value) if isinstance(value, str | int) and len(str(value)) <= LONGEST_VALUE else reference[0]

    def find(self, keys: str) -> str | None:
        """The first of these keys, parted by spaces, that has a value."""
        return next((key for key in keys.split() if self.values.get(key) is not None), None)

    def get(self, keys: str, default: Any = None) -> Any:
        key = self.find(keys)
        return default if key is None else number_or_text(self.values[key])

    def word(self, keys: str, default: str = "") -> str:
        return str(self.get(keys, default)).lower()

    def on(self, keys: str) -> bool:
        """Whether any of these is switched on, or holds something."""
        return any(self.get(key) and truth(self.get(key)) is not False for key in keys.split())

    def several(self, keys: str) -> bool:
        """Whether any of these is a number above 1."""
        return any(isinstance(size := self.get(key), int) and size > 1 for key in keys.split())


def _refuse_duplicates(text: str) -> None:
    import yaml

    seen = set()
    document: Any = yaml.compose(text, yaml.SafeLoader)
    for key, _ in document.value:
        if key.value in seen and key.value != "<<":
            raise BadFile(f"sets {key.value} a second time on line {key.start_mark.line + 1}, which OmegaConf refuses")
        seen.add(key.value)


def split_flags(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Each long flag with the words that follow it. Words before the first flag are left out."""
    starts = [at for at, word in enumerate(words) if word.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        flag, equals, value = words[start].partition("=")
        yield flag, [value] if equals else list(words[start + 1 : end])


def key_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


def scalar(text: str) -> Any:
    """A typed word as the value that it stands for. A list is in brackets, and a mapping is JSON."""
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    if (number := number_or_text(text)) != text and str(number) == text:  # 007 and 1.10 may be folders
        return number
    if text.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    if text.startswith("[") and text.endswith("]"):
        return [word.strip(" '\"") for word in text[1:-1].split(",") if word.strip()]
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def find_installed(name: str, context: Context) -> Path | None:
    """A file that a framework ships, in the job's Python environment."""
    folders = (*context.python.paths, *context.python.site_packages) if context.python else ()
    return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)
