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
from preflight.core.text import shorten
from preflight.system.child import farewells

FAREWELL = 2.0  # seconds for it to clean up


class Program:
    """It ends when its input closes, so it goes with us even if we are killed. Raises `Unavailable` if it dies."""

    def __init__(self, name: str, python: Path, env: Mapping[str, str], cwd: Path) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._unread = b""
        words: list[str | Path] = [python, "-B", Path(__file__).parent / "programs" / f"{name}.py"]
        try:
            self._child = subprocess.Popen(
                words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=env, cwd=cwd,
                start_new_session=True,
            )  # fmt: skip
        except OSError as error:
            raise Unavailable(f"{python} can't be run: {error.strerror}") from None
        assert self._child.stdin and self._child.stdout
        self._input, self._output = self._child.stdin, self._child.stdout
        farewells.add(self.close)

    def send(self, message: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # the next `receive` says why
            self._input.write(json.dumps(message).encode() + b"\n")
            self._input.flush()

    def receive(self, until: float) -> dict[str, Any] | None:
        """Its next message, or None if there is none by this time."""
        while True:
            line, newline, rest = self._unread.partition(b"\n")
            if newline:
                self._unread = rest
                with contextlib.suppress(ValueError):  # a sitecustomize or a wrapper may print before it starts
                    if isinstance(message := json.loads(line), dict):
                        return message
            elif not select.select([self._output], [], [], max(until - time.monotonic(), 0))[0]:
                return None
            elif data := os.read(self._output.fileno(), 2**20):
                self._unread += data
            else:
                raise Unavailable(f"the job's Python ended early: {self._last_words()}")

    def _last_words(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 4096, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return shorten(lines[-1], 200) if lines else "it gave no reason"

    def close(self, patience: float = FAREWELL) -> None:
        farewells.discard(self.close)
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
        try:
            self._child.wait(patience)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait(0.2)
        self._output.close()
        self._log.close()
