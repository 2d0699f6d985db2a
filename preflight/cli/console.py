"""Writes our messages and reports to the terminal or to --output."""

import contextlib
import os
import stat
import sys

from preflight.cli.supervision import TERMINALS, write
from preflight.core.redaction import redact, secrets_in
from preflight.report.layout import coloured, wrap
from preflight.settings import Misuse

STANDARD_OUTPUT = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")  # in the worker, these lead elsewhere


def complain(message: str) -> None:
    """Write one message of our own to standard error."""
    message = redact(message, secrets_in(os.environ, sys.argv))
    lines = wrap(message, "preflight: ", "  ")
    write(2, _encode("\n".join(lines) + "\n"))


def emit(text: str, output: str | None = None, *, error: bool = False, colour: bool = False) -> None:
    """Write to the file `output`, or else to standard output or error."""
    if output in STANDARD_OUTPUT:
        write(1, _encode(text))
    elif output and output != "-":
        try:
            _write_file(output, _encode(text))
        except OSError as problem:
            raise Misuse(f"--output: {output} can't be written: {problem.strerror}") from None
    else:
        descriptor = 2 if error else 1
        if colour and _shows_colour(descriptor):
            text = coloured(text)
        write(descriptor, _encode(text))


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _shows_colour(descriptor: int) -> bool:
    return descriptor in TERMINALS and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _write_file(name: str, data: bytes) -> None:
    """Replace a regular file. A stream, a device or the mounted /dev/termination-log is written in place."""
    path = os.path.realpath(name)
    is_stream = name.startswith(("/dev/std", "/dev/fd", "/proc/"))
    is_device = name.startswith("/dev/") and not name.startswith("/dev/shm/")
    is_irregular = os.path.exists(path) and not os.path.isfile(path)
    if is_stream:
        with open(name, "ab") as file:
            file.write(data)
    elif is_device or is_irregular:
        with open(name, "wb") as file:
            file.write(data)
    else:
        _replace(path, data)


def _replace(path: str, data: bytes) -> None:
    """Write so that readers see the old file or the new one."""
    temporary = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary, "xb") as file:
            file.write(data)
        if os.path.exists(path):
            os.chmod(temporary, stat.S_IMODE(os.stat(path).st_mode))
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)
