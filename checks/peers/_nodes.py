"""For `peers`: groups of nodes, and their names."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from preflight.core.text import listing
from preflight.facts.peers import Node

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def names(nodes: Iterable[Node], most: int = 3) -> str:
    return listing((node.name for node in nodes), most)
