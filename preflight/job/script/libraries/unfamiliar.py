"""Code that we don't know may change the settings that it gets hold of, until training starts."""

from typing import Any

from preflight.job.script.flow import LibraryCall
from preflight.job.script.interpreter import Interpreter
from preflight.job.script.libraries.models import WRAPPERS
from preflight.job.script.libraries.trainers import is_arguments
from preflight.job.script.modules import FAMILIAR
from preflight.job.script.values import (
    MORE,
    LibraryObject,
    reachable,
)

ONLY_READ_CONFIGS = ("save_hyperparameters", "log_hyperparams")  # Lightning's


def expose_arguments(reader: Interpreter, call: LibraryCall) -> None:
    """Note what a call may change, and mark the settings among that as unknown."""
    if reader.calls_before_training is not None:
        return
    call.exposed = _exposed_to(call)
    for item in call.exposed:
        if is_settings(item):
            reader.mark_unknown(item.attrs)
        elif isinstance(item, dict) and item is not reader.environ:
            reader.mark_unknown(item)
        elif isinstance(item, list) and item is reader.current_argv:
            item.append(MORE)


def is_settings(value: Any) -> bool:
    """Whether it holds parsed flags or a Trainer's arguments, or is a dataclass of the script's."""
    if not isinstance(value, LibraryObject):
        return False
    own_dataclass = bool(value.cls and value.cls.fields and not value.cls.base)
    return value.parsed or is_arguments(value) or own_dataclass


def _exposed_to(call: LibraryCall) -> list[Any]:
    owner = call.target.owner
    if is_arguments(owner) and call.name.startswith("set_"):  # as in TrainingArguments.set_dataloader
        return [owner]
    if call.library in FAMILIAR or call.library == "builtins" or call.name in WRAPPERS:
        return []
    roots = [*call.args, *call.keywords.values()]
    if call.library == "hydra" or call.name in ONLY_READ_CONFIGS:
        roots = [root for root in roots if not isinstance(root, dict)]
    if is_settings(owner):
        roots.insert(0, owner)
    return reachable(roots)
