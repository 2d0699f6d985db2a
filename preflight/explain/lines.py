"""One line of a log, without what terminals, launchers and schedulers have put around it."""

import re
from dataclasses import dataclass

_ESCAPE = re.compile(r"(?:\x1b|\^\[|#033|\ufffd)\[[0-9;?]{0,20}[A-Za-z]|[\ufeff\0]")
_PREFIX = re.compile(
    r"""(?x)
      >\ ?                                                      # a Markdown quotation
    | \d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-][\d:]+)\ (?:std\w+\ F\ )?   # a container's log
    | \[rank(?P<rank>\d{1,6})\]:\ ?                             # torch
    | \[[a-z_]+(?P<local>\d{1,6})(?:\|\d+)?\]:                         # torchrun --tee
    | \[\d+,(?P<mpi>\d{1,6})\]<std\w+>:                         # mpirun --tag-output
    | \ {0,3}(?P<task>\d{1,6}):\                                # srun --label
    | \(\w+\ pid=[^)]{1,60}\)\                                  # Ray
    | (?:slurmstepd-)?(?P<host>(?=[a-z.-]*\d)[a-z\d][a-z\d.-]{1,62}):\          # pdsh
    """
)
_RANK = re.compile(r"(?:\[rank|\[Rank |\) Rank |on rank |killed rank )(\d{1,6})\b")
_HOST = re.compile(r"([\w.-]{1,63}):\d+:\d+ \[\d+\] |srun: error: ([\w.-]+): task")


@dataclass(frozen=True)
class Line:
    text: str
    rank: int | None = None
    host: str | None = None
    writer: str = ""  # its prefixes, which tell interleaved ranks apart


def parse(raw: bytes | bytearray) -> Line:
    text = _ESCAPE.sub("", raw.decode(errors="replace")).replace("\xa0", " ").rstrip()
    fields: dict[str, str] = {}
    start = 0
    while prefix := _PREFIX.match(text, start):
        fields |= {name: value for name, value in prefix.groupdict().items() if value}
        start = prefix.end()
    text = text[start:]
    named = _RANK.search(text)
    # An srun task is as often a whole node as a rank.
    rank = fields.get("rank") or (named and named[1]) or fields.get("mpi") or fields.get("local")
    return Line(text, int(rank) if rank else None, fields.get("host") or _host_in(text), " ".join(fields.values()))


def _host_in(text: str) -> str | None:
    found = _HOST.search(text) if "NCCL" in text or "error" in text else None
    return found[found.lastindex or 0] if found else None


def split(raw: bytes) -> list[Line]:
    """Each line as a terminal would have left it: a carriage return starts it again."""
    return [parse(line.rstrip(b"\r").rpartition(b"\r")[2]) for line in raw.split(b"\n")]
