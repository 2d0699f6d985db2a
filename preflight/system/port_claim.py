"""Tells other `run --fix` calls that a port is spoken for, in the seconds before the launcher binds it.

The claim is the name of an abstract Unix socket. Like a port, that is one per network namespace, whoever the user is.
The job inherits the socket, so the kernel drops the claim when the job ends, and nothing is left to clean up.
"""

import contextlib
import errno
import fcntl
import socket

FIRST_DESCRIPTOR = 10  # shell scripts use those below it by number
_socket: socket.socket | None = None


def prepare() -> None:
    """Make the socket. Call this before the worker is forked, so that its claim outlives it."""
    global _socket
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as made:
        _socket = socket.socket(fileno=fcntl.fcntl(made, fcntl.F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR))


def claim(port: int) -> bool:
    """Claim the port, unless another launch has. Only one claim can succeed; where none can be made, any port does."""
    name = f"\0preflight-port-{port}".encode()
    if _socket is None or _socket.getsockname() == name:
        return True
    try:
        _socket.bind(name)
    except OSError as error:
        return error.errno != errno.EADDRINUSE
    hand_to_job()
    return True


def hand_to_job() -> None:
    """Let the job inherit the socket, if a port was claimed with it."""
    if _socket is not None and _socket.getsockname():
        _socket.set_inheritable(True)
