"""The files that the deepspeed command reads: its hostfile and .deepspeed_env [launcher/runner.py, 0.9 to 0.20]."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import quote, shorten
from preflight.facts.request import Environ
from preflight.job.context import Refused
from preflight.system.files import BadFile, read_text

MOST_SLOTS = 4096  # of one host
MOST_RANKS = 1_000_000  # of all
HOSTFILE_FORM = "Each line names one host:\n  HOST slots=8"
Slots = dict[str, list[int]]  # each host's devices; a list is empty where they are not known


class Exported(NamedTuple):
    """A variable that deepspeed hands to the other nodes."""

    value: str
    file: str


def read_hostfile(name: str, environ: Environ) -> Slots:
    """The hosts and their slots. Empty where there is no such file, which deepspeed allows."""
    path = environ.path(name)
    if not os.path.isfile(path):
        return {}
    try:
        text = read_text(path)
        if text.startswith("\ufeff"):
            raise BadFile("begins with a byte-order mark, which deepspeed takes for part of the first line")
    except BadFile as error:
        raise Refused(f"{name} {error}", fix=f"Save it as plain UTF-8. {HOSTFILE_FORM}") from None

    hosts: Slots = {}
    total = 0
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        found = re.match(r"(\S+)\s+slots=(\d{1,9})", line)
        if not found:
            raise Refused(f"{name}, line {number}: deepspeed can't read {shorten(line, 40)!r}", fix=HOSTFILE_FORM)
        host, slots = found[1], min(int(found[2]), MOST_SLOTS)
        if host in hosts:
            raise Refused(f"{name}, line {number}: {host} is listed twice", fix=HOSTFILE_FORM)
        hosts[host] = list(range(slots))
        total += slots
        if total > MOST_RANKS:
            raise Unavailable(f"{name} is over the limit of {MOST_RANKS:,} slots, so it is left unread")
    if not hosts:
        raise Refused(f"{name} lists no host", fix=HOSTFILE_FORM)
    return hosts


def read_exported(environ: Environ) -> dict[str, Exported]:
    """The variables of the home folder's file, and over them those of the working folder's."""
    variables = {}
    name = environ.variables.get("DS_ENV_FILE", ".deepspeed_env")
    for path in (environ.home / name, environ.cwd / name):
        for number, line in enumerate(_lines(path), 1):
            key, equals, value = line.partition("=")
            if not equals:
                raise Refused(
                    f"{name}, line {number}, has no '='",
                    cause="The launcher crashes on such a line, even a blank one or a comment.",
                    fix=f"Delete those lines:\n  sed -i '/=/!d' {quote(path)}",
                )
            variables[key.strip()] = Exported(value.strip().strip("'\""), str(path))
    return variables


def _lines(path: Path) -> list[str]:
    if not os.path.isfile(path) or not os.path.getsize(path):
        return []
    try:
        return read_text(path).removesuffix("\n").split("\n")
    except BadFile as error:
        raise Refused(f"{path} {error}", fix="Save it as UTF-8, with NAME=value on each line.") from None
