"""The files that the script loads as data, and the columns that it reads before it could have made any."""

import ast
import os
import re
from collections.abc import Iterator
from typing import Any

from preflight.core.text import listing
from preflight.facts.command import Problem
from preflight.facts.inputs import Columns, DataPlan, DataSource
from preflight.job import vocabulary
from preflight.job.script import row_syntax
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.inputs import may_write_before
from preflight.job.script.modules import FAMILIAR
from preflight.job.script.values import MORE, Function, LibraryObject, is_constant

BUILDERS = ("json", "csv", "parquet", "text")
LOADERS = {
    **{f"datasets.Dataset.from_{name}": name for name in BUILDERS},
    "datasets.load_from_disk": "other",
    "datasets.Dataset.load_from_disk": "other",
    "pandas.read_csv": "csv",
    "pandas.read_json": "other",
    "pandas.read_parquet": "other",
}
PATH_KEYWORDS = ("path_or_paths", "dataset_path", "filepath_or_buffer", "path_or_buf", "path")
# Keywords that change neither which files are read nor how they are parsed.
NEUTRAL_KEYWORDS = {
    *("data_files", "split", "cache_dir", "token", "use_auth_token", "num_proc", "keep_in_memory", "streaming"),
    *("trust_remote_code", "download_mode", "verification_mode", "sep", "delimiter", *PATH_KEYWORDS),
}
KEEP_ROWS = ("shuffle", "train_test_split", "flatten_indices", "to_iterable_dataset", "sort")
DROP_ROWS = ("select", "filter", "take", "skip", "shard")
CHANGE_IN_PLACE = ("set_transform", "set_format", "update", "pop", "setdefault")
# Methods that refuse a column which the set lacks, with the keyword and position that name it.
NAME_COLUMNS = {
    "map": ("remove_columns", None),
    "remove_columns": ("column_names", 0),
    "select_columns": ("column_names", 0),
    "rename_column": ("original_column_name", 0),
    "rename_columns": ("column_mapping", 0),
}


def find_plan(evidence: ScriptEvidence) -> DataPlan:
    """List the files that are loaded by a name that we know."""
    found = []
    made = []
    for call in evidence.calls:
        sources = list(_sources_of(evidence, call))
        if not sources:
            continue
        earlier = evidence.calls[: evidence.calls.index(call)]
        runs_unread_code = bool(evidence.reader.unread) or any(map(_is_unfamiliar, earlier))
        for source in sources:
            may_write = may_write_before(evidence, call, source.name)
            if any(_handles(each, source.name) for each in earlier) and may_write:
                made.append(source.name)
                continue
            certain = call.reach.certain and not may_write and not runs_unread_code
            may_be_absent = may_write or not call.reach.certain
            found.append(source._replace(certain=certain, may_be_absent=may_be_absent))
    return DataPlan(tuple(dict.fromkeys(found)), tuple(_lacking_splits(evidence)), tuple(made))


def _lacking_splits(evidence: ScriptEvidence) -> Iterator[Problem]:
    """Report a split that is asked of a builder, whose data_files alone name the splits."""
    for load in evidence.calls:
        files = load.get("data_files", 3)
        if load.target.name != "datasets.load_dataset" or load.get("path", 0) not in BUILDERS:
            continue
        if not files or not is_constant(files) or not load.reach.certain or MORE in load.keywords:
            continue
        splits = [str(key) for key in files] if isinstance(files, dict) else ["train"]
        lacking = next((name for name in _splits_asked(evidence, load) if name not in splits), None)
        if lacking:
            yield Problem(
                summary=f"the data loaded at {load.where} has no split {lacking}",
                cause=f"Its data_files give only {listing(splits)}, whatever the files are called.",
                fix=f'Ask for "{splits[0]}", or give data_files as a dict that has the key "{lacking}".',
            )


def _splits_asked(evidence: ScriptEvidence, load: LibraryCall) -> Iterator[str]:
    """Yield the split that a load names, or else those that are surely taken from its result."""
    asked = load.get("split", 4)
    if asked is not None:
        name = re.fullmatch(r"(\w+)(\[[^+]*\])?", asked) if isinstance(asked, str) else None
        if name and name[1] != "all":
            yield name[1]
        return
    if _may_be_changed(evidence, load):
        return
    for call in evidence.calls:
        if not call.reach.certain:
            continue
        for value in (call.target.owner, *call.args, *call.keywords.values()):
            whole, key = value.item_of if isinstance(value, LibraryObject) and value.item_of else (None, None)
            if whole is load.result and isinstance(key, str):
                yield str(key)


