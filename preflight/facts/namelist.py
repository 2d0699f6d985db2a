"""NCCL's grammar for NCCL_SOCKET_IFNAME and NCCL_IB_HCA [misc/utils.cc parseStringList, matchIfList]."""

from typing import NamedTuple


class NameList(NamedTuple):
    """An optional ^ (exclude), an optional = (exact, not a prefix), then names with an optional :port."""

    exclude: bool
    exact: bool
    entries: tuple[tuple[str, int | None], ...]

    @classmethod
    def parse(cls, text: str) -> "NameList":
        exclude = text.startswith("^")
        text = text.removeprefix("^")
        exact = text.startswith("=")
        entries = []
        for entry in text.removeprefix("=").split(","):
            name, _, rest = entry.partition(":")
            port = rest.partition(":")[0]
            if name:
                entries.append((name, int(port) if port.isdecimal() else None))
        return cls(exclude, exact, tuple(entries))

    def selects(self, name: str, port: int | None = None) -> bool:
        """Whether NCCL would use this interface, or this port of this adapter."""
        return self._lists(name, port) != self.exclude

    def _lists(self, name: str, port: int | None) -> bool:
        if not self.entries:
            return True
        for listed_name, listed_port in self.entries:
            name_matches = name == listed_name if self.exact else name.startswith(listed_name)
            port_matches = port is None or listed_port in (None, port)
            if name_matches and port_matches:
                return True
        return False
