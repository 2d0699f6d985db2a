"""Hydra's overrides: `key=value`, `+key=value`, `++key=value` and `~key` [grammar/OverrideParser.g4]."""

import re
from typing import Any, NamedTuple

from preflight.core.edits import Spelling
from preflight.core.text import closest, quote, shorten
from preflight.facts.command import Problem
from preflight.facts.training import Setting, Source
from preflight.job.context import Refused
from preflight.job.hydra import tree
from preflight.job.hydra.tree import Section

WORDS = {"true": True, "false": False, "null": None}
INTEGER = re.compile(r"[-+]?(0|[1-9](_?\d){0,30})")
FLOAT = re.compile(r"[-+]?((0|[1-9]\d*)\.\d*|\.\d+|(0|[1-9]\d*)(?=[eE]))([eE][-+]?\d{1,3})?")
OPENING, CLOSING = "[{(", "]})"
COMPUTED = "${computed:}"  # stands for a value that a function or a sweep gives
MOST_COMPARED = 2000  # keys, in looking for a mistyped one
STOPS = "Hydra would stop before the script's function starts."


class Override(NamedTuple):
    prefix: str  # "", "+", "++" or "~"
    key: str
    package: str | None  # of a group, as in model@critic=small
    value: Any
    word: str  # as typed

    @property
    def text(self) -> str:
        return self.word.partition("=")[2]


def parse(word: str, multirun: bool = False) -> Override:
    """Read one override. Raises `Refused` for the common faults of syntax, and lets rare ones through."""
    left, equals, text = word.partition("=")
    target = left.strip().lstrip("+~")
    prefix = left.strip().removesuffix(target)
    key, at, package = target.partition("@")
    if not key or (not equals and prefix != "~"):
        raise Refused(f"{_shown(word)} is not an override", cause=STOPS, fix="Write each as key=value, with no spaces.")
    is_sweep = len(_split_outside_brackets(text, ",")) > 1
    has_bare_equals = len(_split_outside_brackets(text, "=")) > 1
    if has_bare_equals or (is_sweep and not multirun):
        sign = "an equals sign" if has_bare_equals else "a comma"
        quoted = f"{left}='{text}'"
        raise Refused(
            f"the value of {_shown(key)} has {sign} outside quotes",
            cause=STOPS,
            fix=f"Quote it for Hydra as well as for the shell:\n  {_double_quoted(quoted)}",
        )
    value = read_value(text)
    if is_sweep:
        value = COMPUTED
    return Override(prefix, key, package if at else None, value, word)


def _double_quoted(word: str) -> str:
    if re.fullmatch(r"[\w+@./=,:' -]+", word):
        return f'"{word}"'
    return quote(word)


def _shown(word: str) -> str:
    return shorten(word, 50)


def read_value(text: str) -> Any:
    """The value that the right side of an override stands for."""
    text = text.strip()
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    if INTEGER.fullmatch(text):
        return int(text)
    if FLOAT.fullmatch(text):
        return float(text)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace("\\" + text[0], text[0])
    if text.startswith(("[", "{")):
        items = [item for item in _split_outside_brackets(text[1:-1], ",") if item.strip()]
        if text.startswith("["):
            return [read_value(item) for item in items]
        pairs = [item.partition(":") for item in items]
        return {key.strip(): read_value(value) for key, _, value in pairs}
    if re.match(r"\w+\(", text):
        return COMPUTED
    return re.sub(r"\\([\\()\[\]{}:=, \t])", r"\1", text)


def _split_outside_brackets(text: str, separator: str) -> list[str]:
    parts = [""]
    depth = 0
    for token in re.findall(r"""\\.|'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|.""", text, re.DOTALL):
        if token == separator and depth == 0:
            parts.append("")
            continue
        if token in OPENING:
            depth += 1
        elif token in CLOSING:
            depth -= 1
        parts[-1] += token
    return parts


