"""NCCL's grammar for NCCL_SOCKET_IFNAME and NCCL_IB_HCA [misc/utils.cc parseStringList, matchIfList]."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NameList:
    """An optional ^ (exclude), an optional = (exact, not a prefix), then names with an optional :port."""

    exclude: bool
    exact: bool
    entries: tuple[tuple[str, int | None], ...]

    @classmethod
    def parse(cls, text: str) -> "NameList":
        exclude, text = text.startswith("^"), text.removeprefix("^")
        exact, text = text.startswith("="), text.removeprefix("=")
        parts = [entry.split(":") for entry in text.split(",")]
        entries = ((name, int(rest[0]) if rest and rest[0].isdecimal() else None) for name, *rest in parts if name)
        return cls(exclude, exact, tuple(entries))

    def selects(self, name: str, port: int | None = None) -> bool:
        listed = not self.entries or any(
            (name == wanted if self.exact else name.startswith(wanted)) and (port is None or only in (None, port))
            for wanted, only in self.entries
        )
        return listed != self.exclude
