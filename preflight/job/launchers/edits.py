"""Spells a change of the ranks, nodes, port, devices or addresses for a job's launcher, and makes it in a command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from preflight.core.text import listing, quote
from preflight.facts.command import Command
from preflight.facts.job import Job, LauncherOption

SETTINGS = (
    "nproc_per_node",
    "nnodes",
    "master_port",
    "master_addr",
    "local_addr",
    "is_host",
    "devices",
    "omit_local_rank",
)


@dataclass(frozen=True)
class LauncherArgument:
    """One flag or variable of a launcher, with its value."""

    option: LauncherOption
    value: str  # whole, with the option's prefix and suffix
    replaces: tuple[str, ...] = ()  # the flags to take out

    @property
    def name(self) -> str:
        return self.option.name

    @property
    def is_variable(self) -> bool:
        return self.option.is_variable

    @property
    def line(self) -> str:
        """The text to paste."""
        if self.is_variable:
            return f"{self.name}={quote(self.value)} ..."
        if self.option.switch:
            flag = self.name
        elif self.option.joined or self.option.is_override:
            flag = f"{self.name}={quote(self.value)}"
        else:
            flag = f"{self.name} {quote(self.value)}"
        line = " ".join([*self.option.needs, flag])
        if self.replaces:
            line += f"  # in place of {listing(self.replaces)}"
        return line


def spell(job: Job, settings: Mapping[str, object]) -> list[LauncherArgument]:
    """The launcher's arguments for these settings. Those that it has no way to take are left out.

    `nproc_per_node` is always the number on one node. `devices` is text such as "0,1", or a sequence of indices.
    """
    wanted = dict(settings)
    if job.launcher.counts_all_nodes and wanted.keys() & {"nproc_per_node", "nnodes"}:
        ranks = wanted.get("nproc_per_node", job.nproc_per_node)
        nodes = wanted.get("nnodes", job.nnodes)
        if isinstance(ranks, int) and isinstance(nodes, int):
            wanted["nproc_per_node"] = ranks * nodes

    arguments = []
    for setting, value in wanted.items():
        option = job.launcher.options.get(setting)
        if option is None:
            continue
        replaces = option.replaces
        if value == 1:
            replaces += option.replaces_when_one
        arguments.append(LauncherArgument(option, option.prefix + _text(value) + option.suffix, replaces))
    return arguments


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value)


def apply(command: Command, job: Job, arguments: Sequence[LauncherArgument]) -> tuple[str, ...] | None:
    """The command with these arguments in place of any earlier ones. None where a flag's place is not known."""
    variables = {argument.name: argument.value for argument in arguments if argument.is_variable}
    overrides = [argument for argument in arguments if argument.option.is_override]
    flags = [argument for argument in arguments if not argument.is_variable and argument not in overrides]
    inner = list(command.inner)
    if flags:
        if job.after_flags is None:
            return None
        end = len(inner) - job.after_flags
        inner = [*_with_flags(inner[:end], flags), *inner[end:]]
    inner += [f"{argument.name}={argument.value}" for argument in overrides]
    return (*with_variables(command.words[: command.start], variables), *inner)


def with_variables(wrappers: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """The words before a launcher, with these variables in place of any earlier assignment to them."""
    assignments = [f"{name}={value}" for name, value in variables.items()]
    earlier = tuple(f"{name}=" for name in variables)
    return [*assignments, *(word for word in wrappers if not word.startswith(earlier))]


def _with_flags(argv: list[str], flags: Sequence[LauncherArgument]) -> list[str]:
    """Add flags to a launcher's own. They go last, where they also beat an abbreviation of the same flag."""
    for flag in flags:
        for name in (flag.name, *flag.replaces):
            argv = _without(argv, name)
    added: list[str] = []
    for flag in flags:
        added += [word for word in flag.option.needs if word not in added]
        if flag.option.switch:
            added.append(flag.name)
        else:
            added.append(f"{flag.name}={flag.value}")
    if argv[-1] == "-m":  # it reads best next to the module's name
        return [*argv[:-1], *added, "-m"]
    return [*argv, *added]


def _without(argv: list[str], flag: str) -> list[str]:
    """Take a flag and its value out, whether it is written with hyphens or with underscores."""
    kept = []
    value_may_follow = False
    for word in argv:
        name, equals, _ = word.partition("=")
        is_its_value = value_may_follow and not word.startswith("-")
        is_the_flag = name.replace("_", "-") == flag.replace("_", "-")
        value_may_follow = is_the_flag and not equals
        if not is_the_flag and not is_its_value:
            kept.append(word)
    return kept
