"""The job's processes."""

import os

from preflight.system import proc
from preflight.system.proc import Stat

PAGE = os.sysconf("SC_PAGESIZE")


class ProcessTree:
    """A job's first process and all below it, with the ranks that we have adopted."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._seen: set[int] = set()
        self._members: dict[int, Stat] = {}
        self._ranks: dict[int, str | None] = {}  # by pid; a rank's workers have its number too

    def refresh(self) -> None:
        """Bring the tree up to date. This reads only the processes that are new, and the job's own."""
        present = set(proc.pids())
        self._members = {pid: status for pid, status in self._members.items() if pid in present}
        parents_first = sorted(proc.stats(present - self._seen), key=lambda each: (each.started, each.pid))
        for status in parents_first:
            if self._belongs(status):
                self._members[status.pid] = status
        self._seen = present
        self._ranks = {pid: self._ranks.get(pid) or rank_of(pid) for pid in self._members}

    def memory(self) -> int:
        """Sum the resident bytes without mapped files. Workers are left out: most of their pages are their rank's."""
        return sum(_private_bytes(pid) for pid, status in self._members.items() if not self._is_worker(status))

    def pids(self) -> list[int]:
        return list(self._members)

    def ranks(self) -> dict[int, str | None]:
        """Give each rank's own process with its rank. Of a job with no ranks, its first and its last processes."""
        parents = {status.parent for status in self._members.values()}
        ranks = {pid: rank for pid, rank in self._ranks.items() if rank and not self._is_worker(self._members[pid])}
        if ranks:
            return dict(ranks)
        return {pid: None for pid in self._members if pid == self._root or pid not in parents}

    def _belongs(self, status: Stat) -> bool:
        if status.pid == self._root or status.parent in self._members:
            return True
        adopted = status.parent == os.getpid()
        return adopted and bool(rank_of(status.pid))

    def _is_worker(self, member: Stat) -> bool:
        rank = self._ranks.get(member.pid)
        return bool(rank) and rank == self._ranks.get(member.parent)


def rank_of(pid: int) -> str | None:
    """Read the rank that a launcher gave to this process, or to the one that started it."""
    variables = proc.variables(pid)
    if "LOCAL_RANK" not in variables:
        return None
    return variables.get("RANK", variables["LOCAL_RANK"])


def _private_bytes(pid: int) -> int:
    pages = proc.read(pid, "statm")
    if not pages:
        return 0
    _, resident, shared, *_ = pages.split()
    return (int(resident) - int(shared)) * PAGE
