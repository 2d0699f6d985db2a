"""Runs a user's command where the kernel keeps it from changing files, signalling processes or reaching hosts.

    with Sandbox(cwd, loopback=True, paths=argv) as sandbox:  # raises Unavailable where nothing can be protected
        (sandbox.scratch / "order.json").write_text(...)
        sandbox.start(argv, env)
        while sandbox.wait(0.1) is None:
            ...  # read what the command writes to sandbox.scratch and sandbox.output

A sandbox runs one command. When that ends, so does every process that it started. `keeper/` is the program that does
the work, in a process of its own.
"""

import contextlib
import marshal
import os
import pwd
import select
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from preflight.core.plugins import Unavailable
from preflight.system import child, lifeline
from preflight.system.sandbox import scratch

WAYS = ("namespaces", "landlock")  # the best first
START_TIMEOUT = 15.0
KILL_TIMEOUT = 5.0  # a process that is stuck in a driver can't die
BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from keeper.main import main; main()"


class Protection(NamedTuple):
    """How a sandbox protects the machine."""

    kind: str  # one of WAYS
    writes_vanish: bool  # writes to the working folder seem to work. If not, send outputs to the scratch folder
    read_only: tuple[str, ...]  # the folders in which writes are refused
    left_open: tuple[str, ...]  # what is not protected, in words for a report


class Sandbox:
    """A place for one command, ready once it is made.

    `gpus` lets the command open the GPUs' devices. `loopback` lets its processes connect to each other, by this
    machine's name and addresses too. `paths` are words that may name places where it writes, such as its arguments.
    `limit` is how many bytes it may write, which is never more than the machine can spare.
    """

    def __init__(
        self,
        cwd: Path,
        *,
        gpus: bool = False,
        loopback: bool = False,
        paths: Iterable[str | Path] = (),
        limit: int = 16 * 2**30,
    ) -> None:
        if sys.platform != "linux":
            raise Unavailable("there is no sandbox: it needs Linux")
        self.returncode: int | None = None  # negative for a signal; 127 or 126 if the program can't be run
        self.overflowed = False  # it wrote more than the limit, so an error or a kill may be our doing
        self.refused: list[str] = []  # what the sandbox is known to have refused, as in "a write to /data/out"
        self._keeper: _Keeper | None = None
        self._folder = scratch.RunFolder()
        self.scratch = self._folder.path / "scratch"  # has the same path inside, and lasts until `close`
        self.output = self.scratch / "output"  # the command's stdout and stderr
        child.farewells.add(self.close)
        try:
            self.scratch.mkdir()
            self.output.touch()
            plan = {
                "folder": str(self._folder.path),
                "scratch": str(self.scratch),
                "cwd": os.path.abspath(cwd),
                "gpus": gpus,
                "loopback": loopback,
                "paths": [str(path) for path in paths],
                "account": _passwd_line(),
                "disk_limit": min(limit, scratch.spare_disk(self.scratch)),
                "memory_limit": min(limit, scratch.spare_memory()),
            }
            self.protection = self._set_up(plan)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        """A process of ours, from which all of the command's descend. Inside, they may have other ids."""
        assert self._keeper
        return self._keeper.process.pid

    def start(self, argv: Sequence[str | Path], env: Mapping[str, str]) -> None:
        """Start the command, with no standard input."""
        assert self._keeper
        variables = dict(env)
        if not self.protection.writes_vanish:
            temporary = self.scratch / "tmp"
            temporary.mkdir(exist_ok=True)
            variables |= {"TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"}
        self._keeper.send({"argv": [str(word) for word in argv], "env": variables, "output": str(self.output)})

    def poll(self) -> int | None:
        """Return the command's exit code, or None while it runs."""
        return self.wait(0)

    def wait(self, timeout: float) -> int | None:
        """Return the command's exit code once all its processes are gone, or None after `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while self._keeper and self.returncode is None:
            report = self._keeper.receive(deadline)
            if report is None:
                break
            kind, value = report
            if kind == "ended":
                self.returncode = value
            elif kind == "overflowed":
                self.overflowed = True
            elif kind == "refused":
                self.refused.append(value)
        return self.returncode

    def kill(self) -> None:
        """End every process in the sandbox. The scratch folder can still be read."""
        if self._keeper and self.returncode is None:
            self._keeper.ask_to_kill()
            self.wait(KILL_TIMEOUT)

    def close(self) -> None:
        """End every process, and remove the scratch folder."""
        child.farewells.discard(self.close)
        keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.close()
        self._folder.remove()

    def _set_up(self, plan: dict[str, Any]) -> Protection:
        """Start a keeper in the best way that this machine allows."""
        reasons = []
        for way in WAYS:
            self._keeper = _Keeper(self._folder.lock)
            self._keeper.send(plan | {"way": way})
            report = self._keeper.receive(time.monotonic() + START_TIMEOUT)
            if report is None:
                raise Unavailable(f"the sandbox was not ready in {START_TIMEOUT:.0f} s: a filesystem may be stuck")
            kind, value = report
            if kind == "ready":
                return Protection(way, **value)
            if kind == "failed":
                reasons.append(value)
            else:
                reasons.append(f"its keeper ended with code {value}")
            self._keeper.close()
            self._keeper = None
        raise Unavailable(
            f"there is no sandbox, so nothing was run: {'; '.join(reasons)}",
            "allow user namespaces, or use Linux 5.13 or later with Landlock",
        )


class _Keeper:
    """Our end of the keeper's pipes: orders go to its stdin, and reports come from its stdout."""

    def __init__(self, lock: int) -> None:
        read_lifeline, self._lifeline = lifeline.pipe()
        python = [sys.executable, "-I", "-S"]
        if sys.dont_write_bytecode:
            python.append("-B")
        try:
            self.process = subprocess.Popen(
                [*python, "-c", BOOTSTRAP, os.path.dirname(__file__), str(read_lifeline), str(lock)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=[read_lifeline, lock],
                start_new_session=True,
            )
        except OSError as error:
            os.close(self._lifeline)
            raise Unavailable(f"the sandbox can't be started: {error.strerror}") from None
        finally:
            os.close(read_lifeline)
        self._unread = b""

    def send(self, order: dict[str, Any]) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # its reports say why
            self.process.stdin.write(marshal.dumps(order))
            self.process.stdin.flush()

    def receive(self, deadline: float) -> tuple[str, Any] | None:
        """Return the next report, or None at the deadline."""
        assert self.process.stdout
        waiting = select.poll()
        waiting.register(self.process.stdout, select.POLLIN)
        while b"\n" not in self._unread:
            if not waiting.poll(1000 * max(deadline - time.monotonic(), 0)):
                return None
            more = os.read(self.process.stdout.fileno(), 65536)
            if not more:
                return "ended", self.process.wait()
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        kind, value = marshal.loads(bytes.fromhex(line.decode()))
        return kind, value

    def ask_to_kill(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, b"k")

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._lifeline, b"q")
        os.close(self._lifeline)
        for pipe in (self.process.stdin, self.process.stdout):
            assert pipe
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(KILL_TIMEOUT)


def _passwd_line() -> str:
    """Our account as /etc/passwd would have it, since the daemon that knows it can't be asked from inside."""
    try:
        return ":".join(str(field) for field in pwd.getpwuid(os.getuid()))
    except KeyError:
        return ""
