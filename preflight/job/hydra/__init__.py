"""Reads a Hydra application's command line and configs, without Hydra [1.1 to 1.3: _internal/config_loader_impl.py].

`tree` holds a config, `defaults` composes one from its files, `overrides` changes it, and `interpolation` expands it.
`tree` and `interpolation` serve OmegaConf alone as well.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from preflight.core.plugins import Unavailable
from preflight.core.text import closest, quote, shorten
from preflight.facts.command import Problem
from preflight.job.context import Refused
from preflight.job.hydra import interpolation, overrides, tree
from preflight.job.hydra.defaults import Composer
from preflight.job.hydra.repository import ConfigRepository
from preflight.job.hydra.tree import Section

VALUED_FLAGS = {
    **dict.fromkeys(("--config-path", "-cp"), "path"),
    **dict.fromkeys(("--config-name", "-cn"), "name"),
    **dict.fromkeys(("--config-dir", "-cd"), "dir"),
}
MULTIRUN = ("--multirun", "-m")
# With these it prints something, or runs an earlier job again.
OTHER_FLAGS = (
    *("--help", "-h", "--hydra-help", "--version", "--cfg", "-c", "--resolve", "--package", "-p", "--run", "-r"),
    *("--shell-completion", "-sc", "--info", "-i", "--experimental-rerun"),
)


class Application(NamedTuple):
    """What @hydra.main is given, and the folder of the file that it stands in."""

    folder: Path
    config_path: str | None
    config_name: str | None


class Composed(NamedTuple):
    config: Section  # expanded, with each value spelt as an override
    problems: tuple[Problem, ...] = ()
    changes_folder: bool | None = None  # hydra.job.chdir, where it is set


class CommandLine(NamedTuple):
    flags: dict[str, str]  # by the values of VALUED_FLAGS
    words: list[str]  # the overrides
    multirun: bool


def compose(
    application: Application, argv: Sequence[str], repository: ConfigRepository, variables: Mapping[Any, Any]
) -> Composed:
    """Give the config that the application gets, and what Hydra would refuse on the way."""
    try:
        line = _split(argv)
        config, problems = _compose(application, line, repository)
    except Refused as refusal:
        return Composed(Section(is_open=True), (refusal.problem,))
    except (Unavailable, RecursionError):
        return Composed(Section(is_open=True))
    changes_folder = tree.value_at(config, "hydra.job.chdir")
    config.pop("hydra", None)
    tree.spell_as_overrides(config)
    if not repository.is_complete:  # a key may then be the name of a group that was not seen
        problems = [problem._replace(certain=False) for problem in problems]
    return Composed(interpolation.expand(config, variables), tuple(problems), changes_folder)


def _split(argv: Sequence[str]) -> CommandLine:
    flags = {}
    words = []
    multirun = False
    rest = list(argv)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        if not word.startswith("-"):
            words.append(word)
        elif flag in MULTIRUN:
            multirun = True
        elif flag in VALUED_FLAGS and (equals or rest):
            flags[VALUED_FLAGS[flag]] = value if equals else rest.pop(0)
        elif _may_be_known(flag):
            raise Unavailable(f"Hydra's {flag} is not read")
        else:
            raise _unknown_flag(flag, [value] if equals else rest[:1])
    return CommandLine(flags, words, multirun)


def _may_be_known(flag: str) -> bool:
    """Whether argparse may take it: as it is, as an abbreviation, or as a short flag with its value attached."""
    is_abbreviation = any(known.startswith(flag) for known in (*VALUED_FLAGS, *MULTIRUN, *OTHER_FLAGS))
    return is_abbreviation or not flag.startswith("--")


def _unknown_flag(flag: str, following: list[str]) -> Refused:
    value = following[0] if following and not following[0].startswith("--") else "true"
    if close := closest(flag, VALUED_FLAGS, 0.8):
        instead = f"{close} {quote(value)}"
    else:
        instead = quote(f"{flag.removeprefix('--')}={value}")
    return Refused(
        f"Hydra has no flag {shorten(flag, 40)}",
        cause='It takes settings as key=value, and would exit at once with "unrecognized arguments".',
        fix=f"Write:\n  {instead}  # in place of {quote(flag)}",
    )


def _compose(
    application: Application, line: CommandLine, repository: ConfigRepository
) -> tuple[Section, list[Problem]]:
    path = line.flags.get("path", application.config_path)
    if path is not None:
        repository.add_place(path, application.folder)
    if "dir" in line.flags:
        repository.add_place(line.flags["dir"], repository.cwd)
    name = line.flags.get("name", application.config_name)
    if "path" in line.flags and not repository.folders and "://" not in line.flags["path"]:
        _refuse_folder(line.flags["path"], application.folder, repository.cwd)

    parsed = [overrides.parse(word, line.multirun) for word in line.words]
    primary = repository.load(name) if name else None
    if name and primary is None:
        raise repository.no_such_config(name, typed="name" in line.flags)
    places = tree.value_at(primary.content, "hydra.searchpath") if primary else None
    for override in parsed:
        if override.key == "hydra.searchpath":
            places = override.value
    if isinstance(places, list):
        for place in places:
            repository.add_place(str(place), repository.cwd)
    elif places:
        repository.is_complete = False

    parsed = [each for each in parsed if not each.key.startswith("hydra/")]
    of_groups = [each for each in parsed if repository.has_group(each.key) and not isinstance(each.value, dict)]
    composer = Composer(repository, of_groups)
    config = composer.compose(name)
    problems = []
    for override in parsed:
        if override not in of_groups and (problem := overrides.apply(override, config)):
            problems.append(problem)
    return config, problems


def _refuse_folder(path: str, script_folder: Path, cwd: Path) -> None:
    fix = "Give its absolute path."
    if os.path.isdir(cwd / path):
        fix = f"Give its absolute path:\n  --config-path {quote(os.path.normpath(cwd / path))}"
    raise Refused(
        f"Hydra has no config folder {shorten(path, 40)}",
        cause=f"--config-path counts from the script's folder, {script_folder}.",
        fix=fix,
    )
