"""The data, the tokenizer and the checkpoint that each framework's settings name."""

import os
from typing import Any

from preflight.core.edits import Edit, Fix
from preflight.core.plugins import Unavailable
from preflight.core.text import closest, listing, printable, quote
from preflight.facts.command import Problem
from preflight.facts.inputs import Columns, DataPlan, DataSource, Inputs, Resume, TokenizerUse
from preflight.job import vocabulary
from preflight.job.columns import trl_columns
from preflight.job.frameworks.settings import Settings
from preflight.job.frameworks.translation import Translation
from preflight.system.files import BadFile, read_json

BUILDERS = ("json", "csv", "parquet", "text")
FACTORY_REGISTER = "dataset_info.json"
FACTORY_REMOTE_KEYS = {"hf_hub_url", "ms_hub_url", "om_hub_url", "script_url", "cloud_file_name"}
# By format, the columns that LLaMA-Factory's converter looks up in every row, with their default names.
FACTORY_COLUMNS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output"},
    "sharegpt": {"messages": "conversations"},
}


def of_trl(made: Translation, task: str, script: str) -> Inputs:
    """Read TRL's inputs [0.12 to 1.20]. `script` is the installed source of the task; empty if it was not seen."""
    settings = made.settings
    prepares = not settings.on("dataset_kwargs")
    columns = trl_columns(task, str(settings.raw("dataset_text_field", default="text"))) if prepares else ()
    sources = []
    if settings.on("datasets"):
        for entry in _entries(settings.raw("datasets")):
            is_plain = entry.keys() <= {"path", "data_files", "split"}
            if is_plain:  # sets that are mixed need not each have every column
                sources += _loaded_by_datasets(entry)
    elif (name := _path(settings.raw("dataset_name"))) and not settings.on("dataset_config"):
        split = str(settings.raw("dataset_train_split", default="train"))
        sources.append(DataSource(name, "repository", split=split, columns=columns, templated=prepares))
        if settings.on("eval_strategy"):
            split = str(settings.raw("dataset_test_split", default="test"))
            sources.append(DataSource(name, "repository", split=split, columns=columns))

    tokenizer = None
    if model := made.value("model"):
        brings_template = "chat_template =" in script or "setup_chat_format(" in script
        as_it_is = not settings.on("chat_template_path") and not brings_template  # either may add tokens and rows too
        tokenizer = TokenizerUse(
            model,
            keeps_template=as_it_is,
            keeps_embedding=as_it_is,
            limit=made.value("seq_len"),
            fills_limit=settings.on("packing") and settings.word("packing_strategy") == "wrapped",
        )
    resume = _resume(settings)
    if resume and "trainer.train()" in script:
        made.problems.append(_unheeded_resume(task))
        resume = None
    return _inputs(settings, DataPlan(tuple(sources)), resume, tokenizer)


def _unheeded_resume(task: str) -> Problem:
    return Problem(
        summary=f"the installed trl {task} ignores resume_from_checkpoint",
        cause="Its script doesn't hand that to the Trainer, so the job would start at step 0, in silence.",
        fix="Upgrade TRL. Or run a copy of its script that calls:\n"
        "  trainer.train(training_args.resume_from_checkpoint)",
        certain=False,
    )


def of_llamafactory(made: Translation) -> Inputs:
    """Read LLaMA-Factory's inputs [0.9.5: data/parser.py, data/converter.py and hparams/parser.py].

    It sets a pad token and a template by itself.
    """
    settings = made.settings
    made.spell("lora_targets", "lora_target", words=(("all-linear", "all"),))
    resume = None
    if settings.on("do_train") and settings.word("stage") not in ("rm", "ppo"):
        resume = _resume(settings, by_itself=not settings.on("overwrite_output_dir"))
    tokenizer = None
    if model := made.value("model"):
        tokenizer = TokenizerUse(
            model,
            keeps_template=False,
            keeps_embedding=not settings.on("resize_vocab", "add_tokens", "add_special_tokens", "new_special_tokens"),
            limit=made.value("seq_len"),
        )
    return _inputs(settings, _factory_data(made), resume, tokenizer)


