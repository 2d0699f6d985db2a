"""YAML's safe loader, with limits on what a file may cost."""

from typing import Any

import yaml

from preflight.core.text import NUMBER_LIMIT

DEPTH_LIMIT = 100
VALUE_LIMIT = 100_000  # in one file, with its aliases expanded
LETTERS_PER_VALUE = 100  # an alias of a long text counts as several values


class OverLimit(Exception):
    """The text completes "FILE ..."."""


class RepeatedKey(Exception):
    """The text completes "FILE ..."."""


class BoundedLoader(yaml.SafeLoader):
    """Counts values while it parses, those that aliases stand for included, and so stops before any is built."""

    def __init__(self, text: str, unique_keys: bool) -> None:
        super().__init__(text)
        self._unique_keys = unique_keys
        self._total = 0
        self._open: list[tuple[str | None, int]] = []  # each collection's anchor, and the total at its start
        self._sizes: dict[str | None, int] = {}  # by anchor

    def get_event(self) -> Any:
        event = super().get_event()  # type: ignore[no-untyped-call]
        self._count(event)
        if self._total > VALUE_LIMIT or len(self._open) > DEPTH_LIMIT:
            raise OverLimit(f"is over the limit of {VALUE_LIMIT:,} values or {DEPTH_LIMIT} levels")
        return event

    def construct_document(self, node: yaml.Node) -> Any:
        if self._unique_keys and isinstance(node, yaml.MappingNode):
            _refuse_repeats([key for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_document(node)

    def _count(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.AliasEvent):
            self._total += self._sizes.get(event.anchor, 1)
            return
        self._total += 1
        if isinstance(event, yaml.ScalarEvent):
            self._sizes[event.anchor] = 1 + len(event.value) // LETTERS_PER_VALUE
            is_number = not event.style and not event.value.strip("0123456789:._+-")
            if is_number and len(event.value) > NUMBER_LIMIT:
                raise OverLimit("holds too long a number, so it is left unread")
        elif isinstance(event, yaml.CollectionStartEvent):
            self._open.append((event.anchor, self._total))
            self._sizes[event.anchor] = VALUE_LIMIT  # an alias inside its own anchor is endless
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = self._open.pop()
            self._sizes[anchor] = self._total - start


def _refuse_repeats(keys: list[yaml.ScalarNode]) -> None:
    seen = set()
    for key in keys:
        if key.value in seen and key.value != "<<":
            raise RepeatedKey(f"sets {key.value} a second time on line {key.start_mark.line + 1}")
        seen.add(key.value)
