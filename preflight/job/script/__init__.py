"""Reads the training script without running it.

The reader walks the syntax tree in the order of execution, with the job's flags as constants. It follows the user's
own imports, functions and classes, takes one side of a condition that the flags decide and both sides of any other,
and keeps a list of the calls made to libraries. It is built up in layers:

    flow > expressions > calls > statements > imports > reader (with parsers)

The modules loading, training, saves, effects, configs, spawning, unfollowed and pitfalls then draw the evidence from
that list.
"""

import os
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Spawn
from preflight.facts.python import PythonEnv
from preflight.facts.request import Environ
from preflight.facts.script import Keyword, Script
from preflight.facts.training import Arguments
from preflight.job.script import configs, effects, pitfalls, values
from preflight.job.script.evidence import Evidence
from preflight.job.script.flow import Exhausted
from preflight.job.script.loading import find_pretrained, read_loading
from preflight.job.script.modules import Modules
from preflight.job.script.reader import Reader
from preflight.job.script.saves import find_saves
from preflight.job.script.spawning import find_spawn
from preflight.job.script.training import read_training


def read_script(
    job: Job, arguments: Arguments, environ: Environ, python: PythonEnv | None, until: float, gpus: int | None = None
) -> Script:
    """`until` is on the clock of time.monotonic(), and `gpus` is how many the script sees. Raises `Unavailable`."""
    return _describe(*_walk(job, arguments, environ, python, until, gpus))


def read_spawn(
    job: Job, arguments: Arguments, environ: Environ, python: PythonEnv | None, until: float, gpus: int | None
) -> Spawn | None:
    """The ranks that the script starts by itself, if any. Raises `Unavailable`."""
    _, reader = _walk(job, arguments, environ, python, until, gpus)
    return find_spawn(Evidence(reader))


def _walk(
    job: Job, arguments: Arguments, environ: Environ, python: PythonEnv | None, until: float, gpus: int | None
) -> tuple[Path, Reader]:
    name, as_module = job.program.script or "", job.program.kind == "module"
    path, package = environ.path(name), ""
    path = path / "__main__.py" if os.path.isdir(path) else path
    first = environ.cwd if as_module else Path(os.path.realpath(path)).parent
    pythonpath = [environ.path(folder) for folder in job.env.get("PYTHONPATH", "").split(":") if folder]
    reader = Reader(job, arguments, Modules([first, *pythonpath], python), environ.cwd, until, gpus)
    if as_module:
        if (found := reader.locate(name)) is None:
            raise Unavailable(f"the module {name} is not among your own files, so it is left unread")
        path, package = found, name if found.name == "__main__.py" else name.rpartition(".")[0]
    try:
        _follow_commands(reader, reader.run_main(path, package))
    except (Exhausted, RecursionError):
        reader.unread.append("the script is too long or too deeply nested to follow to its end")
    return path, reader


def _follow_commands(reader: Reader, main: values.Scope) -> None:
    """Those that a decorator registers, as typer's do."""
    for function in list(main.names.values()):
        marks = function.marks if isinstance(function, values.Function) and function.node not in reader.followed else ()
        if any(mark.endswith(".command()") for mark in marks):
            reader.call_back(function)


def _describe(path: Path, reader: Reader) -> Script:
    evidence, parsers = Evidence(reader), reader.parsers
    read_training(evidence)
    read_loading(evidence)
    trainer, moves = evidence.trainer, bool(evidence.named("chdir"))
    changed = {name: value for name, value in reader.environ.items() if value is not reader.inherited.get(name)}
    return Script(
        path=path,
        files=tuple(reader.modules.read),
        unread=tuple(dict.fromkeys(reader.unread)),
        imports=frozenset(reader.libraries),
        missing=tuple(reader.missing.values()),
        declared=frozenset(name for name in parsers.declared if isinstance(name, str)),
        changed=parsers.changed(),
        parser=parsers.strict[0] if parsers.strict and not reader.unread else None,
        unknown_keywords=_unknown_keywords(reader),
        opens_config=parsers.opens_config and not moves,
        trainer=f"{trainer.library}.{trainer.name}" if trainer else None,
        uses_accelerate=bool(trainer or evidence.named("Accelerator")),
        arguments=evidence.arguments,
        arguments_complete=evidence.complete and not reader.unread,
        argument_spelling=evidence.spelling,
        values=evidence.values,
        model_changer=evidence.model_changer,
        deepspeed=effects.deepspeed_config(evidence),
        edits_deepspeed=configs.edits_deepspeed(evidence),
        written_files=configs.written_files(evidence),
        backend=effects.backend(evidence),
        distributed=effects.distributed(evidence),
        gloo_group=pitfalls.gloo_group(evidence),
        global_device=pitfalls.global_device(evidence),
        own_optimizer=pitfalls.own_optimizer(evidence),
        stock_model=pitfalls.stock_model(evidence),
        early_load=pitfalls.early_load(evidence),
        tunes_ddp=pitfalls.tunes_ddp(evidence),
        cpu_only=effects.cpu_only(evidence),
        environment={k: str(v) if isinstance(v, str) else None for k, v in changed.items() if isinstance(k, str)},
        sets_any_variable=any(not isinstance(name, str) for name in changed),
        changes_folder=moves,
        pretrained=find_pretrained(evidence),
        saves=find_saves(evidence),
        trackers=effects.trackers(evidence),
    )


def _unknown_keywords(reader: Reader) -> tuple[Keyword, ...]:
    if "unsloth" in reader.libraries or reader.may_install:  # either replaces the classes
        return ()
    return tuple(
        Keyword(name, call.where, fields)
        for call in reader.calls
        if call.reach.certain and call.library == "transformers" and call.name.endswith("TrainingArguments")
        if call.result.cls is None and (fields := reader.modules.trainer_fields(call.name))
        for name, value in call.keywords.items()
        if isinstance(name, str) and name not in fields and _surely_given(value, call.keywords)
    )


def _surely_given(value: object, keywords: dict[object, object]) -> bool:
    """A dict that unread code got hold of may have lost any key."""
    possible = values.options(value)
    may_be_removed = values.MORE in keywords and values.UNKNOWN in possible
    return values.ABSENT not in possible and not may_be_removed
