"""Reads the training script without running it.

The reader walks the syntax tree in the order of execution, with the job's flags as constants. It follows the user's
own imports, functions and classes, takes one side of a condition that the flags decide and both sides of any other,
and keeps a list of the calls made to libraries. The evidence is drawn from that list.
"""

import os
from pathlib import Path
from typing import Any

from preflight.facts.job import Job
from preflight.facts.python import PythonEnv
from preflight.facts.request import Environ
from preflight.facts.script import Script, Tracker
from preflight.facts.training import Arguments, Setting
from preflight.job.script import values
from preflight.job.script.evidence import Evidence, setting
from preflight.job.script.flow import Call, Exhausted
from preflight.job.script.modules import FAMILIAR, Modules
from preflight.job.script.reader import Reader
from preflight.job.script.saves import find_saves
from preflight.plugins import Unavailable

TRACKERS = {
    **{f"{name}.init": name for name in ("wandb", "swanlab", "trackio")},
    "mlflow.start_run": "mlflow",
    "comet_ml.Experiment": "comet_ml",
    "comet_ml.start": "comet_ml",
    "neptune.init_run": "neptune",
    "clearml.Task.init": "clearml",
}
MAKE_GROUPS = ("transformers", "trl", "accelerate", "deepspeed")


def read_script(job: Job, arguments: Arguments, environ: Environ, python: PythonEnv | None, until: float) -> Script:
    """`until` is on the clock of time.monotonic(). Raises `Unavailable`."""
    name, as_module = job.program.script or "", job.program.kind == "module"
    path = environ.path(name)
    first = environ.cwd if as_module else Path(os.path.realpath(path)).parent
    pythonpath = [environ.path(folder) for folder in job.env.get("PYTHONPATH", "").split(":") if folder]
    reader = Reader(job, arguments, Modules([first, *pythonpath], python), environ.cwd, until)
    if as_module:
        if (found := reader.locate(name)) is None:
            raise Unavailable(f"the module {name} is not among your own files, so it is left unread")
        path = found
    package = (name if path.name == "__main__.py" else name.rpartition(".")[0]) if as_module else ""
    try:
        _follow_entry_points(reader, reader.run_main(path, package))
    except (Exhausted, RecursionError):
        reader.unread.append("the script is too long or too deeply nested to follow to its end")
    return _describe(path, reader)


def _follow_entry_points(reader: Reader, main: values.Scope) -> None:
    """Commands that a decorator registers, as typer's do."""
    for function in list(main.names.values()):
        marks = function.marks if isinstance(function, values.Function) and function.node not in reader.followed else ()
        if any(mark.endswith(".command()") for mark in marks):
            reader.call_back(function)


def _describe(path: Path, reader: Reader) -> Script:
    evidence, calls, parsers = Evidence(reader), reader.calls, reader.parsers
    trainer = evidence.trainer
    hidden = bool(reader.unread) or any(name not in FAMILIAR for name in reader.libraries)
    groups = [call for call in calls if call.name in ("init_process_group", "init_distributed")]
    backends = {
        setting(call.get("backend dist_backend", 0), call)[0]
        if isinstance(call.get("backend dist_backend", 0), str)
        else None
        for call in groups
    }
    backend = backends.pop() if len(backends) == 1 else None
    backend = backend or (each.value if (each := evidence.arguments.get("ddp_backend")) and each.certain else None)
    libraries = any(name in reader.libraries for name in MAKE_GROUPS)
    distributed = bool(groups or trainer) or any(".distributed" in call.target.name for call in calls)
    on_cpu = any(
        (each := evidence.arguments.get(name)) and each.certain and each.value is True
        for name in ("use_cpu", "no_cuda")
    )
    on_cpu |= any(call.name == "Accelerator" and call.get("cpu") is True for call in calls)
    source = b"".join(reader.modules.sources)
    argv = reader.library("sys").attrs["argv"]
    return Script(
        path=path,
        files=tuple(reader.modules.read),
        unread=tuple(dict.fromkeys(reader.unread)),
        imports=frozenset(reader.libraries),
        missing=tuple(reader.missing.values()),
        declared=frozenset(name for name in parsers.declared if isinstance(name, str)),
        parser=parsers.strict[0] if parsers.strict and argv == reader.argv and not reader.unread else None,
        opens_config=parsers.opens_config and not evidence.named("chdir"),
        trainer=f"{trainer.library}.{trainer.name}" if trainer else None,
        uses_accelerate=bool(trainer or evidence.named("Accelerator")),
        arguments=evidence.arguments,
        arguments_complete=evidence.complete and not reader.unread,
        argument_spelling=evidence.spelling,
        values=evidence.values,
        deepspeed=next((_deepspeed(c, reader) for c in calls if c.target.name == "deepspeed.initialize"), None),
        backend=backend,
        distributed=True if distributed else None if hidden or libraries or b"distributed" in source else False,
        cpu_only=on_cpu
        or (backend == "gloo" and not (hidden or libraries or b"cuda" in source or b"device" in source)),
        environment={
            name: values.plain(value) if isinstance(value, str) else None
            for name, value in reader.environ.items()
            if isinstance(name, str) and value is not reader.inherited.get(name)
        },
        changes_folder=bool(evidence.named("chdir")),
        saves=find_saves(calls),
        trackers=_trackers(calls, reader.environ.get("WANDB_MODE")),
    )


def _deepspeed(call: Call, reader: Reader) -> Setting:
    """deepspeed.initialize takes its config as an argument, or from `args.deepspeed_config`."""
    config, args = call.get("config config_params"), call.get("args", 0)
    flag = reader.arguments.flags.get("deepspeed_config")
    divided = call.get("mpu") is not None or any(each.name == "PipelineModule" for each in reader.calls)
    if config is None and flag and isinstance(args, values.Thing) and args.parsed:
        return flag.guessed(divided or not call.reach.certain)
    if isinstance(config, dict) and not values.constant(config):
        known = {key: value for key, value in config.items() if values.constant([key, value])}
        return setting(known, call).guessed()
    return setting(config, call).guessed(divided)


def _trackers(calls: list[Call], variable: Any) -> tuple[Tracker, ...]:
    logged_in = any(call.target.name == "wandb.login" and (call.args or call.keywords) for call in calls)
    started = any(call.name == "init_trackers" for call in calls)
    found = []
    for call in calls:
        if name := TRACKERS.get(call.target.name):
            mode = call.get("mode", None, variable) if name == "wandb" else None
            mode = values.plain(mode) if isinstance(mode, str | None) else "unknown"
            found.append(Tracker(name, call.where, call.reach.certain, mode, logged_in))
        elif call.name == "Accelerator" and started:
            chosen = setting(call.get("log_with"), call)
            names = [chosen.value] if isinstance(chosen.value, str) else chosen.value or []
            found += [Tracker(str(name), call.where, chosen.certain, None, logged_in) for name in names]
    return tuple(dict.fromkeys(found))
