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

from preflight.child import end_children
from preflight.report.layout import wrap
from preflight.watch.prediction import Predicted
from preflight.watch.relay import Relay, relays_for_output
from preflight.watch.signals import PASSED_ON, Mailbox, Witness, die_of

STOPS = (signal.SIGINT, signal.SIGTERM)
STOP_TIME = 300.0  # seconds: a job that ends later than this was not ended by the request
SET_CHILD_SUBREAPER = 36  # of prctl(2)


def watch(words: Sequence[str], env: Mapping[str, str], predicted: Predicted | None) -> int:
    """Run the job, and end as it did: by its signal, or by returning its exit code."""
    end_children()
    observer = witness = None
    relays: dict[int, Relay] = {}
    with _harmless("the job will not be explained"):
        from preflight.watch.observer import Observer

        observer = Observer(words, env, predicted or Predicted())
        relays = relays_for_output(observer.hear)
    mailbox = Mailbox()
    with _harmless("a signal may reach the job twice"):
        witness = Witness()
    with _harmless("ranks that outlive the launcher may be missed"):
        ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        job = _start(words, env, relays, mailbox)
    except OSError as error:
        _say(f"{words[0]}: {error.strerror}")
        return 127 if error.errno == errno.ENOENT else 126
    for number in mailbox.wait(0):  # these may have come before the job was there to get them
        if number in PASSED_ON:
            os.kill(job.pid, number)
    with _harmless("nothing is measured"):
        if observer:
            observer.follow(job.pid)
    code, stopped = _wait(job.pid, mailbox, witness, set(relays.values()))
    job.returncode = code
    with _harmless("the job's end is not explained"):
        if witness:
            witness.dismiss()
        if observer and stopped:
            observer.end_survivors()
        mailbox.restore()
        for relay in set(relays.values()):
            relay.finish()
        if observer:
            _write("\n" * (2 in relays and relays[2].mid_line) + observer.account(code, stopped))
    if code < 0:
        die_of(-code)
    return code if code >= 0 else 128 - code


def _start(
    words: Sequence[str], env: Mapping[str, str], relays: Mapping[int, Relay], mailbox: Mailbox
) -> "subprocess.Popen[bytes]":
    """In our own process group, so that the terminal, its keys and standard input are the job's as they are ours."""
    out, errors = (relays[each].inlet if relays else None for each in (1, 2))

    def start(*line: str) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(line, env=env, stdout=out, stderr=errors, close_fds=False, preexec_fn=mailbox.restore)

    try:
        return start(*words)
    except OSError as error:
        if error.errno != errno.ENOEXEC:  # a script with no #! line, which shells give to sh
            raise
        return start("/bin/sh", "-c", '"$0" "$@"', *words)
    finally:
        for relay in set(relays.values()):
            os.close(relay.inlet)


def _wait(pid: int, mailbox: Mailbox, witness: Witness | None, relays: set[Relay]) -> tuple[int, bool]:
    """The job's code, negative for a signal, and whether it was asked to stop."""
    asked = None
    while True:
        for number in mailbox.wait(1.0):
            asked = time.monotonic() if number in STOPS else asked
            for relay in relays if number == signal.SIGWINCH else ():
                relay.resize()
            if number == signal.SIGWINCH or (number in PASSED_ON and not (witness and witness.also_got(number))):
                with contextlib.suppress(PermissionError):
                    os.kill(pid, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # the orphans that we adopted, too
            if ended[0] == pid:
                return os.waitstatus_to_exitcode(ended[1]), bool(asked and time.monotonic() - asked < STOP_TIME)


@contextlib.contextmanager
def _harmless(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _say(f"--watch had trouble, so {consequence}: {type(error).__name__}: {error}")


def _say(message: str) -> None:
    _write("\n".join(wrap(message, "preflight: ", "  ")) + "\n")


def _write(text: str) -> None:
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stream:
        stream.write(text.encode(errors="backslashreplace"))
