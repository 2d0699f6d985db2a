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
from preflight.run.watch.relay import Relay, relays_for_output
from preflight.run.watch.signals import SignalQueue, die_of
from preflight.system.child import end_children

STOPS = (signal.SIGINT, signal.SIGTERM)
STOP_TIME = 300.0  # seconds: a job that ends later than this was not ended by the request
SET_CHILD_SUBREAPER = 36  # of prctl(2)


def watch(words: Sequence[str], env: Mapping[str, str], predicted: Predicted | None) -> int:
    """Run the job, and end as it did: by its signal, or by returning its exit code."""
    end_children()
    asked_to_stop: list[float] = []

    def note_signal(number: int) -> None:
        if number in STOPS:
            asked_to_stop.append(time.monotonic())
        if number == signal.SIGWINCH:
            for relay in relays.values():
                relay.resize()

    detector = detector_for(words, env)
    observer = None
    relays: dict[int, Relay] = {}
    with _harmless("the job will not be explained"):
        from preflight.run.watch.observer import Observer

        observer = Observer(words, env, predicted or Predicted())
        relays = relays_for_output(observer.hear)
        observer.note_own_children()
    queue = SignalQueue()
    with _harmless("ranks that outlive the launcher may be missed"):
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        job = _start(words, env, relays, queue)
    except OSError as error:
        _say(f"{words[0]}: {error.strerror}")
        return 127 if error.errno == errno.ENOENT else 126
    forwarder = SignalForwarder(job.pid, queue, detector, note_signal)
    with _harmless("nothing is measured"):
        if observer:
            observer.follow(job.pid)
    code = job.returncode = forwarder.wait()
    stopped = bool(asked_to_stop) and time.monotonic() - asked_to_stop[-1] < STOP_TIME
    with _harmless("the job's end is not explained"):
        queue.close()
        for relay in set(relays.values()):
            relay.finish()
        if observer:
            _write("\n" * (2 in relays and relays[2].mid_line) + observer.account(code, stopped))
    for relay in set(relays.values()):
        _report_loss(relay)
    if code < 0:
        die_of(-code)
    return code if code >= 0 else 128 - code


def _start(
    words: Sequence[str], env: Mapping[str, str], relays: Mapping[int, Relay], queue: SignalQueue
) -> "subprocess.Popen[bytes]":
    """In our own process group, so that the terminal, its keys and standard input are the job's as they are ours."""
    out, errors = (relays[each].inlet if relays else None for each in (1, 2))

    def start(*line: str) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            line, env=env, stdout=out, stderr=errors, close_fds=False, preexec_fn=queue.restore_for_job
        )

    try:
        return start(*words)
    except OSError as error:
        if error.errno != errno.ENOEXEC:  # a script with no #! line, which shells give to sh
            raise
        return start("/bin/sh", "-c", '"$0" "$@"', *words)
    finally:
        for relay in set(relays.values()):
            os.close(relay.inlet)


def _report_loss(relay: Relay) -> None:
    """Say what could not be written, which the job had no way to notice. The terminal hears if the log can't."""
    if not relay.lost:
        return
    message = f"{size(relay.lost)} of the job's output was lost: {relay.loss_reason}"
    text = "\n".join(wrap(message, "preflight: ", "  ")) + "\n"
    if _write(text) or _write(text, 1):
        return
    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
        terminal.write(text)


@contextlib.contextmanager
def _harmless(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _say(f"--watch had trouble, so {consequence}: {type(error).__name__}: {error}")


def _say(message: str) -> None:
    _write("\n".join(wrap(message, "preflight: ", "  ")) + "\n")


def _write(text: str, descriptor: int = 2) -> bool:
    """Returns whether it was written."""
    try:
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(text.encode(errors="backslashreplace"))
    except OSError:
        return False
    return True
