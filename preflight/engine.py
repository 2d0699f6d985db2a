"""Runs probes and checks side by side, supplies their arguments, and keeps the deadline."""

import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from preflight.catalog import Catalog
from preflight.core.findings import Finding, Status, flaw_of, skipped, unknown
from preflight.core.plugins import Check, NotApplicable, Probe, Unavailable
from preflight.facts.request import Deadline

Fact = TypeVar("Fact")
Task = Probe[..., Any] | Check[...]
NOTHING = "nothing to judge"
GRACE = 1.0  # at most this many seconds of the deadline are kept for what waits on an abandoned probe


class Engine:
    """One inspection. Each probe runs at most once, in a thread that can be abandoned."""

    def __init__(
        self, catalog: Catalog, given: Mapping[type, object], *, timeout: float, elsewhere: Unavailable | None = None
    ) -> None:
        """`given` holds facts, or the `Unavailable` of each, that are not to be probed.

        With `elsewhere` the job runs on another machine, and it is the answer of every probe that isn't portable.
        """
        self._catalog = catalog
        self._elsewhere = elsewhere
        self._results: dict[object, object] = dict(given.items())
        self._done: queue.SimpleQueue[tuple[Task, object]] = queue.SimpleQueue()
        self._running: set[Task] = set()
        self.announce: Callable[[float], None] = lambda timeout: None  # hears of each new deadline
        self.allow(timeout)

    def begin(self, fact: type) -> None:
        """Start a slow probe now, if all that it needs is at hand."""
        if (probe := self._probe_for(fact)) and all(need.fact in self._results for need in probe.needs):
            self._start(probe)

    def allow(self, timeout: float) -> None:
        """Set the deadline, counted from now."""
        self.announce(timeout)
        self._end = time.monotonic() + timeout
        self._results[Deadline] = self._deadline = Deadline(self._end - min(GRACE, timeout / 5))

    def give(self, fact: type, value: object) -> None:
        self._results[fact] = value

    def forget(self, fact: type) -> None:
        """Have the fact read again when it is next needed."""
        self._results.pop(fact, None)

    def judge(self, checks: Iterable[Check[...]], also: Iterable[type] = ()) -> list[Finding]:
        """Run the checks, and read the facts in `also` meanwhile."""
        checks = list(checks)
        self._run([*checks, *filter(None, map(self._probe_for, also))])
        by_id: dict[str, list[Finding]] = {check.id: [] for check in checks}
        for check in checks:
            for finding in (replace(finding, check=check.id) for finding in self._findings(check)):
                by_id[check.id] += [] if finding in by_id[check.id] else [finding]
        return [finding for findings in by_id.values() for finding in _without_needless_skips(findings)]

    def gather(self, *facts: type) -> None:
        """Read these facts side by side."""
        self.judge((), facts)

    def get(self, fact: type[Fact]) -> Fact:
        """One fact, read now if need be. Raises `Unavailable`."""
        self.gather(fact)
        if isinstance(result := self._results[fact], Unavailable):
            raise result
        return cast(Fact, result)

    def known(self, fact: type[Fact]) -> Fact | None:
        """A fact, if it has been read."""
        result = self._results.get(fact)
        return result if isinstance(result, fact) else None

    def _findings(self, check: Check[...]) -> list[Finding]:
        result = self._results[check]
        if isinstance(result, NotApplicable):
            return [skipped(str(result.reason))]
        if isinstance(result, Unavailable):
            return [unknown(str(result.reason), fix=str(result.fix))]
        if flaw := next(filter(None, map(flaw_of, cast(list[object], result))), None):
            return [unknown(f"{_name(check)} gave {flaw}")]
        return cast(list[Finding], result) or [skipped(NOTHING)]

    def _probe_for(self, fact: type) -> Task | None:
        """The probe that still has to run for a fact, if any."""
        if fact not in self._results:
            probe = self._catalog.probes.get(fact)
            if probe is None:
                self._results[fact] = Unavailable(f"no probe gives {getattr(fact, '__name__', fact)}")
            elif self._elsewhere and not probe.portable:
                self._results[fact] = self._elsewhere
            else:
                return probe
        return None

    def _run(self, wanted: list[Task]) -> None:
        needed: dict[Task, None] = {}
        while wanted:
            if (task := wanted.pop(0)) not in needed:
                needed[task] = None
                wanted += filter(None, (self._probe_for(need.fact) for need in task.needs))
        waiting = [task for task in needed if task not in self._running]
        while waiting or not self._running.isdisjoint(needed):
            ready = [task for task in waiting if all(need.fact in self._results for need in task.needs)]
            for task in ready:
                waiting.remove(task)
                self._start(task)
            if not self._running:
                for task in waiting:
                    self._settle(task, Unavailable(f"{_name(task)} waits on facts that need each other"))
                return
            self._collect()

    def _collect(self) -> None:
        """Wait for one result. At the probes' deadline, and again at the end, abandon all that is running."""
        now = time.monotonic()
        until = self._deadline.at if now < self._deadline.at else self._end
        try:
            task, result = self._done.get(timeout=max(until - now, 0))
        except queue.Empty:
            for task in self._running:
                self._settle(task, Unavailable(f"{_name(task)} did not finish in time", "raise --timeout"))
            self._running.clear()
            return
        if task in self._running:
            self._running.remove(task)
            self._settle(task, result)

    def _settle(self, task: Task, result: object) -> None:
        self._results[task.fact if isinstance(task, Probe) else task] = result

    def _start(self, task: Task) -> None:
        self._running.add(task)
        try:
            threading.Thread(target=self._work, args=(task, self._arguments(task)), daemon=True).start()
        except Unavailable as reason:
            self._done.put((task, reason))
        except RuntimeError as error:  # at the limit of threads
            self._done.put((task, Unavailable(f"{_name(task)} could not run: {error}")))

    def _arguments(self, task: Task) -> dict[str, object]:
        arguments: dict[str, object] = {}
        missing = []
        for need in task.needs:
            arguments[need.name] = result = self._results[need.fact]
            if isinstance(result, Unavailable):
                probe = self._catalog.probes.get(need.fact)
                excused = isinstance(result, NotApplicable) or not (probe and probe.essential)
                arguments[need.name] = None
                missing += [] if need.optional and excused else [result]
        if missing:
            raise next((reason for reason in missing if isinstance(reason, NotApplicable)), missing[0])
        return arguments

    def _work(self, task: Task, arguments: dict[str, object]) -> None:
        try:
            result = task(**arguments)
        except Unavailable as reason:
            result = reason
        except BaseException as error:
            result = Unavailable(_mishap(task, error))
        self._done.put((task, result))


def _mishap(task: Task, error: BaseException) -> str:
    if isinstance(error, FileNotFoundError | PermissionError) and str(error.filename).startswith(("/proc", "/sys")):
        return f"{error.filename} can't be read: {error.strerror}"  # as in a sandbox
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{_name(task)} crashed at {Path(place.filename).name}:{place.lineno}: {type(error).__name__}: {error}"


def _without_needless_skips(findings: list[Finding]) -> list[Finding]:
    """An id may have several checks, and is skipped only if they all are."""
    judged = [finding for finding in findings if finding.status is not Status.SKIP]
    return judged or [min(findings, key=lambda finding: finding.summary == NOTHING)]


def _name(task: Task) -> str:
    return f"reading {task.fact.__name__}" if isinstance(task, Probe) else "the check"
