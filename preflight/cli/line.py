"""Reads our command line, once, before anything can go wrong.

This is the short path past typer, which takes about as long to load as a whole check. Typer is left with help,
completion, the wording of mistakes and a command's own options. The reader here never gives up, since how we end
after a mistake depends on flags of the same line, such as --fault node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from preflight.settings.table import SETTINGS, OptionSpec

TAKE_A_JOB = ("check", "run", "fit", "fleet")  # after the flags of these commands comes a launch command
_BY_FLAG = {setting.flag: setting for setting in SETTINGS.values()}


@dataclass(eq=False, repr=False)
class Invocation:
    """What could be read of one command line."""

    command: str  # empty if it names none of ours
    arguments: Sequence[str]  # all that follows the command
    flags: dict[str, Any] = field(default_factory=dict)  # the settings by name, as typed
    argv: Sequence[str] = ()  # the launch command; empty if it can't be told from our own options
    plain: bool = True  # it holds nothing else, so typer would read the same


def read_line(command: str, arguments: Sequence[str]) -> Invocation:
    """Split the arguments of a command into our settings and the launch command."""
    line = Invocation(command, arguments)
    rest = list(arguments)
    job_may_have_begun = False
    while rest:
        word = rest.pop(0)
        if word == "--":
            if not job_may_have_begun:
                line.argv = rest
            break
        if word.startswith("-"):
            _read_flag(word, rest, line)
        elif line.plain and command in TAKE_A_JOB:
            line.argv = [word, *rest]
            break
        else:
            line.plain = False
            job_may_have_begun = True
    return line


def _read_flag(word: str, rest: list[str], line: Invocation) -> None:
    """Put one flag into `line`, and take its value from `rest`."""
    flag, equals, value = word.partition("=")
    setting = _BY_FLAG.get(flag)
    if setting and setting.is_switch:
        if equals:
            line.plain = False
        else:
            line.flags[setting.name] = True
        return

    value_follows = not equals and bool(rest) and not rest[0].startswith("--")
    if value_follows:
        value = rest.pop(0)
    if setting and (equals or value_follows):
        _keep(setting, value, line)
    else:
        line.plain = False


def _keep(setting: OptionSpec, value: str, line: Invocation) -> None:
    if setting.is_list:
        line.flags.setdefault(setting.name, []).append(value)
    else:
        line.flags[setting.name] = value
