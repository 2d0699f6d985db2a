"""One line of a log, without what terminals, launchers and schedulers have put around it."""

import re
from dataclasses import dataclass

# Colours, as terminals and log collectors write them, and what joined or truncated files leave inside a log.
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
_EXCEPTION = re.compile(
    r"(?:^|(?<=[\s\]\"]))[A-Za-z_][\w.]{0,80}(?:Error|Exception)(?:\(\w+\))?(?:: |:?$)|^(Exception|StopIteration)\b"
)
_HOST = re.compile(r"([\w.-]{1,63}):\d+:\d+ \[\d+\] |srun: error: ([\w.-]+): task")


@dataclass(frozen=True)
class LogLine:
    text: str
    rank: int | None = None
    host: str | None = None
    writer: str = ""  # its prefixes, which tell interleaved ranks apart


def parse(raw: bytes | bytearray) -> LogLine:
    """Take a line's prefixes off, and read its rank and host from them or from its text."""
    text = _ESCAPE.sub("", raw.decode(errors="replace"))
    text = text.replace("\xa0", " ").rstrip()
    fields: dict[str, str] = {}
    start = 0
    while prefix := _PREFIX.match(text, start):
        fields |= {name: value for name, value in prefix.groupdict().items() if value}
        start = prefix.end()
    text = text[start:]
    host = fields.get("host") or _host_in(text)
    return LogLine(text, _rank_in(fields, text), host, writer=" ".join(fields.values()))


def _rank_in(prefixes: dict[str, str], text: str) -> int | None:
    """Find the rank, by the surest sign first. An srun task is none: it is as often a whole node."""
    if "rank" in prefixes:
        return int(prefixes["rank"])
    if named := _RANK.search(text):
        return int(named[1])
    for name in ("mpi", "local"):
        if name in prefixes:
            return int(prefixes[name])
    return None


def _host_in(text: str) -> str | None:
    if "NCCL" not in text and "error" not in text:  # far quicker than the pattern
        return None
    found = _HOST.search(text)
    if not found:
        return None
    return found[1] or found[2]


def holds_exception(text: str) -> bool:
    return bool(_EXCEPTION.search(text))


def from_exception(text: str) -> str:
    """Drop the progress bar that an exception was printed after."""
    found = _EXCEPTION.search(text)
    if found and "%|" in text[: found.start()]:
        return text[found.start() :]
    return text


def split(raw: bytes) -> list[LogLine]:
    """Parse each line as a terminal would have left it: a carriage return starts it again."""
    return [parse(line.rstrip(b"\r").rpartition(b"\r")[2]) for line in raw.split(b"\n")]
