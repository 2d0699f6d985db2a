"""A framework's settings, read from its YAML file, its flags and its overrides, each with its source and spelling."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from preflight.core.edits import Spelling
from preflight.core.text import quote
from preflight.facts.training import Setting, Source
from preflight.job.arguments import file_key, key_of, number_or_text, truth
from preflight.job.context import Context, Refused
from preflight.system.files import BadFile, read_json, read_yaml

WORDS = {"true": True, "false": False, "none": None, "null": None}
REFERENCE = r"\$\{([^${}]*)\}"
LONGEST_VALUE = 4096  # of one with references, which can double at each step
DEEPEST_KEY = 4
DEEPEST_REFERENCE = 4


class Settings:
    """Settings by dotted key, as "train.micro_batch_size". What is read later overrules what was read before.

    A method that takes several keys takes them for names of one setting, and uses the first that has a value.
    """

    def __init__(self, context: Context) -> None:
        self.context = context
        self.found: dict[str, Setting] = {}
        self.file: str | None = None  # the user's own, which a fix may change
        self.partial = False  # a file was left unread, so what isn't set here may be set there

    def set(self, key: str, setting: Setting) -> None:
        """Keep a setting. A mapping is kept whole, and under its members' keys too."""
        self.found[key] = setting
        if isinstance(setting.value, dict) and key.count(".") < DEEPEST_KEY:
            for name, member in setting.value.items():
                self.set(f"{key}.{name}", Setting(member, setting.source))

    def read_file(self, name: str, *, unique_keys: bool = False, shipped: bool = False) -> None:
        """Read a YAML or JSON file.

        `unique_keys` is for tools that read it with OmegaConf. A file that is `shipped` in a package is no fix's place.
        """
        if "://" in name:
            self.partial = True
            return
        source = Source("file", name)
        for key, value in self._content_of(name, unique_keys).items():
            spelling = None if shipped else file_key(str(key), name)
            self.set(str(key), Setting(value, source, spelling))
        if not shipped:
            self.file = name

    def _content_of(self, name: str, unique_keys: bool) -> dict[Any, Any]:
        path = self.context.environ.path(name)
        is_json = name.endswith(".json")
        try:
            content = read_json(path) if is_json else read_yaml(path, unique_keys)
            if not isinstance(content, dict):
                raise BadFile("holds no settings of the form `key: value`")
        except BadFile as error:
            fix = f"Mend {quote(name)}."
            if not os.path.isfile(path):
                fix = f"Give its path from {quote(self.context.environ.cwd)}."
            raise Refused(f"{name} {error}", cause="The job would stop as it reads its settings.", fix=fix) from None
        return content

    def read_flags(self, argv: Sequence[str]) -> None:
        """Read `--key value`, `--key=value`, `--key a b`, and `--key` alone for true."""
        for flag, words in split_flags(argv):
            self.set(key_of(flag), Setting(_value_of(words), Source("flag", flag), Spelling("flag", flag)))

    def read_overrides(self, argv: Sequence[str]) -> None:
        """Read OmegaConf's `key=value`."""
        for word in argv:
            key, equals, text = word.partition("=")
            if equals:
                self.set(key, Setting(scalar(text), Source("flag", f"{key}="), Spelling("override", key)))

    def resolve(self) -> None:
        """Expand OmegaConf's `${key}` and `${oc.env:NAME,default}`. One that can't be expanded is left as it is."""
        for _ in range(DEEPEST_REFERENCE):
            for key, setting in self.found.items():
                text = setting.value
                if not isinstance(text, str) or "${" not in text or len(text) > LONGEST_VALUE:
                    continue
                expanded = re.sub(REFERENCE, self._referent, text)
                if len(expanded) <= LONGEST_VALUE:
                    self.found[key] = setting._replace(value=scalar(expanded))

    def _referent(self, reference: re.Match[str]) -> str:
        name = reference[1].strip()
        if name.startswith("oc.env:"):
            variable, _, default = name.removeprefix("oc.env:").partition(",")
            value = self.context.environ.variables.get(variable.strip(), default.strip() or None)
        else:
            value = self.raw(name)
        if isinstance(value, str | int) and len(str(value)) <= LONGEST_VALUE:
            return str(value)
        return reference[0]

    def find(self, *keys: str) -> Setting | None:
        """Return the first of these keys that has a value."""
        for key in keys:
            if key in self.found and self.found[key].value is not None:
                return self.found[key]
        return None

    def raw(self, *keys: str, default: Any = None) -> Any:
        """Return the value as it was read."""
        setting = self.find(*keys)
        return setting.value if setting else default

    def get(self, *keys: str, default: Any = None) -> Any:
        """Return the value, as a number if it is one."""
        return number_or_text(self.raw(*keys, default=default))

    def word(self, *keys: str, default: str = "") -> str:
        """Return the value as text in lower case."""
        return str(self.get(*keys, default=default)).lower()

    def on(self, *keys: str) -> bool:
        """Say whether any of these is switched on, or holds something."""
        return any(value and truth(value) is not False for value in map(self.get, keys))

    def several(self, *keys: str) -> bool:
        """Say whether any of these is a number above 1."""
        return any(isinstance(value, int) and value > 1 for value in map(self.get, keys))


def split_flags(argv: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each long flag with the words that follow it. Words before the first flag are left out."""
    starts = [at for at, word in enumerate(argv) if word.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(argv)], strict=False):
        flag, equals, value = argv[start].partition("=")
        if equals:
            yield flag, [value]
        else:
            yield flag, list(argv[start + 1 : end])


def flags_as_typed(argv: Sequence[str]) -> dict[str, Setting]:
    """Return each flag under the very name that was typed, with its one word, or else the list of its words."""
    if "--" in argv:
        argv = argv[: argv.index("--")]
    found = {}
    for flag, words in split_flags(argv):
        if " " not in flag:  # else argparse takes it for a value
            value = words[0] if len(words) == 1 else words
            found[flag[2:]] = Setting(value, Source("flag", flag), Spelling("flag", flag))
    return found


def _value_of(words: list[str]) -> Any:
    if not words:
        return True
    if len(words) == 1:
        return scalar(words[0])
    return [scalar(word) for word in words]


def scalar(text: str) -> Any:
    """Return the value that a typed word stands for. A list is in brackets, and a mapping is JSON."""
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    number = number_or_text(text)
    if number != text and str(number) == text:  # 007 and 1.10 may be folders
        return number
    if text.startswith(("{", "[")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    if text.startswith("[") and text.endswith("]"):
        return [word.strip(" '\"") for word in text[1:-1].split(",") if word.strip()]
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


def find_installed(name: str, context: Context) -> Path | None:
    """Find a file that a framework ships, in the job's Python environment."""
    if context.python is None:
        return None
    for folder in (*context.python.paths, *context.python.site_packages):
        if os.path.isfile(folder / name):
            return folder / name
    return None