def of_swift(made: Translation) -> Inputs:
    """Read ms-swift's inputs [4.6: dataset/loader.py]. It finds columns, a pad token and a template by itself."""
    settings = made.settings
    sources = []
    for key in ("dataset", "val_dataset"):
        for word in _paths(settings.raw(key)):
            name = word
            if not os.path.exists(settings.context.environ.path(word)):
                name = word.partition("#")[0]  # the number of rows to sample
            if name.endswith(vocabulary.DATA_SUFFIXES) and ":" not in name:
                sources.append(DataSource(name, "suffix"))
    resume = None if settings.on("resume_only_model", "use_flash_ckpt") else _resume(settings)
    return _inputs(settings, DataPlan(tuple(sources)), resume)


def of_axolotl(made: Translation) -> Inputs:
    """Read axolotl's inputs. It resizes the embedding by itself."""
    settings = made.settings
    prepared = _path(settings.raw("dataset_prepared_path"))
    may_be_prepared = bool(prepared and os.path.isdir(settings.context.environ.path(prepared)))
    sources = []
    if not may_be_prepared:
        for entry in (*_entries(settings.raw("datasets")), *_entries(settings.raw("test_datasets"))):
            sources += _axolotl_sources(entry, settings)
    tokenizer = None
    if name := _path(settings.raw("tokenizer_config", "base_model")):
        has_own_template = settings.on("chat_template", "chat_template_jinja")
        tokenizer = TokenizerUse(name, certain=False, keeps_template=not has_own_template, keeps_embedding=False)
    made.hand_on("resume_from_checkpoint", settings.raw("resume_from_checkpoint"))
    resume = _resume(settings, by_itself=settings.on("auto_resume_from_checkpoints"))
    return _inputs(settings, DataPlan(tuple(sources)), resume, tokenizer)


def _inputs(settings: Settings, data: DataPlan, resume: Resume | None, tokenizer: TokenizerUse | None = None) -> Inputs:
    """Join the parts. A file of settings that was left unread may overrule any of them."""
    if settings.partial:
        return Inputs()
    other_targets = settings.on("lora_target_parameters", "target_parameters", "target_regex")
    has_adapter = settings.on("adapter_name_or_path", "adapters", "lora_model_dir")
    if resume and has_adapter:
        resume = resume._replace(sets_rank=False)
    return Inputs(data, tokenizer, resume, uses_peft=not other_targets and not has_adapter)


def _resume(settings: Settings, by_itself: bool = False) -> Resume | None:
    """Read where the job resumes. `by_itself`, it takes the newest checkpoint of its output folder, if any."""
    asked = settings.raw("resume_from_checkpoint")
    if path := _path(asked):
        return Resume(path)
    setting = settings.find("resume_from_checkpoint")
    if asked is True and setting and setting.source.where.startswith("--"):  # the flag takes text
        return Resume("True", certain=False)
    output = _path(settings.raw("output_dir"))
    if output and (asked is True or by_itself):
        return Resume(output, newest=True, optional=asked is not True)
    return None


def _factory_data(made: Translation) -> DataPlan:
    settings = made.settings
    folder = _path(settings.raw("dataset_dir", default="data"))
    is_remote = folder is None or folder == "ONLINE" or folder.startswith("REMOTE:")
    tokenized = _path(settings.raw("tokenized_path"))
    is_tokenized = bool(tokenized and os.path.isdir(settings.context.environ.path(tokenized)))
    wanted = {key: _split_names(settings.raw(key)) for key in ("dataset", "eval_dataset")}
    if folder is None or is_remote or is_tokenized or not any(wanted.values()):
        return DataPlan()

    file = os.path.join(folder, FACTORY_REGISTER)
    try:
        register = read_json(settings.context.environ.path(file))
    except Unavailable:
        return DataPlan()
    except BadFile as fault:
        fix = f"Mend it, or set dataset_dir to the folder that holds {FACTORY_REGISTER}."
        cause = "LLaMA-Factory looks each data set up there, and would stop."
        return DataPlan(problems=(Problem(summary=f"{file} {fault}", cause=cause, fix=fix),))
    if not isinstance(register, dict):
        return DataPlan()

    sources, problems = [], []
    for key, names in wanted.items():
        made.spell(key, key)
        for name in names:
            entry = register.get(name)
            if name not in register:
                problems.append(_unregistered(name, key, names, list(register), file))
            elif isinstance(entry, dict) and FACTORY_REMOTE_KEYS.isdisjoint(entry) and _path(entry.get("file_name")):
                path = os.path.join(folder, str(entry["file_name"]))
                sources.append(DataSource(path, "suffix", columns=_factory_columns(name, entry, file)))
    return DataPlan(tuple(sources), tuple(problems))


