"""Lists of nodes as people write them, and as we print them."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.NodeUtils import GroupResolverError, GroupSourceError

from preflight.core.text import quote, shorten
from preflight.system.files import BadFile, read_text

NODE_LIMIT = 100_000
NAME = re.compile(r"\w[\w.:@-]{0,252}", re.ASCII)  # nothing that a shell or ssh could take for more than a name


class BadNodes(Exception):
    """A list of nodes that can't be used."""


def expand(pattern: str) -> list[str]:
    """The names in a node set such as "gpu[01-64],head" or ClusterShell's "@group"."""
    shown = quote(shorten(pattern, 60))
    if len(pattern) > NODE_LIMIT or _most(pattern) > NODE_LIMIT:
        raise BadNodes(f"{shown} is over the limit of {NODE_LIMIT:,} nodes")
    try:
        names = list(NodeSet(",".join(pattern.replace(",", " ").split())))
    except (NodeSetException, GroupResolverError, GroupSourceError, ValueError) as error:
        raise BadNodes(f"{shown} is not a node set such as 'gpu[01-64]': {shorten(str(error), 100)}") from None
    for name in names:
        if not NAME.fullmatch(name):
            raise BadNodes(f"{quote(shorten(name, 60))} is not a host name")
    return names


def _most(pattern: str) -> int:
    """How many names the ranges stand for at most, counted before any is built."""

    def width(ranges: str) -> int:
        bounds = re.findall(r"(\d{1,18})\d*(?:\s*-\s*\+?(\d{1,18})\d*)?", ranges)
        return sum(max(int(last or first) - int(first), 0) + 1 for first, last in bounds)

    terms = re.findall(r"(?:[^\s,!&^\[]|\[[^\[\]]*\])+", pattern)
    return sum(math.prod(map(width, re.findall(r"\[([^\[\]]*)\]", term))) for term in terms)


def read_hostfile(path: Path) -> list[str]:
    """The first word of each line, in order, as in "gpu01 slots=8", MPICH's "gpu01:8" or "gpu[01-04]"."""
    names: dict[str, None] = {}
    try:
        lines = read_text(path).removeprefix("\ufeff").split("\n")
    except BadFile as error:
        raise BadNodes(f"{path} {error}") from None
    for number, line in enumerate(lines, 1):
        for word in line.partition("#")[0].split()[:1]:
            try:
                names |= dict.fromkeys(expand(re.sub(r"^([^:]+):\d+$", r"\1", word)))
            except BadNodes as error:
                raise BadNodes(f"{path}, line {number}: {error}") from None
        if len(names) > NODE_LIMIT:
            raise BadNodes(f"{path} is over the limit of {NODE_LIMIT:,} nodes")
    return list(names)


def fold(names: Iterable[str]) -> str:
    """As in "gpu[01-03,07]", which Slurm's --exclude reads. What is no host name is listed as it is."""
    names = list(names)
    hosts = NodeSet.fromlist([name for name in names if NAME.fullmatch(name)])
    hosts.fold_axis = [-1]  # Slurm folds only the last number
    return ",".join(filter(None, [str(hosts), *(name for name in names if not NAME.fullmatch(name))]))