def apply(override: Override, config: Section) -> Problem | None:
    """Change the config as the override says, or give the reason why Hydra wouldn't."""
    key = override.key
    if "[" in key:  # it names an item of a list
        key = key.partition("[")[0]
        if tree.select(config, key) is not None:
            tree.merge(config, tree.nested(key, tree.UNSEEN))
        return None
    path, entry = _deepest(config, key)
    exists = path == key
    is_judged = key.partition(".")[0] != "hydra"
    if not exists and isinstance(entry, Setting) and (tree.is_unseen(entry) or isinstance(entry.value, list)):
        tree.merge(config, tree.nested(path, tree.UNSEEN))
        return None
    if override.prefix == "~":
        if not is_judged:
            return None
        return _delete(override, config, exists, entry)

    # Keys that a `+` brings may be a group's, from a config that a library registers.
    was_added = isinstance(entry, Setting) and entry.source.where.startswith("+")
    is_missing = isinstance(entry, Setting) and entry.value == tree.MISSING
    may_exist = exists or was_added or is_missing or (isinstance(entry, Section) and entry.is_open)
    if is_judged and not override.prefix and not may_exist:
        return _unknown_key(override, config)
    holds_value = exists and (isinstance(entry, Section) or _is_plain_value(entry))
    if is_judged and override.prefix == "+" and holds_value and not isinstance(override.value, dict | list):
        return Problem(
            summary=f"{_shown(key)} is in the config already, so + can't add it",
            cause=STOPS,
            fix=f"Drop the plus:\n  {quote(override.word.removeprefix('+'))}",
        )

    new = tree.build(override.value, Source("flag", f"{override.prefix}{key}="))
    if isinstance(new, Setting) and override.prefix:
        new = new._replace(spelling=Spelling("override", f"++{key}"))
    tree.merge(config, tree.nested(key, new))
    return None


def _is_plain_value(entry: Setting) -> bool:
    return entry.value not in (None, tree.MISSING) and not tree.is_unseen(entry)


def _deepest(config: Section, key: str) -> tuple[str, Any]:
    """The longest start of a key that the config has, and its entry."""
    entry: Any = config
    found = []
    for part in key.split("."):
        if not isinstance(entry, Section):
            break
        names = {str(name): name for name in entry}
        if part not in names:
            break
        entry = entry[names[part]]
        found.append(part)
    return ".".join(found), entry


def _delete(override: Override, config: Section, exists: bool, entry: Any) -> Problem | None:
    if exists:
        above, _, name = override.key.rpartition(".")
        holder = tree.select(config, above) if above else config
        if holder is not None:
            holder.pop(name, None)
        return None
    if isinstance(entry, Section) and entry.is_open:
        return None
    fix = f"Remove {quote(override.word)}."
    if close := _nearest_key(override.key, config):
        fix = f"Use the nearest key:\n  {quote('~' + close)}  # in place of {quote(override.word)}"
    return Problem(summary=f"the config has no key {_shown(override.key)} to delete", cause=STOPS, fix=fix)


def _unknown_key(override: Override, config: Section) -> Problem:
    fix = f"If the job reads this key, add it with a plus:\n  {quote('+' + override.word)}"
    if close := _nearest_key(override.key, config):
        corrected = quote(f"{close}={override.text}")
        fix = f"Use the nearest key:\n  {corrected}  # in place of {quote(override.key)}\n{fix}"
    return Problem(
        summary=f"the config has no key {_shown(override.key)}",
        cause=f"Hydra would stop at once with \"Could not override '{override.key}'\".",
        fix=fix,
    )


def _nearest_key(key: str, config: Section) -> str | None:
    """A key with the first wrong part mended, or else one of the same last name in another section."""
    path, entry = _deepest(config, key)
    known = path.split(".") if path else []
    wrong, *rest = key.split(".")[len(known) :]
    close = closest(wrong, map(str, entry), 0.7) if isinstance(entry, Section) else None
    if close and tree.select(config, ".".join([*known, close, *rest])) is not None:
        return ".".join([*known, close, *rest])
    keys = list(tree.flatten(config))[:MOST_COMPARED]
    name = key.rpartition(".")[2]
    namesakes = [each for each in keys if each.rpartition(".")[2] == name]
    return closest(key, namesakes, 0) or closest(key, keys, 0.85)
