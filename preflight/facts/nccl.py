"""NCCL: the library that the job will load, and its settings."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from preflight.knowledge.versions import release


class NcclLibrary(NamedTuple):
    version: tuple[int, ...]  # as in (2, 21, 5)
    path: Path | None = None  # None where it is linked into torch
    cuda: tuple[int, int] | None = None  # what it was built with
    preloaded: bool = False  # LD_PRELOAD names it


class NcclSearch(NamedTuple):
    """The outcome of looking for torch's NCCL. Unlike `NcclLibrary`, this is there when the file is missing."""

    library: NcclLibrary | None  # None where torch needs libnccl.so.2 and the loader would find none
    pin: tuple[str, str] | None = None  # the wheel that torch requires, and its version
    lacking: tuple[str, ...] = ()  # functions that torch needs and the library doesn't have
    from_conda: bool = False  # torch is a conda package, so no wheel gives it its NCCL

    @property
    def older_than_pin(self) -> bool:
        if self.library is None or self.pin is None:
            return False
        found = release(self.library.version)
        pinned = release(self.pin[1])
        return found is not None and pinned is not None and found < pinned


class NetLibraries(NamedTuple):
    """What NCCL would find of the libraries that it opens for a network."""

    lacks_plugin: bool = False  # NCCL_NET names a network that needs one, and there is none
    own_verbs: bool = False  # the job's environment brings a libibverbs


class NcclConf(NamedTuple):
    """This machine's nccl.conf files, in the order in which NCCL reads them."""

    entries: tuple[tuple[str, str, str], ...] = ()  # name, value and file
    ignored: tuple[tuple[str, str], ...] = ()  # names in lines that NCCL passes over, each with its file
    unread: str | None = None  # the one in $HOME, where NCCL looks in another home


class NcclSettings(NamedTuple):
    """The NCCL_* values that the ranks will see: the script's first, then the environment's, then nccl.conf's."""

    values: Mapping[str, str] = {}
    files: Mapping[str, str] = {}  # for a value that came from a file, which
    ignored: tuple[tuple[str, str], ...] = ()  # those of `NcclConf` that nothing else sets
    scripted: tuple[str, ...] = ()  # those that the script sets; one that it computes is not among `values`

    @property
    def plugin_network(self) -> str | None:
        """The network that NCCL_NET names, unless it is one of NCCL's own."""
        name = self.values.get("NCCL_NET", "")
        if name.lower() in ("", "ib", "socket"):
            return None
        return name

    def number(self, name: str) -> int | None:
        """Read a value as NCCL's strtoll does: "0x10" is 16, "4M" is 4 and "true" is 0. None if unset or empty."""
        text = self.values.get(name)
        if not text:
            return None
        found = re.match(r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]+)|(0[0-7]*)|([0-9]{1,19}))", text)
        if not found:
            return 0
        sign, hexadecimal, octal, decimal = found.groups()
        if hexadecimal:
            return int(sign + hexadecimal, 16)
        if octal:
            return int(sign + octal, 8)
        return int(sign + decimal)
