"""Where our words go."""

import contextlib
import os
import stat
import sys

from preflight.cli.supervision import TERMINALS, write
from preflight.core.redaction import redact, secrets_in
from preflight.report.layout import coloured, wrap
from preflight.settings import Misuse

STANDARD_OUTPUT = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")  # in the worker, these lead elsewhere


def _write(descriptor: int, text: str) -> None:
    write(descriptor, text.encode(errors="backslashreplace"))


def complain(message: str) -> None:
    """One message of our own, on standard error."""
    _write(2, "\n".join(wrap(redact(message, secrets_in(os.environ, sys.argv)), "preflight: ", "  ")) + "\n")


def emit(text: str, output: str | None = None, *, error: bool = False, colour: bool = False) -> None:
    if output in STANDARD_OUTPUT:
        return _write(1, text)
    if output and output != "-":
        try:
            _replace(output, text)
        except OSError as trouble:
            raise Misuse(f"--output: {output} can't be written: {trouble.strerror}") from None
        return None
    descriptor = 2 if error else 1
    colour = colour and descriptor in TERMINALS and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return _write(descriptor, coloured(text) if colour else text)


def _replace(name: str, text: str) -> None:
    """Readers see the old file or the new one. A device, or the mounted /dev/termination-log, is written in place."""
    data, path = text.encode(errors="backslashreplace"), os.path.realpath(name)
    if (name.startswith(("/dev/", "/proc/")) and not name.startswith("/dev/shm/")) or (
        os.path.exists(path) and not os.path.isfile(path)
    ):
        with open(name, "ab" if name.startswith(("/dev/std", "/dev/fd", "/proc/")) else "wb") as file:
            file.write(data)
        return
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
