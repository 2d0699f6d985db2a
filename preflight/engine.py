"""Runs probes and checks side by side, supplies their arguments, and keeps the deadline."""

import queue
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from preflight.catalog import Catalog
from preflight.core.findings import Finding, Status, flaw_of, skipped, unknown
from preflight.core.plugins import Check, NotApplicable, Probe, Unavailable
from preflight.facts.request import Deadline
from preflight.system.threads import start_in_turn, take_all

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
        self._read_here: set[type] = set()
        self._results: dict[object, object] = dict(given.items())
        self._done: queue.SimpleQueue[tuple[Task, object]] = queue.SimpleQueue()
        self._running: set[Task] = set()
        self.announce: Callable[[float], None] = lambda timeout: None  # hears of each new deadline
        self.allow(timeout)

    def begin(self, fact: type) -> None:
        """Start a slow probe now, if all that it needs is at hand."""
        probe = self._probe_for(fact)
        if probe and self._is_ready(probe):
            self._start([probe])

    def allow(self, timeout: float) -> None:
        """Set the deadline, counted from now."""
        self.announce(timeout)
        self._end = time.monotonic() + timeout
        self._deadline = Deadline(self._end - min(GRACE, timeout / 5))
        self._results[Deadline] = self._deadline

    def give(self, fact: type, value: object) -> None:
        """Set a fact, or its `Unavailable`, so that it is not probed."""
        self._results[fact] = value

    def read_here(self, facts: Iterable[type]) -> None:
        """Probe these facts although the job runs elsewhere, as where it shares this machine's files."""
        for fact in facts:
            self._read_here.add(fact)
            if self._elsewhere and self._results.get(fact) is self._elsewhere:
                self.forget(fact)

    def forget(self, fact: type) -> None:
        """Have the fact read again when it is next needed."""
        self._results.pop(fact, None)

    def judge(self, checks: Iterable[Check[...]], also: Iterable[type] = ()) -> list[Finding]:
        """Run the checks, and read the facts in `also` meanwhile."""
        checks = list(checks)
        self._run([*checks, *self._probes_for(also)])

        by_id: dict[str, list[Finding]] = {}
        for check in checks:
            own = by_id.setdefault(check.id, [])
            for finding in self._findings(check):
                finding = replace(finding, check=check.id)
                if finding not in own:
                    own.append(finding)
        findings = []
        for own in by_id.values():
            findings += _without_needless_skips(own)
        return findings

    def gather(self, *facts: type) -> None:
        """Read these facts side by side."""
        self._run(self._probes_for(facts))

    def get(self, fact: type[Fact]) -> Fact:
        """Return one fact, read now if need be. Raises `Unavailable`."""
        self.gather(fact)
        result = self._results[fact]
        if isinstance(result, Unavailable):
            raise result
        return cast(Fact, result)

    def known(self, fact: type[Fact]) -> Fact | None:
        """Return a fact, if it has been read."""
        result = self._results.get(fact)
        return result if isinstance(result, fact) else None

    def _findings(self, check: Check[...]) -> list[Finding]:
        result = self._results[check]
        if isinstance(result, NotApplicable):
            return [skipped(str(result.reason))]
        if isinstance(result, Unavailable):
            return [unknown(str(result.reason), fix=str(result.fix))]
        findings = cast(list[Finding], result)
        for finding in findings:
            if flaw := flaw_of(finding):
                return [unknown(f"{_name(check)} gave {flaw}")]
        return findings or [skipped(NOTHING)]

    def _probes_for(self, facts: Iterable[type]) -> list[Task]:
        probes = [self._probe_for(fact) for fact in facts]
        return [probe for probe in probes if probe]

    def _probe_for(self, fact: type) -> Task | None:
        """Return the probe that still has to run for a fact. Where none can, the fact becomes unavailable."""
        if fact in self._results:
            return None
        probe = self._catalog.probe_of(fact)
        if probe is None:
            self._results[fact] = Unavailable(f"no probe gives {getattr(fact, '__name__', fact)}")
            return None
        if self._elsewhere and not probe.portable and fact not in self._read_here:
            self._results[fact] = self._elsewhere
            return None
        return probe

    def _with_their_probes(self, wanted: list[Task]) -> list[Task]:
        """List the tasks, and after them every probe that has to run for them."""
        tasks: dict[Task, None] = {}  # an ordered set
        pending = list(wanted)
        while pending:
            task = pending.pop(0)
            if task not in tasks:
                tasks[task] = None
                pending += self._probes_for(need.fact for need in task.needs)
        return list(tasks)

    def _is_ready(self, task: Task) -> bool:
        return self._results.keys() >= task.facts_needed

    def _run(self, wanted: list[Task]) -> None:
        """Start each task as soon as its facts are there, until all have a result."""
        needed = self._with_their_probes(wanted)
        waiting = [task for task in needed if task not in self._running]
        while waiting or not self._running.isdisjoint(needed):
            ready = [task for task in waiting if self._is_ready(task)]
            waiting = [task for task in waiting if task not in ready]
            self._start(ready)
            if not self._running:
                for task in waiting:
                    self._record(task, Unavailable(f"{_name(task)} waits on facts that need each other"))
                return
            self._collect()
            while not self._done.empty():  # so that what waits is searched once for all of them
                self._collect()

    def _collect(self) -> None:
        """Wait for one result. At the probes' deadline, and again at the end, abandon all that is running."""
        now = time.monotonic()
        until = self._deadline.at if now < self._deadline.at else self._end
        try:
            task, result = self._done.get(timeout=max(until - now, 0))
        except queue.Empty:
            for task in self._running:
                self._record(task, Unavailable(f"{_name(task)} did not finish in time", "raise --timeout"))
            self._running.clear()
            return
        if task in self._running:
            self._running.remove(task)
            self._record(task, result)

    def _record(self, task: Task, result: object) -> None:
        if isinstance(task, Probe):
            self._results[task.fact] = result
        else:
            self._results[task] = result

    def _start(self, tasks: list[Task]) -> None:
        calls: deque[tuple[Task, dict[str, object]]] = deque()
        for task in tasks:
            self._running.add(task)
            try:
                calls.append((task, self._arguments(task)))
            except Unavailable as reason:
                self._done.put((task, reason))
        try:
            start_in_turn(calls, lambda call: self._work(*call))
        except RuntimeError as error:  # at the limit of threads
            for task, _ in take_all(calls):
                self._done.put((task, Unavailable(f"{_name(task)} could not run: {error}")))

    def _arguments(self, task: Task) -> dict[str, object]:
        """Collect a task's facts. Raises the reason for one that it can't do without, a `NotApplicable` first."""
        arguments: dict[str, object] = {}
        missing = []
        for need in task.needs:
            result = self._results[need.fact]
            if not isinstance(result, Unavailable):
                arguments[need.name] = result
            elif need.optional and self._may_be_missed(need.fact, result):
                arguments[need.name] = None
            elif isinstance(result, NotApplicable):
                raise result
            else:
                missing.append(result)
        if missing:
            raise missing[0]
        return arguments

    def _may_be_missed(self, fact: type, reason: Unavailable) -> bool:
        probe = self._catalog.probes.get(fact)
        is_essential = probe is not None and probe.essential
        return isinstance(reason, NotApplicable) or not is_essential

    def _work(self, task: Task, arguments: dict[str, object]) -> None:
        try:
            result = task(**arguments)
        except Unavailable as reason:
            result = reason
        except BaseException as error:
            result = Unavailable(_crash_message(task, error))
        self._done.put((task, result))


def _crash_message(task: Task, error: BaseException) -> str:
    if isinstance(error, FileNotFoundError | PermissionError) and str(error.filename).startswith(("/proc", "/sys")):
        return f"{error.filename} can't be read: {error.strerror}"  # as in a sandbox
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{_name(task)} crashed at {Path(place.filename).name}:{place.lineno}: {type(error).__name__}: {error}"


def _without_needless_skips(findings: list[Finding]) -> list[Finding]:
    """Keep one skip of an id, and only if all its checks are skipped. A skip with a reason comes first."""
    judged = [finding for finding in findings if finding.status is not Status.SKIP]
    if judged:
        return judged
    with_reason = [finding for finding in findings if finding.summary != NOTHING]
    return with_reason[:1] or findings[:1]


def _name(task: Task) -> str:
    if isinstance(task, Probe):
        return f"reading {task.fact.__name__}"
    return "the check"
