"""Reads the dumps of torch's flight recorder [c10d/FlightRecorder.hpp]: one file a rank, with its last collectives."""

import io
import json
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from preflight.core.text import KiB, MiB, size
from preflight.explain.sources import UnreadableLog

LARGEST = 128 * MiB
PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_RANK_IN_NAME = re.compile(r"(\d{1,6})(\.(pkl|pickle|json))?$")
_USUAL_NAME = re.compile(r"trace|dump|rank|flight|(^|_)fr(_|\d)")


@dataclass(frozen=True, kw_only=True)
class RecordedCollective:
    """One collective, send or receive that a rank started."""

    group: str  # the name, which all ranks share
    group_id: str  # this rank's own number for that group
    description: str
    number: int  # counts the group's collectives
    operation: str
    shapes: str  # of the inputs, with their types
    started: int  # nanoseconds
    is_p2p: bool
    completed: bool


@dataclass(frozen=True, kw_only=True)
class Dump:
    file: str
    rank: int
    calls: list[RecordedCollective]
    members: Mapping[str, list[int]]  # by a group's name
    last_started: Mapping[str, int]  # by group_id: the number of the last collective, which `calls` may have dropped


class _PlainData(pickle.Unpickler):
    """A dump holds only lists, dicts, numbers and text. A pickle can run code only through a name that it looks up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a class or a function, and none is ever loaded")


def is_dump(path: Path) -> bool:
    """Whether a file begins as a dump does. A pipe is not looked into."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(KiB)
    return head.startswith(PICKLE_STARTS) or bool(re.match(rb'\{\s*"(entries|comm_lib_version)"', head))


def dumps_in(folder: Path) -> list[Path]:
    named = [path for path in folder.rglob("*") if _RANK_IN_NAME.search(path.name) and _USUAL_NAME.search(path.name)]
    return sorted(filter(is_dump, named))


def read_dump(path: Path) -> Dump:
    """Read one rank's dump. Only its name tells the rank."""
    if path.stat().st_size > LARGEST:
        raise UnreadableLog(f"{path} is no log, and too large for a flight-recorder dump (over {size(LARGEST)}).")
    rank = _RANK_IN_NAME.search(path.name)
    if not rank:
        raise UnreadableLog(f"{path} is no log. If it is a flight-recorder dump, its name must end in its rank.")
    data = path.read_bytes()
    try:
        content = json.loads(data) if data.startswith(b"{") else _PlainData(io.BytesIO(data)).load()
        return _as_dump(content, str(path), int(rank[1]))
    except (pickle.UnpicklingError, EOFError) as error:
        raise UnreadableLog(f"{path} is no whole flight-recorder dump: {error}.") from None
    except Exception:  # a damaged pickle, or one of something else, fails in any way
        raise UnreadableLog(f"{path} is no flight-recorder dump of torch 2.4 or later.") from None


def _as_dump(content: Any, file: str, rank: int) -> Dump:
    members = {}
    for name, group in content["pg_config"].items():
        members[_text(name)] = [int(member) for member in json.loads(group["ranks"])]
    last_started = {}
    for group_id, status in content.get("pg_status", {}).items():
        last_started[_text(group_id)] = int(status["last_enqueued_collective"])
    calls = [_as_call(entry) for entry in content.get("entries", ())]
    return Dump(file=file, rank=rank, calls=calls, members=members, last_started=last_started)


def _as_call(entry: Any) -> RecordedCollective:
    group, description = entry["process_group"]
    shapes = ["x".join(map(_text, sizes)) for sizes in entry["input_sizes"]]
    return RecordedCollective(
        group=_text(group),
        group_id=_text(entry["pg_id"]),
        description=_text(description),
        number=int(entry["collective_seq_id"]),
        operation=_text(entry["profiling_name"]).rpartition(":")[2],
        shapes=" ".join([*shapes, *map(_text, entry.get("input_dtypes", ()))]),
        started=int(entry["time_created_ns"]),
        is_p2p=bool(entry["is_p2p"]),
        completed=entry["state"] == "completed",
    )


def _text(value: object) -> str:
    if not isinstance(value, str | int):
        raise TypeError("neither text nor a number")
    return str(value)
