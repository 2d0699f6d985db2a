"""Runs what can block or crash in a child process that can be abandoned."""

import atexit
import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.system import lifeline

_children: set["subprocess.Popen[str]"] = set()
farewells: set[Callable[[], None]] = set()  # each ends a child that must clean up first


class Hung(Unavailable):
    """The child didn't end in time, and was killed."""

    def __init__(self, reason: str, output: str) -> None:
        super().__init__(reason, "raise --timeout")
        self.output = output  # what it had written by then


def run_child(
    argv: Sequence[str | Path], *, timeout: float, env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> "subprocess.CompletedProcess[str]":
    """Run a program as `subprocess.run` does, but without our standard input, or a wait for one that can't die."""
    with contextlib.ExitStack() as afterwards:
        try:
            read_lifeline, write_lifeline = lifeline.pipe()
            for end in (read_lifeline, write_lifeline):
                afterwards.callback(os.close, end)
            child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=env,
                cwd=cwd,
                pass_fds=[read_lifeline],
                errors="replace",
                start_new_session=True,
            )
            _children.add(child)
            afterwards.callback(_end, child)
            lifeline.tie(read_lifeline, child.pid, signal.SIGKILL)
        except OSError as error:
            raise Unavailable(f"{argv[0]} can't be run: {error.strerror}") from None
        try:
            output, errors = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            written = (late.output or b"").decode(errors="replace")
            raise Hung(f"{Path(argv[0]).name} did not answer in {timeout:.1f} s", written) from None
    return subprocess.CompletedProcess(argv, child.returncode, output, errors)


def _end(child: "subprocess.Popen[str]") -> None:
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGKILL)
            child.wait(0.2)
    _children.discard(child)


@atexit.register
def end_children() -> None:
    """Kill the children of abandoned probes. Call this before an exec, which runs no exit handlers."""
    for farewell in list(farewells):
        farewell()
    for child in list(_children):
        _end(child)
