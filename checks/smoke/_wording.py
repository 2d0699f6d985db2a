"""Words for the stages and places of a smoke run."""

from collections.abc import Sequence
from pathlib import Path

from preflight.core.text import count
from preflight.facts.smoke import Smoke, StackFrame

STAGE_NAMES = {
    "start": "the start",
    "arguments": "reading the arguments",
    "tokenizer": "loading the tokenizer",
    "model": "loading the model",
    "data": "preparing the data",
    "resume": "resuming",
    "training": "training",
    "evaluation": "the first evaluation",
    "save": "the first save",
    "end": "the end of the script",
}


def done_so_far(smoke: Smoke, from_training: bool = False) -> list[str]:
    """List what went well, as in ["data", "model", "2 steps"]."""
    stages = [stage for stage in smoke.stages if not smoke.crash or stage != smoke.crash.stage]
    done = []
    if not from_training:
        done = [stage for stage in stages if stage in ("tokenizer", "model", "data")]
    if smoke.steps:
        done.append(count(smoke.steps, "step"))
    if "evaluation" in stages:
        done.append("an evaluation")
    if "save" in stages:
        done.append("a save")
    return done


def place_in(frames: Sequence[StackFrame], folder: str) -> str:
    """Name the last line of the user's own code, or else of a library, as in "train.py:41"."""
    own = [frame for frame in frames if frame.owner == "user"]
    if own:
        path = Path(folder, own[-1].path)
        shown = path.relative_to(folder) if path.is_relative_to(folder) else path
        return f"{shown}:{own[-1].line}"
    theirs = [frame for frame in frames if frame.owner == "library" and "-packages/" in frame.path]
    if not theirs:
        return ""
    return f"{theirs[-1].path.rpartition('-packages/')[2]}:{theirs[-1].line}"
