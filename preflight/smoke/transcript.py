"""Reads the hook's events while the job runs, and keeps what each process has said."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from preflight.facts.smoke import Batch, Crash, Repository, StackFrame, Wait

Event = dict[str, Any]
# A rank says this when another has gone, and a launcher when a rank has.
PEER_GONE = re.compile(r"gloo.*(closed|reset) by peer|gloo.*Broken pipe|remote process exited|ncclRemoteError", re.S)
LAUNCHER_ERRORS = {"ChildFailedError", "ProcessException", "SignalException", "KeyboardInterrupt"}


class ProcessEvents:
    """What one process of the job has said."""

    def __init__(self) -> None:
        self.events: dict[str, list[Event]] = defaultdict(list)
        self.rank: int | None = None
        self.parent: int | None = None
        self.waiting: Event | None = None

    def add(self, event: Event) -> None:
        kind = event["kind"]
        if event["rank"] is not None:
            self.rank = event["rank"]
        if kind == "process":
            self.parent = event["parent"]
        if kind == "waiting":
            self.waiting = event
        else:
            self.waiting = None
            self.events[kind].append(event)

    def last(self, kind: str) -> Event:
        return self.events[kind][-1] if self.events[kind] else {}

    @property
    def steps(self) -> int:
        return int(self.last("step").get("number", 0))

    @property
    def has_ended(self) -> bool:
        return bool(self.events["ended"])

    @property
    def works(self) -> bool:
        """Whether it has done any of a training script's work, as a launcher doesn't."""
        return any(self.events[kind] for kind in ("joined", "moving", "load", "optimizer")) or bool(self.waiting)


class Transcript:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[str, int] = {}  # bytes of each file
        self.processes: dict[int, ProcessEvents] = defaultdict(ProcessEvents)

    def catch_up(self) -> None:
        """Read the lines that have been finished since the last call."""
        for path in self._folder.iterdir():
            with open(path, "rb") as file:
                file.seek(self._read.get(path.name, 0))
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._read[path.name] = self._read.get(path.name, 0) + len(line)
                    event = json.loads(line)
                    self.processes[event["pid"]].add(event)

    def all(self, kind: str) -> list[Event]:
        """Return the events of one kind, of all processes, in the order of time."""
        events = [event for process in self.processes.values() for event in process.events[kind]]
        return sorted(events, key=lambda event: event["time"])

    def ranks(self) -> list[ProcessEvents]:
        """List the processes that run the script: no launcher, and no worker or command that a rank has started."""
        candidates = [each for each in self.processes.values() if each.works or each.rank is not None]
        ranks = [each for each in candidates if each.events["joined"] or not self._is_helper(each)]
        ranks = [each for each in ranks if each.works or not self._has_ranks_below(each)]
        return sorted(ranks, key=lambda each: (each.rank is None, each.rank or 0))

    def _ancestors(self, process: ProcessEvents) -> list[ProcessEvents]:
        ancestors: list[ProcessEvents] = []
        while process.parent in self.processes and self.processes[process.parent] not in ancestors:
            process = self.processes[process.parent]
            ancestors.append(process)
        return ancestors

    def _is_helper(self, process: ProcessEvents) -> bool:
        """Whether a rank has started it. One that was started through a shell has no known parent."""
        if any(each.rank == process.rank and each.works for each in self._ancestors(process)):
            return True
        twins = [each for each in self.processes.values() if each.rank == process.rank and each is not process]
        return not process.works and any(each.works for each in twins)

    def _has_ranks_below(self, process: ProcessEvents) -> bool:
        return any(each.works and process in self._ancestors(each) for each in self.processes.values())

    def lead(self) -> ProcessEvents:
        """Return the process whose progress stands for the job's."""
        ranks = self.ranks()
        if ranks:
            return max(ranks, key=lambda each: each.steps)
        return max(self.processes.values(), key=lambda each: len(each.events["stage"]), default=ProcessEvents())

    @property
    def stage(self) -> str:
        return str(self.lead().last("stage").get("name", "start"))

    def changes(self) -> dict[str, tuple[str, ...]]:
        """Return our changes to the job, by kind."""
        changes: dict[str, tuple[str, ...]] = {}
        for event in self.all("changed"):
            earlier = changes.get(event["what"], ())
            if event["how"] not in earlier:
                changes[event["what"]] = (*earlier, event["how"])
        return changes

    def has_fatal_error(self) -> bool:
        """Whether a rank has died of an error of its own, after which the launcher would only clean up."""
        crashes = [event for rank in self.ranks() for event in rank.events["crash"]]
        return any(event["final"] and not _follows_another(event) for event in crashes)

    def first_crash(self) -> Crash | None:
        """Find the error that the others followed from: a rank's if there is one, else the innermost launcher's."""
        ranks = self.ranks()
        others = [each for each in self.processes.values() if each not in ranks and not self._is_helper(each)]
        if ranks:  # a launcher's exit only passes on that a rank failed
            others = [each for each in others if each.last("crash").get("final")]
        for processes in (ranks, others):
            crashed = [each for each in processes if each.events["crash"] and not _follows_another(each.last("crash"))]
            if crashed:
                return _crash_of(min(crashed, key=lambda each: each.last("crash")["time"]))
        return None

    def hang(self, expected_ranks: int, patience: float) -> tuple[Wait, ...]:
        """Say where each rank stands, if every one has waited for the others so long, or has ended."""
        ranks = self.ranks()
        joined = self.all("joined")
        if len(ranks) < (joined[-1]["ranks"] if joined else expected_ranks):
            return ()
        waits = []
        for number, process in enumerate(ranks):
            if process.has_ended:
                waits.append(Wait(number))
            elif process.waiting and process.waiting["seconds"] >= patience:
                waits.append(Wait(number, _frames(process.waiting["frames"])))
            else:
                return ()
        return tuple(waits) if any(wait.frames for wait in waits) else ()

    def abandoned(self) -> tuple[Wait, ...]:
        """Say where each rank stood, if some found in a collective that the others had left."""
        waits = []
        for number, process in enumerate(self.ranks()):
            crash = process.last("crash")
            was_left = bool(crash) and PEER_GONE.search(crash["message"])
            if was_left:
                waits.append(Wait(number, _frames(crash["frames"])))
            elif process.has_ended or process.events["left"]:
                waits.append(Wait(number))
            else:  # it was killed
                return ()
        return tuple(waits) if any(wait.frames for wait in waits) else ()


