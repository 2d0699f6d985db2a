"""OmegaConf in a script: `load`, `from_cli`, `merge` and their like."""

import os
from typing import Any

from preflight.core.edits import Spelling
from preflight.core.plugins import Unavailable
from preflight.facts.training import Setting, Source
from preflight.job.arguments import file_key
from preflight.job.hydra import interpolation, tree
from preflight.job.hydra.overrides import read_value
from preflight.job.hydra.tree import Section
from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries.config_values import to_entry, to_node
from preflight.job.script.values import ABSENT, UNKNOWN, ConfigNode, is_constant, options
from preflight.system.files import BadFile, read_yaml

CHANGE_NOTHING = (
    *("to_yaml", "save", "resolve", "set_struct", "set_readonly", "open_dict", "read_write", "select"),
    *("is_missing", "missing_keys", "is_config", "is_dict", "is_list", "to_container"),
)
YAML_WORDS = {"yes": True, "on": True, "no": False, "off": False, "": None, "~": None}


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    first = call.args[0] if call.args else None
    source = Source("script", call.where)
    match call.name:
        case "load":
            return _node(reader, _load(reader, call, call.get("file_", 0)))
        case "from_cli":
            return _node(reader, _from_words(call.get("args_list", 0) or _command_line(reader)))
        case "from_dotlist":
            return _node(reader, _from_words(call.get("dotlist", 0)))
        case "create" | "structured" | "DictConfig":
            return _node(reader, to_entry(reader, first if call.args else {}, source))
        case "merge" | "unsafe_merge":
            return _node(reader, _merged([to_entry(reader, each, source) for each in call.args]))
        case "to_container" | "to_object" if isinstance(first, ConfigNode):
            return _copied(first, {})
    if call.name not in CHANGE_NOTHING:
        for argument in options(first):
            if isinstance(argument, ConfigNode):
                reader.doubt_config(argument)
    return ABSENT


def _copied(value: Any, copies: dict[int, ConfigNode]) -> Any:
    """A copy of a node and of all under it."""
    if not isinstance(value, ConfigNode):
        return value
    if id(value) not in copies:
        copies[id(value)] = ConfigNode({name: _copied(each, copies) for name, each in value.items()})
    return copies[id(value)]


def _node(reader: Interpreter, section: Any) -> Any:
    if not isinstance(section, Section):
        return UNKNOWN
    expanded = interpolation.expand(section, reader.environ)
    reader.parsed_settings |= tree.flatten(expanded)
    node = to_node(expanded)
    node.unexpanded = section
    return node


def _command_line(reader: Interpreter) -> Any:
    argv = reader.current_argv
    return argv[1:] if isinstance(argv, list) else UNKNOWN


def _load(reader: Interpreter, call: LibraryCall, path: Any) -> Section | None:
    """A file's content. None where its name or its content is not known."""
    known = [option for option in options(path) if isinstance(option, str)]
    if len(known) != 1 or any(each.name == "chdir" for each in reader.calls):
        return None
    name = str(known[0])
    try:
        content = read_yaml(reader.cwd / name, unique_keys=True)
    except (BadFile, Unavailable):
        return None
    if not isinstance(content, dict):
        return None
    if os.path.isabs(name) and name.startswith(f"{reader.cwd}/"):
        name = os.path.relpath(name, reader.cwd)
    section: Section = tree.build(content, Source("file", name))
    for key, holder, last in tree.walk(section):
        holder[last] = holder[last]._replace(spelling=file_key(key, name))
    if len(options(path)) > 1:
        tree.doubt(section)
    return section


def _from_words(words: Any) -> Section | None:
    """Read `key=value` words, whose values are YAML."""
    if not isinstance(words, list | tuple) or not is_constant(words):
        return None
    section = Section()
    for word in words:
        key, _, text = str(word).partition("=")
        value = YAML_WORDS.get(text.lower(), read_value(text))
        entry = tree.build(value, Source("flag", f"{key}="))
        if isinstance(entry, Setting):
            entry = entry._replace(spelling=Spelling("override", key))
        if key:
            tree.merge(section, tree.nested(key, entry))
    return section


def _merged(parts: list[Any]) -> Section:
    merged = Section()
    for part in parts:
        if isinstance(part, Section):
            tree.merge(merged, part)
        else:
            tree.doubt(merged)
    return merged
