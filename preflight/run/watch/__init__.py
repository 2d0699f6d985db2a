"""`run --watch`: stays as the job's parent, and explains its end.

Whatever is not needed to run the job is done under `_harmless`, so that no fault of ours reaches it.
"""

import contextlib
import ctypes
import errno
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

from preflight.core.text import size
from preflight.report.layout import wrap
from preflight.run.watch.forwarding import SignalForwarder, detector_for
from preflight.run.watch.prediction import Predicted
from preflight.run.watch.relay import STDERR, STDOUT, Relay, relays_for_output
from preflight.run.watch.signals import SignalQueue, end_as
from preflight.system.child import end_children

STOPS = (signal.SIGINT, signal.SIGTERM)
STOP_TIME = 300.0  # seconds: a job that ends later than this was not ended by the request
SET_CHILD_SUBREAPER = 36  # of prctl(2)
NOT_EXECUTABLE = 126  # as shells exit
NOT_FOUND = 127


def watch(argv: Sequence[str], env: Mapping[str, str], predicted: Predicted | None) -> int:
    """Run the job, and end as it did: by its signal, or by returning its exit code."""
    end_children()
    stop_requests: list[float] = []
    relays: dict[int, Relay] = {}
    observer = None

    def note_signal(number: int) -> None:
        if number in STOPS:
            stop_requests.append(time.monotonic())
        if number == signal.SIGWINCH:
            for relay in relays.values():
                relay.resize()

    detector = detector_for(argv, env)
    with _harmless("the job will not be explained"):
        from preflight.run.watch.observer import Observer

        observer = Observer(argv, env, predicted or Predicted(), _write)
        relays = relays_for_output(observer.hear)
        observer.note_own_children()
    queue = SignalQueue()
    with _harmless("ranks that outlive the launcher may be missed"):
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    try:
        job = _start(argv, env, relays, queue)
    except OSError as error:
        _say(f"{argv[0]}: {error.strerror}")
        return NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE
    forwarder = SignalForwarder(job.pid, queue, detector, note_signal)
    with _harmless("nothing is measured"):
        if observer:
            observer.follow(job.pid)
    code = job.returncode = forwarder.wait()

    stopped = any(time.monotonic() - request < STOP_TIME for request in stop_requests)
    with _harmless("the job's end is not explained"):
        queue.close()
        for relay in set(relays.values()):
            relay.finish()
        if observer:
            account = observer.account(code, stopped)
            if STDERR in relays and relays[STDERR].mid_line:
                account = "\n" + account
            _write(account)
    for relay in set(relays.values()):
        _report_loss(relay)
    return end_as(code)


def _start(
    argv: Sequence[str], env: Mapping[str, str], relays: Mapping[int, Relay], queue: SignalQueue
) -> "subprocess.Popen[bytes]":
    """Start the job in our own process group, so that it has the terminal, its keys and standard input."""
    stdout = stderr = None
    if relays:
        stdout = relays[STDOUT].inlet
        stderr = relays[STDERR].inlet

    def start(*line: str) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            line, env=env, stdout=stdout, stderr=stderr, close_fds=False, preexec_fn=queue.restore_for_job
        )

    try:
        return start(*argv)
    except OSError as error:
        if error.errno != errno.ENOEXEC:  # a script with no #! line, which shells give to sh
            raise
        return start("/bin/sh", "-c", '"$0" "$@"', *argv)
    finally:
        for relay in set(relays.values()):
            os.close(relay.inlet)


def _report_loss(relay: Relay) -> None:
    """Say what could not be written, which the job had no way to notice. The terminal hears if the log can't."""
    if not relay.lost:
        return
    message = f"{size(relay.lost)} of the job's output was lost: {relay.loss_reason}"
    text = "\n".join(wrap(message, "preflight: ", "  ")) + "\n"
    if _write(text) or _write(text, STDOUT):
        return
    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
        terminal.write(text)


@contextlib.contextmanager
def _harmless(consequence: str) -> Iterator[None]:
    """Report an error of ours, and go on."""
    try:
        yield
    except Exception as error:
        _say(f"--watch had trouble, so {consequence}: {type(error).__name__}: {error}")


def _say(message: str) -> None:
    _write("\n".join(wrap(message, "preflight: ", "  ")) + "\n")


def _write(text: str, descriptor: int = STDERR) -> bool:
    """Write to one of our own streams. Returns whether that worked."""
    try:
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(text.encode(errors="backslashreplace"))
    except OSError:
        return False
    return True