def _is_unfamiliar(call: LibraryCall) -> bool:
    return call.library not in FAMILIAR and call.library not in ("?", "builtins")


def _handles(call: LibraryCall, name: str) -> bool:
    given = [call.target.owner, *call.possible_arguments()]
    return any(isinstance(value, str) and name in value for value in given)


def _sources_of(evidence: ScriptEvidence, call: LibraryCall) -> Iterator[DataSource]:
    if call.target.name == "datasets.load_dataset":
        yield from _load_dataset(evidence, call)
    elif call.target.name in LOADERS:
        for name in _names(call.get(PATH_KEYWORDS, 0)):
            yield _source(evidence, call, name, LOADERS[call.target.name], None)
    elif call.target.name == "builtins.open" and call.reach.certain:
        yield from _opened(evidence, call)


def _load_dataset(evidence: ScriptEvidence, call: LibraryCall) -> Iterator[DataSource]:
    path = call.get("path", 0)
    files = call.get("data_files", 3)
    if not isinstance(path, str) or call.get("data_dir", 2) is not None:
        return
    if path in BUILDERS:
        by_split = files if isinstance(files, dict) else {"train": files}
        first = _first_name(by_split)
        for split, value in by_split.items():
            for name in _names(value):
                yield _source(evidence, call, name, str(path), split)._replace(columns_from=first)
    elif files is None and call.get("name", 1) is None:
        split = call.get("split") or "train"
        if isinstance(split, str):
            is_named = call.get("split") is not None
            source = _source(evidence, call, str(path), "repository", split)
            yield source._replace(split=str(split) if is_named or source.columns else "")


def _first_name(by_split: dict[Any, Any]) -> str:
    """The first path in a load's data_files, or "?" where that is not known."""
    first = next(iter(by_split.values()), None)
    if isinstance(first, list | tuple):
        first = next(iter(first), None)
    return str(first) if isinstance(first, str) else "?"


def _names(value: Any) -> list[str]:
    """The paths in an argument that is one path or a list of them."""
    items = value if isinstance(value, list | tuple) else [value]
    return [str(item) for item in items if isinstance(item, str)]


def _source(evidence: ScriptEvidence, load: LibraryCall, name: str, loader: str, split: object) -> DataSource:
    """Describe one file of a load. `split` is its key in the result; None where that has no splits."""
    given = {key for key, value in load.keywords.items() if value is not None}
    delimiter = load.get(("sep", "delimiter")) or ","
    is_one_character = isinstance(delimiter, str) and len(delimiter) == 1
    if not given <= NEUTRAL_KEYWORDS or not is_one_character:
        return DataSource(name, "repository" if loader == "repository" else "other", split="")
    source = DataSource(name, loader, delimiter=str(delimiter), streams=load.get("streaming") not in (None, False))
    asked_split = load.get("split")
    is_other_split = asked_split is not None and split is not None and asked_split != split
    if load.library != "datasets" or is_other_split or _may_be_changed(evidence, load):
        return source
    columns = list(_columns_of_methods(evidence, load, split))
    trainer_columns = _columns_of_trainer(evidence, load, split)
    templated = any(each.reader.endswith("Trainer") for each in trainer_columns)
    return source._replace(columns=(*columns, *trainer_columns), templated=templated)


def _steps(value: Any, load: LibraryCall, split: object) -> list[str] | None:
    """List the methods that lead from a load to a value. None unless the value has the columns of this split."""
    steps: list[str] = []
    key = None
    while isinstance(value, LibraryObject) and value is not load.result:
        if value.item_of:
            value, key = value.item_of
            continue
        if value.short_name in (*KEEP_ROWS, *DROP_ROWS) and value.name.endswith("()"):
            steps.append(value.short_name)
            if value.short_name == "train_test_split":  # whose keys are not the load's
                key = None
        else:
            return None
        value = value.owner
    if value is not load.result or key not in (None, split):
        return None
    return steps


def _lineage(value: Any) -> Iterator[LibraryObject]:
    while isinstance(value, LibraryObject):
        yield value
        value = value.item_of[0] if value.item_of else value.owner