def _unregistered(name: str, key: str, names: list[str], registered: list[str], file: str) -> Problem:
    entry = printable(f'"{name}": {{"file_name": "YOUR_FILE.json"}}')
    fix: Fix = f"Add it to {quote(file)}:\n  {entry}"
    if near := closest(name, registered, 0.7):
        corrected = ",".join(near if each == name else each for each in names)
        fix = [f"Did you mean {near}?", Edit(key, corrected), f"Or add it to {quote(file)}:\n  {entry}"]
    return Problem(
        summary=f"the data set {name} is not in {file}",
        cause=f'LLaMA-Factory would stop with "Undefined dataset". The file lists {listing(registered, 5) or "none"}.',
        fix=fix,
    )


def _factory_columns(name: str, entry: dict[str, Any], file: str) -> tuple[Columns, ...]:
    """Return the columns that an entry's format reads. Its "columns" replace all the default names."""
    names: dict[str, Any] = dict(FACTORY_COLUMNS.get(str(entry.get("formatting", "alpaca")), {}))
    if isinstance(entry.get("columns"), dict):
        names = {role: entry["columns"].get(role) for role in names}
    if entry.get("ranking"):  # "chosen" and "rejected" take its place
        names.pop("response", None)
    needed = tuple(column for column in names.values() if column and isinstance(column, str))
    if not needed:
        return ()
    advice = f'Or give "formatting" and "columns" for {name} in {quote(file)}.'
    return (Columns("LLaMA-Factory", (needed,), advice=advice),)


def _axolotl_sources(entry: dict[str, Any], settings: Settings) -> list[DataSource]:
    name = _path(entry.get("path"))
    if name in BUILDERS:
        return _loaded_by_datasets(entry)
    if name is None or entry.get("data_files") or not name.endswith(vocabulary.DATA_SUFFIXES):
        return []
    kind = None if settings.on("rl") else entry.get("type")
    needed: tuple[str, ...] = ()
    if kind == "alpaca":
        needed = ("instruction", "output")
    elif kind == "completion":
        needed = (str(entry.get("field") or "text"),)
    elif kind == "chat_template":
        needed = (str(entry.get("field_messages") or "messages"),)
    columns: tuple[Columns, ...] = ()
    if needed:  # a plugin may replace the prompt's strategy
        advice = "Or give the data set another `type`."
        columns = (Columns(f"axolotl's type {kind}", (needed, ("input_ids",)), certain=False, advice=advice),)
    templated = kind == "chat_template" and not entry.get("chat_template") and not entry.get("chat_template_jinja")
    loader = str(entry["ds_type"]) if entry.get("ds_type") in BUILDERS else "suffix"
    return [DataSource(name, loader, columns=columns, templated=templated)]


def _loaded_by_datasets(entry: dict[str, Any]) -> list[DataSource]:
    """Return the sources of an entry whose keys are load_dataset's."""
    name = _path(entry.get("path"))
    if name in BUILDERS and not entry.get("data_dir"):
        return [DataSource(file, str(name)) for file in _paths(entry.get("data_files"))]
    if name and name not in BUILDERS and not entry.get("data_files"):
        return [DataSource(name, "repository", split=str(entry.get("split", "train")))]
    return []


def _entries(value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        return []
    return [entry for entry in value if isinstance(entry, dict)]


def _path(value: object) -> str | None:
    """Read a path, unless it holds a reference that was left unexpanded."""
    text = vocabulary.text(value)
    if text is None or "${" in text:
        return None
    return text


def _paths(value: object) -> list[str]:
    """Read one path, a list of them, or a mapping from splits to either."""
    items = list(value.values()) if isinstance(value, dict) else [value]
    flat: list[object] = []
    for item in items:
        flat += item if isinstance(item, list) else [item]
    return [path for path in map(_path, flat) if path]


def _split_names(value: object) -> list[str]:
    return [name.strip() for text in _paths(value) for name in text.split(",")]
