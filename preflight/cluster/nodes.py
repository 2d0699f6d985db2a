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
TERM = re.compile(r"(?:[^\s,!&^\[]|\[[^\[\]]*\])+")  # what stands between a node set's operators
BRACKETS = re.compile(r"\[([^\[\]]*)\]")
RANGE = re.compile(r"(\d{1,18})\d*(?:\s*-\s*\+?(\d{1,18})\d*)?")
MPICH_SLOTS = re.compile(r"^([^:]+):\d+$")


class BadNodes(Exception):
    """A list of nodes that can't be used."""


def expand(pattern: str) -> list[str]:
    """Return the names in a node set such as "gpu[01-64],head" or ClusterShell's "@group"."""
    shown = quote(shorten(pattern, 60))
    if len(pattern) > NODE_LIMIT or _count_at_most(pattern) > NODE_LIMIT:
        raise BadNodes(f"{shown} is over the limit of {NODE_LIMIT:,} nodes")
    try:
        names = list(NodeSet(",".join(pattern.replace(",", " ").split())))
    except (NodeSetException, GroupResolverError, GroupSourceError, ValueError) as error:
        raise BadNodes(f"{shown} is not a node set such as 'gpu[01-64]': {shorten(str(error), 100)}") from None
    for name in names:
        if not NAME.fullmatch(name):
            raise BadNodes(f"{quote(shorten(name, 60))} is not a host name")
    return names


def _count_at_most(pattern: str) -> int:
    """Count the names that the ranges can stand for, before any is built."""
    total = 0
    for term in TERM.findall(pattern):
        total += math.prod(_count_numbers(ranges) for ranges in BRACKETS.findall(term))
    return total


def _count_numbers(ranges: str) -> int:
    """Count the numbers in ranges such as "01-03,07"."""
    total = 0
    for first, last in RANGE.findall(ranges):
        total += max(int(last or first) - int(first), 0) + 1
    return total


def read_hostfile(path: Path) -> list[str]:
    """Return the nodes that the lines begin with, in order, as in "gpu01 slots=8", "gpu01:8" or "gpu[01-04]"."""
    try:
        text = read_text(path, encoding="utf-8-sig")
    except BadFile as error:
        raise BadNodes(f"{path} {error}") from None
    names: dict[str, None] = {}
    for number, line in enumerate(text.split("\n"), 1):
        fields = line.partition("#")[0].split()
        if not fields:
            continue
        pattern = MPICH_SLOTS.sub(r"\1", fields[0])
        try:
            names |= dict.fromkeys(expand(pattern))
        except BadNodes as error:
            raise BadNodes(f"{path}, line {number}: {error}") from None
        if len(names) > NODE_LIMIT:
            raise BadNodes(f"{path} is over the limit of {NODE_LIMIT:,} nodes")
    return list(names)


def fold(names: Iterable[str]) -> str:
    """Write names as in "gpu[01-03,07]", which Slurm's --exclude reads. What is no host name is listed as it is."""
    hosts = []
    parts = []
    for name in names:
        if NAME.fullmatch(name):
            hosts.append(name)
        elif name:
            parts.append(name)
    if hosts:
        node_set = NodeSet.fromlist(hosts)
        node_set.fold_axis = [-1]  # Slurm folds only the last number
        parts.insert(0, str(node_set))
    return ",".join(parts)