def _may_be_changed(evidence: ScriptEvidence, load: LibraryCall) -> bool:
    """Whether the loaded set may be changed in place, as by `data["train"] = ...` or by code that was not read."""
    if any(name.startswith("datasets.") for name in evidence.reader.assigned):
        return True
    for call in evidence.calls:
        held = list(call.exposed)
        if call.name in CHANGE_IN_PLACE:
            held.append(call.target.owner)
        if any(load.result in _lineage(value) for value in held):
            return True
    return False


def _columns_of_methods(evidence: ScriptEvidence, load: LibraryCall, split: object) -> Iterator[Columns]:
    """Yield the columns that `map`, `rename_column` and the like surely read from the set as it was loaded."""
    for call in evidence.named("filter", *NAME_COLUMNS):
        if not call.reach.certain or _steps(call.target.owner, load, split) is None:
            continue
        names: list[str] = []
        if call.name in ("map", "filter") and call.get("input_columns") is None:
            names += _keys_read_by(evidence, call.get("function", 0))
        if call.name in NAME_COLUMNS and not load.get("streaming"):
            named = call.get(*NAME_COLUMNS[call.name])
            if is_constant(named):
                names += _names(list(named) if isinstance(named, dict) else named)
        if names:
            yield Columns(call.where, (tuple(dict.fromkeys(names)),))


def _keys_read_by(evidence: ScriptEvidence, function: Any) -> list[str]:
    """The keys that one of the script's functions surely looks up in the row that it gets."""
    if not isinstance(function, Function) or function.decorators:
        return []
    keys = []
    for node in row_syntax.keys_of_row(function.node):
        if isinstance(node, ast.Constant):
            keys.append(node.value)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):  # as in args.text_column
            holder = function.scope.holder(node.value.id)
            owner = holder.names[node.value.id] if holder else None
            if isinstance(owner, LibraryObject) and node.attr not in evidence.reader.reassigned:
                keys.append(owner.attrs.get(node.attr))
    return _names(keys)


def _columns_of_trainer(evidence: ScriptEvidence, load: LibraryCall, split: object) -> tuple[Columns, ...]:
    """Return the columns that one of TRL's own trainers needs, if it gets the set as it was loaded."""
    trainer = evidence.trainer
    if trainer is None or trainer.library != "trl" or trainer.result.cls or not trainer.reach.certain:
        return ()
    if "unsloth" in evidence.reader.libraries or "environment_factory" in trainer.keywords:
        return ()
    steps = _steps(trainer.get("train_dataset"), load, split)
    if steps is None:
        steps = _steps(trainer.get("eval_dataset"), load, split)
    if steps is None:
        return ()
    if trainer.get("formatting_func") is not None:
        keys = _keys_read_by(evidence, trainer.get("formatting_func"))
        return (Columns("formatting_func", (tuple(dict.fromkeys(keys)), ("input_ids",))),) if keys else ()

    config = trainer.get("args", 1)
    fields = dict(config.attrs) if isinstance(config, LibraryObject) else {}
    is_unseen = config is not None and not evidence.complete
    fields |= trainer.keywords  # where old versions take them
    text_field = fields.get("dataset_text_field") or "text"
    if is_unseen or MORE in fields or fields.get("dataset_kwargs") is not None or not isinstance(text_field, str):
        return ()
    all_rows = set(steps).isdisjoint(DROP_ROWS)
    from preflight.job.columns import trl_columns

    return trl_columns(trainer.name.removesuffix("Trainer").lower(), str(text_field), all_rows=all_rows)


def _opened(evidence: ScriptEvidence, call: LibraryCall) -> Iterator[DataSource]:
    """Yield a file that the script opens and parses with Python's json, whole or line by line."""
    name = call.get("file", 0)
    if not isinstance(name, str) or not name.endswith(vocabulary.DATA_SUFFIXES):
        return
    is_settings = name == evidence.reader.arguments.file or "config" in os.path.basename(name)
    if is_settings or call.get("mode", 1, "r") not in ("r", "rt", "rb"):
        return
    reads_utf8 = call.get("mode", 1) != "rb" and call.get("encoding", 3) in (None, "utf-8", "utf8", "UTF-8")
    source = DataSource(str(name), "other")
    if reads_utf8 and call.get("errors", 4) is None:
        from preflight.job.script.own_loaders import as_parsed

        source = as_parsed(evidence, call, source)
    yield source
