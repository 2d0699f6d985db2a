"""The job's processes."""

import os

from preflight.system import proc
from preflight.system.proc import Stat

PAGE = os.sysconf("SC_PAGESIZE")


class Family:
    """Each look reads only the processes that are new, and the job's own."""

    def __init__(self, root: int) -> None:
        self._root = root
        self._seen: set[int] = set()
        self._members: dict[int, Stat] = {}
        self.ranks: dict[int, str] = {}  # by pid; a rank's workers have its number too

    def look(self) -> None:
        present = set(proc.pids())
        self._members = {pid: status for pid, status in self._members.items() if pid in present}
        for status in sorted(
            filter(None, map(proc.stat, present - self._seen)), key=lambda each: (each.started, each.pid)
        ):
            adopted = status.parent == os.getpid() and rank_of(status.pid)
            if status.pid == self._root or status.parent in self._members or adopted:
                self._members[status.pid] = status
        self._seen = present
        self.ranks = {pid: rank for pid in self._members if (rank := self.ranks.get(pid) or rank_of(pid))}

    def members(self) -> list[Stat]:
        return list(self._members.values())

    def is_worker(self, member: Stat) -> bool:
        return member.parent in self.ranks and self.ranks[member.parent] == self.ranks.get(member.pid)

    def memory(self) -> int:
        """Resident bytes without mapped files. Workers are left out, since most of their pages are their rank's."""
        pages = (
            (proc.read(each.pid, "statm") or b"0 0 0").split() for each in self.members() if not self.is_worker(each)
        )
        return sum(int(resident) - int(shared) for _, resident, shared, *_ in pages) * PAGE


def rank_of(pid: int) -> str | None:
    variables = proc.variables(pid)
    return variables.get("RANK", variables["LOCAL_RANK"]) if "LOCAL_RANK" in variables else None
