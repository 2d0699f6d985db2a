"""Talks to one of `programs/`, which runs under the job's Python."""

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import MiB, shorten
from preflight.system.child import farewells

PROGRAMS = Path(__file__).parent / "programs"
CLEANUP_TIMEOUT = 2.0  # seconds
LOG_TAIL = 4096  # bytes


class HelperProcess:
    """A running program. It ends when its input closes, so it goes with us even if we are killed."""

    def __init__(self, name: str, python: Path, env: Mapping[str, str], cwd: Path) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._unread = b""
        argv: list[str | Path] = [python, "-B", PROGRAMS / f"{name}.py"]
        try:
            self._child = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )
        except OSError as error:
            raise Unavailable(f"{python} can't be run: {error.strerror}") from None
        assert self._child.stdin and self._child.stdout
        self._input = self._child.stdin
        self._output = self._child.stdout
        farewells.add(self.close)

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # the next `receive` says why
            self._input.write(json.dumps(message).encode() + b"\n")
            self._input.flush()

    def receive(self, until: float) -> dict[str, Any] | None:
        """Return its next message, or None if there is none by this time. Raises `Unavailable` if it has died."""
        while True:
            line = self._read_line(until)
            if line is None:
                return None
            try:
                message = json.loads(line)
            except ValueError:  # a sitecustomize or a wrapper may print before it starts
                continue
            if isinstance(message, dict):
                return message

    def _read_line(self, until: float) -> bytes | None:
        while b"\n" not in self._unread:
            timeout = max(until - time.monotonic(), 0)
            readable, _, _ = select.select([self._output], [], [], timeout)
            if not readable:
                return None
            data = os.read(self._output.fileno(), MiB)
            if not data:
                raise Unavailable(f"the job's Python ended early: {self._last_error()}")
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _last_error(self) -> str:
        length = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(length - LOG_TAIL, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        if not lines:
            return "it gave no reason"
        return shorten(lines[-1], 200)

    def close(self, timeout: float = CLEANUP_TIMEOUT) -> None:
        """Ask it to end, and kill it if it has not within the timeout."""
        farewells.discard(self.close)
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
        try:
            self._child.wait(timeout)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait(0.2)
        self._output.close()
        self._log.close()
