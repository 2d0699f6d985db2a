"""Sorts orphaned and suspended processes into those that may be ended and those that must be left."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

from preflight.facts.processes import Leftover, Spared
from preflight.probes import _ranks
from preflight.probes._describe import describe, is_launcher
from preflight.system import proc
from preflight.system.proc import Stat

NOTEBOOKS = ("ipykernel", "jupyter")

UNPROVEN = "it holds no GPU and no rendezvous port, and may be a helper, such as an uploader"
HELPS_A_LIVE_RANK = "the rank that started it may still be running"
PAUSED = "a scheduler or a person has paused its job, and may resume it"
LAUNCHES = "it is the launcher of another job"
UNREADABLE = "it changed its title, and whether a launcher started it could not be read"


class MarkedProcess(NamedTuple):
    """A rank, or a process that inherited a rank's variables."""

    status: Stat
    variables: Mapping[str, str]


class LeftoverSearch:
    """Fills `leftovers` and `spared` when it is run.

    `unreadable` are Pythons whose title hides their variables. `ours` is the caller's environment.
    """

    def __init__(
        self,
        marked: Mapping[int, MarkedProcess],
        unreadable: Sequence[Stat],
        ours: Mapping[str, str],
        never_stale: Sequence[str],
    ) -> None:
        self.leftovers: list[Leftover] = []
        self.spared: list[Spared] = []
        self._marked = marked
        self._unreadable = unreadable
        self._ours = ours
        self._protected = (*never_stale, *NOTEBOOKS)
        self._children: dict[int, list[MarkedProcess]] = defaultdict(list)
        for each in marked.values():
            self._children[each.status.parent].append(each)

    def run(self) -> None:
        topmost = [each for each in self._marked.values() if each.status.parent not in self._marked]
        orphans = [each for each in topmost if _is_orphan(each.status)]
        live = [each for each in topmost if each not in orphans]
        for orphan in orphans:
            self._judge_orphan(orphan, live)
        for parent in proc.stats(sorted({each.status.parent for each in live})):
            if parent.state == "T" and is_launcher(parent):
                self._judge_suspended(parent)
        for status in self._unreadable:
            if _is_orphan(status) and _computes(status.pid) and not self._is_protected([status]):
                self._spare(status, UNREADABLE)

    def _judge_orphan(self, orphan: MarkedProcess, live: Sequence[MarkedProcess]) -> None:
        members = self._with_descendants([orphan])
        if self._is_protected([each.status for each in members]):
            return
        if orphan.status.state == "T" and _ranks.in_another_scheduler_job(orphan.variables, self._ours):
            self._spare(orphan.status, PAUSED)
        elif self._may_help_a_live_rank(orphan, live):
            self._spare(orphan.status, HELPS_A_LIVE_RANK)
        else:
            self._judge_member(orphan, parent="gone", suspended=False)

    def _judge_suspended(self, launcher: Stat) -> None:
        """Judge a stopped launcher and its ranks. Only a job that was stopped as Ctrl-Z does it is a leftover."""
        ranks = self._children[launcher.pid]
        if self._is_protected([launcher, *(each.status for each in self._with_descendants(ranks))]):
            return
        scheduled = any(_ranks.in_another_scheduler_job(each.variables, self._ours) for each in ranks)
        paused_whole = not launcher.has_terminal and all(each.status.state == "T" for each in ranks)
        if scheduled or paused_whole:
            self._spare(launcher, PAUSED)
            return
        self._add(launcher, "launcher", suspended=True)
        for rank in ranks:
            self._add(rank.status, "rank", suspended=True)
            for child in self._children[rank.status.pid]:
                self._judge_member(child, parent="ended", suspended=True)

    def _judge_member(self, member: MarkedProcess, parent: Literal["gone", "ended", "spared"], suspended: bool) -> None:
        """Judge a process of a job that is over, and then its children."""
        status = member.status
        children = self._children[status.pid]
        own_identity = _ranks.identity(member.variables)
        starts_ranks = any(_ranks.identity(each.variables) != own_identity for each in children)
        if starts_ranks or is_launcher(status):
            self._spare(status, LAUNCHES)
            return
        is_loader = _ranks.is_loader(status)
        if is_loader:
            is_leftover = parent != "spared"
        else:
            is_leftover = self._does_a_ranks_work(member)
        if is_leftover:
            is_worker = is_loader or parent == "ended"
            self._add(status, "worker" if is_worker else "rank", suspended)
        else:
            self._spare(status, UNPROVEN)
        for child in children:
            self._judge_member(child, "ended" if is_leftover else "spared", suspended)

    def _does_a_ranks_work(self, member: MarkedProcess) -> bool:
        pid = member.status.pid
        holds_port = member.variables.get("MASTER_PORT", "") in map(str, self._listening(pid))
        return holds_port or _computes(pid) or _ranks.was_launched_as_rank(pid, member.variables)

    def _may_help_a_live_rank(self, orphan: MarkedProcess, live: Sequence[MarkedProcess]) -> bool:
        """Whether it may be a live rank's detached helper, which has its variables and is adopted as an orphan is."""
        started = orphan.status.started
        for rank in live:
            same_rank = _ranks.identity(rank.variables) == _ranks.identity(orphan.variables)
            in_its_session = orphan.status.session == rank.status.pid
            if rank.status.started <= started and (same_rank or in_its_session):
                return True
        older = [each for each in self._unreadable if each.started <= started]
        return any(not _is_orphan(each) and _computes(each.pid) for each in older)

    def _with_descendants(self, roots: Sequence[MarkedProcess]) -> list[MarkedProcess]:
        members = list(roots)
        for member in members:
            members += self._children[member.status.pid]
        return members

    def _is_protected(self, members: Sequence[Stat]) -> bool:
        """Whether one of them is a notebook, or is named by --never-stale."""
        for member in members:
            line = " ".join(proc.command(member.pid))
            if any(fnmatch.fnmatchcase(line, f"*{pattern}*") for pattern in self._protected):
                return True
        return False

    @cached_property
    def _ports(self) -> dict[str, int]:
        return {socket.inode: socket.port for socket in proc.sockets()}

    def _listening(self, pid: int) -> tuple[int, ...]:
        return tuple(sorted({self._ports[target] for target in proc.descriptors(pid) if target in self._ports}))

    def _add(self, status: Stat, kind: Literal["rank", "worker", "launcher"], suspended: bool) -> None:
        if process := describe(status.pid, self._ours):
            ports = self._listening(status.pid)
            self.leftovers.append(Leftover(process=process, kind=kind, suspended=suspended, ports=ports))

    def _spare(self, status: Stat, reason: str) -> None:
        if process := describe(status.pid, self._ours):
            self.spared.append(Spared(process=process, reason=reason, unreadable=reason == UNREADABLE))


def _is_orphan(status: Stat) -> bool:
    parent = proc.stat(status.parent)
    return parent is not None and _ranks.only_adopted(status, parent)


def _computes(pid: int) -> bool:
    return bool(proc.has_gpu_open(pid)) or _ranks.is_in_process_group(pid)
