"""What passes between preflight and the keeper."""

import contextlib
import marshal
import os
import sys


class SandboxPlan:
    """The first order: what sandbox to build. `Sandbox` explains the fields."""

    way: str
    folder: str
    scratch: str
    cwd: str
    gpus: bool
    loopback: bool
    paths: list[str]
    account: str
    disk_limit: int
    memory_limit: int

    def __init__(self) -> None:
        vars(self).update(marshal.load(sys.stdin.buffer))


class StartOrder:
    """The second order: what to run."""

    argv: list[str]
    env: dict[str, str]
    output: str

    def __init__(self) -> None:
        vars(self).update(marshal.load(sys.stdin.buffer))


def report(kind: str, value: "bool | int | str | dict[str, object]") -> None:
    """Tell preflight something, if it still listens."""
    line = marshal.dumps((kind, value)).hex() + "\n"  # type: ignore[arg-type, unused-ignore]
    with contextlib.suppress(BrokenPipeError):
        os.write(1, line.encode())
