"""YAML's safe loader, with limits on what a file may cost."""

from typing import Any

import yaml

from preflight.core.text import NUMBER_LIMIT

DEPTH_LIMIT = 100
VALUE_LIMIT = 100_000  # in one file, with its aliases expanded
LETTERS_PER_VALUE = 100  # an alias of a long text counts as several values


class OverLimit(Exception):
    """The text completes "FILE ..."."""


class BoundedLoader(yaml.SafeLoader):
    """Counts values while it parses, those that aliases stand for included, and so stops before any is built."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._total = 0
        self._open: list[tuple[str | None, int]] = []  # each collection's anchor, and the total at its start
        self._sizes: dict[str | None, int] = {}  # by anchor

    def get_event(self) -> Any:
        event = super().get_event()  # type: ignore[no-untyped-call]
        self._count(event)
        if self._total > VALUE_LIMIT or len(self._open) > DEPTH_LIMIT:
            raise OverLimit(f"is over the limit of {VALUE_LIMIT:,} values or {DEPTH_LIMIT} levels")
        return event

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
