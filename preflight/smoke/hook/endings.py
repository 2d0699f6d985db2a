"""Records how each process ends: by an error that nothing caught, by `sys.exit`, or at the end of its script."""

from __future__ import annotations

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from . import events, frames, stages
from .patching import after_import, guarded, wrap

LONGEST_TEXT = 20_000
# The functions that look for something on the Hub: the argument that names it, and what kind of thing that is.
HUB_CALLS = {
    "cached_file": ("path_or_repo_id", "model"),
    "cached_files": ("path_or_repo_id", "model"),
    "hf_hub_download": ("repo_id", "model"),
    "snapshot_download": ("repo_id", "model"),
    "load_dataset": ("path", "data"),
}
_recorded: list[BaseException] = []


def install() -> None:
    events.record("process", parent=os.getppid())
    wrap(sys, "excepthook", _uncaught)
    wrap(sys, "exit", _exit)
    after_import("multiprocessing.process", lambda module: wrap(module.BaseProcess, "run", _run_child))
    atexit.register(_at_exit)


def _uncaught(original: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
    _record(error)
    original(kind, error, trace)


def _run_child(original: Callable[..., None], process: Any) -> None:
    """Run a child of multiprocessing, which calls neither the excepthook nor exit handlers."""
    events.record("process", parent=os.getppid())
    try:
        original(process)
    except Exception as error:
        _record(error)
        raise
    events.record("ended")


def _exit(original: Callable[..., None], status: object = None) -> None:
    """Record an exit with a failure. Something may yet catch it, so it is not final."""
    if status not in (None, 0):
        being_handled = sys.exc_info()[1]
        path = sys._getframe(2).f_code.co_filename
        only_passes_it_on = bool(_recorded) and frames.owner(path) != "user"
        if isinstance(being_handled, Exception) and not path.endswith("argparse.py"):
            _record(being_handled, final=False)
        elif not only_passes_it_on:
            _record_exit(sys._getframe(2), status)
    original(status)


def _record_exit(caller: FrameType, status: object) -> None:
    message = status
    if caller.f_code.co_filename.endswith("argparse.py"):
        message = caller.f_locals.get("message") or status
    stack = frames.describe_running(caller)
    fields = {"kinds": ["SystemExit"], "message": str(message).strip(), "frames": stack, "stage": stages.current()}
    events.record("crash", **fields, final=False)


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)  # typer and rich put an excepthook in the place of ours
    if error is not None:
        _record(error)
    events.record("ended")


def _record(error: BaseException, final: bool = True) -> None:
    if any(error is earlier for earlier in _recorded):
        return
    _recorded.append(error)
    with guarded("recording an error"):
        chain = _chain(error)
        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
        events.record(
            "crash",
            kinds=[kind.__name__ for kind in type(error).__mro__],
            message=str(error)[:LONGEST_TEXT],
            frames=frames.describe(traceback.walk_tb(error.__traceback__)),
            causes=[f"{type(cause).__name__}: {cause}"[:LONGEST_TEXT] for cause in chain[1:]],
            traceback=text[-LONGEST_TEXT:],
            stage=stages.of(error),
            wanted=_wanted_from_hub(chain),
            final=final,
        )


def _chain(error: BaseException) -> list[BaseException]:
    """List an error and those that led to it."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and not any(link is earlier for earlier in chain):
        chain.append(link)
        link = link.__cause__ or link.__context__
    return chain


def _wanted_from_hub(chain: list[BaseException]) -> dict[str, object] | None:
    """Say which model or data set was being looked for when the error was raised, if any."""
    for error in chain:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            argument, kind = HUB_CALLS.get(frame.f_code.co_name, ("", ""))
            known = frame.f_locals
            if isinstance(known.get(argument), str):
                return {
                    "kind": kind,
                    "name": known[argument],
                    "revision": known.get("revision"),
                    "subset": known.get("name") if kind == "data" else None,
                    "in_a_folder": os.path.isdir(known[argument].partition("/")[0]),
                    "files": str(known.get("data_files") or "")[:500],
                }
    return None
