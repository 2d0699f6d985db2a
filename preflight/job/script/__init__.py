"""Reads the training script without running it.

An interpreter walks the syntax tree in the order of execution, with the job's flags as constants. It follows the
user's own imports, functions and classes. It takes one side of a condition that the flags decide, and both sides of
any other, so a name may stand for several values or for an unknown one (`values`). It never enters a library: it
records each call of one as a `LibraryCall`, with how surely the line is reached and on which ranks.

    1. Python itself. Each class extends the one before:
       flow > expressions > calls > statements > imports > interpreter > reader
    2. `libraries/`: what a library's call gives back or changes, where the script's later lines depend on that.
    3. Conclusions, drawn from the recorded calls afterwards, through `evidence`:
       loading, tuning, checkpointing, training, saves, effects, configs, spawning, unfollowed, pitfalls, handovers

To teach it a call whose result matters, such as a parser of flags, write `handle_call(reader, call)` in a module of
`libraries/` and list it in `reader.CALL_HANDLERS`. A decorator that fills in a function's parameters belongs in
`libraries/commands.py`. Add the library to `modules.HARMLESS` if it changes nothing that it is given.

To report something of a call, search `evidence.calls` in a module of step 3, and add a field to `Script`.
"""

import os
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Spawn
from preflight.facts.python import PythonEnv
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.facts.training import Arguments
from preflight.job.script import config_names, configs, effects, handovers, pitfalls
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LimitReached
from preflight.job.script.inputs import read_inputs
from preflight.job.script.libraries import commands
from preflight.job.script.loading import find_pretrained, read_loading
from preflight.job.script.modules import Modules
from preflight.job.script.reader import Reader
from preflight.job.script.saves import find_saves
from preflight.job.script.training import read_training


def read_script(
    job: Job, arguments: Arguments, environ: Environ, python: PythonEnv | None, until: float, gpus: int | None = None
) -> Script:
    """Say what the script does. Raises `Unavailable`.

    `until` is on the clock of time.monotonic(), and `gpus` is how many the script sees.
    """
    path, reader = _walk(job, arguments, environ, python, until, gpus)
    return _describe(path, reader)


def read_spawn(
    job: Job, arguments: Arguments, environ: Environ, python: PythonEnv | None, until: float, gpus: int | None
) -> Spawn | None:
    """The ranks that the script starts by itself, if any. Raises `Unavailable`."""
    _, reader = _walk(job, arguments, environ, python, until, gpus)
    from preflight.job.script.spawning import find_spawn

    return find_spawn(ScriptEvidence(reader))


def _walk(
    job: Job, arguments: Arguments, environ: Environ, python: PythonEnv | None, until: float, gpus: int | None
) -> tuple[Path, Reader]:
    """Find the script and interpret it."""
    name = job.program.script or ""
    as_module = job.program.kind == "module"
    path = environ.path(name)
    if os.path.isdir(path):
        path = path / "__main__.py"
    first_folder = environ.cwd if as_module else Path(os.path.realpath(path)).parent
    pythonpath = [environ.path(folder) for folder in job.env.get("PYTHONPATH", "").split(":") if folder]
    reader = Reader(job, arguments, Modules([first_folder, *pythonpath], python), environ.cwd, until, gpus)
    package = ""
    if as_module:
        path, package = _locate_module(reader, name)
    try:
        main = reader.run_main(path, package)
        commands.follow_registered(reader, main)
    except (LimitReached, RecursionError):
        reader.unread.append("the script is too long or too deeply nested to follow to its end")
    return path, reader


def _locate_module(reader: Reader, name: str) -> tuple[Path, str]:
    """The file that `python -m` runs, and its package."""
    path = reader.locate(name)
    if path is None:
        raise Unavailable(f"the module {name} is not among your own files, so it is left unread")
    if path.name == "__main__.py":
        return path, name
    return path, name.rpartition(".")[0]


def _describe(path: Path, reader: Reader) -> Script:
    evidence = ScriptEvidence(reader)
    parsers = reader.parsers
    read_training(evidence)
    read_loading(evidence)
    trainer = evidence.trainer
    changes_folder = reader.changes_folder or bool(evidence.named("chdir"))
    changed = {name: value for name, value in reader.environ.items() if value is not reader.inherited.get(name)}
    return Script(
        path=path,
        files=tuple(reader.modules.read),
        unread=tuple(dict.fromkeys(reader.unread)),
        imports=frozenset(reader.libraries),
        missing=tuple(reader.missing.values()),
        declared=frozenset(name for name in reader.declared if isinstance(name, str)),
        changed=parsers.changed(),
        reassigned=frozenset(reader.reassigned),
        parser=reader.strict_parsers[0] if reader.strict_parsers and not reader.unread else None,
        config=config_names.by_name(reader.parsed_settings),
        problems=tuple(reader.problems),
        handovers=handovers.find_handovers(reader),
        imported=handovers.find_imported(reader),
        may_shadow_libraries=handovers.may_shadow_libraries(reader),
        trainer_without_eval_data=handovers.trainer_without_eval_data(evidence),
        opens_config=reader.opens_config and not changes_folder,
        trainer=f"{trainer.library}.{trainer.name}" if trainer else None,
        uses_accelerate=bool(trainer or evidence.named("Accelerator")),
        arguments=evidence.arguments,
        arguments_complete=evidence.complete and not reader.unread,
        argument_spelling=evidence.spelling,
        values=evidence.values,
        model_changer=evidence.model_changer,
        deepspeed=effects.deepspeed_config(evidence),
        zero_is_seen=effects.zero_is_seen(evidence),
        edits_deepspeed=configs.edits_deepspeed(evidence),
        written_files=configs.written_files(evidence),
        backend=effects.backend(evidence),
        distributed=effects.distributed(evidence),
        gloo_group=pitfalls.gloo_group(evidence),
        global_device=pitfalls.global_device(evidence),
        fixed_device=pitfalls.fixed_device(evidence),
        fixed_device_map=pitfalls.fixed_device_map(evidence),
        models_prepared_together=pitfalls.models_prepared_together(evidence),
        adapted_twice=pitfalls.adapted_twice(evidence),
        early_evaluation=pitfalls.early_evaluation(evidence),
        applies_liger=pitfalls.applies_liger(evidence),
        trainer_methods=pitfalls.trainer_methods(evidence),
        workarounds=pitfalls.workarounds(evidence),
        own_optimizer=pitfalls.own_optimizer(evidence),
        stock_model=pitfalls.stock_model(evidence),
        early_load=pitfalls.early_load(evidence),
        tunes_ddp=pitfalls.tunes_ddp(evidence),
        cpu_only=effects.cpu_only(evidence),
        environment=_named_variables(changed),
        sets_any_variable=any(not isinstance(name, str) for name in changed),
        changes_folder=changes_folder,
        inputs=read_inputs(evidence),
        pretrained=find_pretrained(evidence),
        saves=find_saves(evidence),
        trackers=effects.trackers(evidence),
    )


def _named_variables(changed: dict[object, object]) -> dict[str, str | None]:
    """The variables whose names were seen, with None for a computed value."""
    variables = {}
    for name, value in changed.items():
        if isinstance(name, str):
            variables[name] = str(value) if isinstance(value, str) else None
    return variables