def _follows_another(crash: Event) -> bool:
    if LAUNCHER_ERRORS.intersection(crash["kinds"]) or PEER_GONE.search(crash["message"]):
        return True
    return "CalledProcessError" in crash["kinds"] and crash["rank"] is None and crash["stage"] == "start"


def _frames(described: Iterable[Event]) -> tuple[StackFrame, ...]:
    return tuple(StackFrame(**fields) for fields in described)


def batch_of(event: Event) -> Batch:
    fields = {name: event[name] for name in Batch._fields if name in event}
    fields["row"] = tuple(map(tuple, event.get("row", ())))
    return Batch(**fields)


def _crash_of(process: ProcessEvents) -> Crash:
    event = process.last("crash")
    frames = _frames(event["frames"])
    is_in_model = any(frame.function == "forward" for frame in frames)
    batch = process.last("batch")
    stages = [each["name"] for each in process.events["stage"]]
    return Crash(
        kinds=tuple(event["kinds"]),
        message=event["message"],
        causes=tuple(event.get("causes", ())),
        frames=frames,
        traceback=event.get("traceback", ""),
        stage=event["stage"],
        after_training="end" in stages,
        steps=process.steps,
        rank=process.rank,
        batch=batch_of(batch) if batch and is_in_model else None,
        wanted=Repository(**event["wanted"]) if event.get("wanted") else None,
    )
