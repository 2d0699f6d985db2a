"""Says on stderr what we wait for: as one changing line on a terminal, else as a rare plain one."""

import contextlib
import os
import sys
import time

from preflight.core.text import printable, shorten

FIRST_LINE = 10.0  # seconds of silence in a log
NEXT_LINE = 60.0


class Progress:
    def __init__(self, remark: str = "") -> None:
        """The remark is made once, if the wait turns out to be long."""
        self._remark = remark
        self._began = time.monotonic()
        self._due = self._began + FIRST_LINE
        self._terminal = os.isatty(2)
        self._shown = ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._erase()

    def _erase(self) -> None:
        if self._shown:
            blanks = "".ljust(len(self._shown))
            _write(f"\r{blanks}\r")
            self._shown = ""

    def show(self, text: str) -> None:
        now = time.monotonic()
        line = f"preflight: {shorten(printable(text), 60)} ({now - self._began:.0f} s)"
        if self._remark and now >= self._due:
            self._erase()
            _write(f"preflight: {printable(self._remark)}\n")
            self._remark = ""
        if self._terminal and line != self._shown:
            _write("\r" + line.ljust(len(self._shown)))
            self._shown = line
        elif not self._terminal and now >= self._due:
            _write(line + "\n")
            self._due = now + NEXT_LINE


def _write(text: str) -> None:
    if sys.__stderr__:  # else descriptor 2 was closed at our start, and may now be anything of ours
        with contextlib.suppress(OSError):
            os.write(2, text.encode())
