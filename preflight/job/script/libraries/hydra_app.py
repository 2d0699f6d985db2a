"""Hydra in a script: @hydra.main, the ConfigStore, and `instantiate`."""

from pathlib import Path
from typing import Any

from preflight.core.edits import Edit
from preflight.facts.command import Problem
from preflight.facts.training import Source
from preflight.job import hydra
from preflight.job.hydra import tree
from preflight.job.hydra.repository import ConfigRepository, make_config
from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries.config_values import to_entry, to_node
from preflight.job.script.values import ABSENT, MORE, UNKNOWN, ConfigNode, LibraryObject, is_constant, plain
from preflight.knowledge import versions

INSTANTIATE = ("hydra.utils.instantiate", "hydra.utils.call")
DIRECTIVES = ("_target_", "_partial_", "_recursive_", "_convert_", "_args_")
DEEPEST = 8


def main_config(reader: Interpreter, decorator: LibraryCall, folder: Path) -> Any:
    """The config that @hydra.main passes. `folder` is that of the decorator's file."""
    version_base = decorator.get("version_base", 2, "1.1")
    is_legacy = version_base == "1.1"
    path = decorator.get("config_path", 0, "." if is_legacy else None)
    name = decorator.get("config_name", 1)
    argv = reader.current_argv
    is_known = is_constant([path, name]) and isinstance(argv, list) and is_constant(argv)
    if not is_known or not versions.HYDRA_HAS_NESTED_DEFAULTS.holds_for(reader.modules.version("hydra-core")):
        return UNKNOWN
    words = [str(word) for word in argv[1:]]
    if reader.local_rank_flag is not None and argv == reader.argv:
        reader.note_problem(_refuses_local_rank(words.pop(0).partition("=")[0]), decorator)

    repository = _repository(reader)
    application = hydra.Application(folder, plain(path), plain(name))
    composed = hydra.compose(application, words, repository, reader.environ)
    for problem in composed.problems:
        reader.note_problem(problem, decorator)
    reader.changes_folder |= is_legacy if composed.changes_folder is None else bool(composed.changes_folder)
    reader.parsed_settings |= tree.flatten(composed.config)
    return to_node(composed.config)


def _refuses_local_rank(flag: str) -> Problem:
    return Problem(
        summary=f"the script gets {flag}, which Hydra refuses",
        cause=f'The launcher adds {flag}=N. Every rank would exit at once with "unrecognized arguments".',
        fix=["Add before the script's name:", Edit("omit_local_rank", True)],
    )


def _repository(reader: Interpreter) -> ConfigRepository:
    """The places of configs, with all that the script has stored so far."""
    repository = ConfigRepository(reader.cwd, reader.modules.search)
    stores = [call for call in reader.calls if call.library == "hydra" and call.name == "store"]
    for call in stores:
        name, group, package = call.get("name", 0), call.get("group", 2), call.get("package", 3)
        content = to_entry(reader, call.get("node", 1), Source("script", call.where))
        is_seen = isinstance(content, tree.Section) and not tree.is_unseen(content.get("defaults"))
        if is_seen and is_constant([name, group, package]):
            repository.stored[f"{group}/{name}" if group else str(name)] = make_config(content, plain(package))
        else:
            repository.is_complete = False
    may_store_unseen = bool(reader.unread) or (not stores and reader.modules.mention(b"ConfigStore"))
    if may_store_unseen or "hydra_zen" in reader.libraries or reader.modules.mention(b"SearchPathPlugin"):
        repository.is_complete = False
    return repository


def handle_call(reader: Interpreter, call: LibraryCall) -> Any:
    if call.target.name not in INSTANTIATE:
        return ABSENT
    config = call.get("config", 0)
    if not isinstance(config, dict) or not isinstance(config.get("_target_"), str):
        return ABSENT
    keywords = {name: value for name, value in call.keywords.items() if name != "config"}
    return _instantiate(reader, config | keywords, call.args[1:], call.where, 0)


def _instantiate(reader: Interpreter, config: dict[Any, Any], args: list[Any], where: str, depth: int) -> Any:
    """Call what `_target_` names, with the other keys as keywords."""
    if config.get("_partial_", False) is not False or "_args_" in config or depth > DEEPEST:
        return UNKNOWN
    keywords = {name: value for name, value in config.items() if name not in DIRECTIVES}
    if config.get("_recursive_", True) is True:
        for name, value in keywords.items():
            if isinstance(value, ConfigNode) and isinstance(value.get("_target_"), str):
                keywords[name] = _instantiate(reader, value, [], where, depth + 1)
    top, *rest = config["_target_"].split(".")
    if MORE in config or not top.isidentifier():
        keywords[MORE] = UNKNOWN
    target = reader.import_dotted(top, rest)
    if isinstance(target, LibraryObject) and target.name in INSTANTIATE:
        return UNKNOWN
    return reader.call(target, args, keywords, where)
