"""Tells what a script has done to the files that a launch names, since its writes vanish with the sandbox."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence

CONFIGS = (".json", ".yaml", ".yml", ".toml", ".sbatch", ".slurm", ".sh")
LONGEST_CONFIG = 1 << 20
MOST_PATHS = 2000
LOCAL_DISKS = ("/tmp", "/local", "/raid", "/nvme", "/localscratch")
PATH_IN_CONFIG = re.compile(r"[\w./~+@-]+")
NAMES_AN_OUTPUT = re.compile(r"[-+]*([\w.-]*[_.-])?(out(put)?|log(s|ging)?|save|cache)([_.-]?(dir|path|file|folder))?")

# What is at a path.
ABSENT, EMPTY, OLD, NEW = "absent", "empty", "old", "new"


def state_of(path: str, since: int | None = None) -> str:
    """Say what is at a path. It is new if it changed after `since`, in nanoseconds."""
    try:
        status = os.stat(path)
        if os.path.isdir(path):
            with os.scandir(path) as entries:
                if next(entries, None) is None:
                    return EMPTY
    except (OSError, ValueError):
        return ABSENT
    if since is not None and status.st_ctime_ns >= since:
        return NEW
    return OLD


def survey(argv: Sequence[str], since: int) -> dict[str, str]:
    """Give the state of each path that the arguments, or the configs that they name, may mean."""
    states: dict[str, str] = {}
    pending = list(_values(argv))
    while pending and len(states) < MOST_PATHS:
        path, is_output = pending.pop(0)
        if path in states or path in (".", "/") or path.startswith(("/dev/", "/proc/")):
            continue
        states[path] = state_of(path, since)
        if is_output and states[path] != OLD:  # it need not be there, and so far holds only logs
            states[path] = EMPTY
        if _is_config(path):
            with open(path, errors="replace") as file:
                pending += _values(PATH_IN_CONFIG.findall(file.read()))
    return states


def _values(words: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Yield each word that may be a path, and whether it is where the job writes."""
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if not equals:
            name, value = before, word
        if value and not value.startswith("-"):
            yield value, bool(NAMES_AN_OUTPUT.fullmatch(name))


def _is_config(path: str) -> bool:
    if not path.endswith(CONFIGS) or not os.path.isfile(path):
        return False
    return os.access(path, os.R_OK) and os.path.getsize(path) <= LONGEST_CONFIG


def keep_configs(argv: Sequence[str], states: Mapping[str, str], folder: str) -> dict[str, str]:
    """Copy the new configs that the arguments name into `folder`. Returns each one's copy."""
    copies: dict[str, str] = {}
    for path, _ in _values(argv):
        if states.get(path) == NEW and _is_config(path):
            place = os.path.join(folder, str(len(copies)))
            os.makedirs(place)
            copies[path] = shutil.copy(path, place)
    return copies


def with_copies(argv: Sequence[str], copies: Mapping[str, str]) -> list[str]:
    """Name each config's copy in its place."""
    words = []
    for word in argv:
        name, equals, value = word.partition("=")
        if equals and value in copies:
            words.append(f"{name}={copies[value]}")
        else:
            words.append(copies.get(word, word))
    return words


def may_be_on_the_node(states: Mapping[str, str]) -> Iterator[str]:
    """Yield the missing paths that lead to a disk which only a compute node may have."""
    for path, state in states.items():
        if state == ABSENT and path.startswith("/"):
            top = "/" + path.split("/")[1]
            if top in LOCAL_DISKS or state_of(top) != OLD:
                yield path


def differing(states: Mapping[str, str], cwd: str) -> Iterator[str]:
    """Yield the paths at which the launch found something else than is there now."""
    for path, inside in states.items():
        outside = state_of(os.path.join(cwd, path))
        was_made = inside == NEW or (inside == OLD and outside == ABSENT)
        was_removed = inside in (ABSENT, EMPTY) and outside == OLD
        if was_made or was_removed:
            yield path
