"""Reads the #SBATCH lines of a batch script, as sbatch does."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from preflight.core.text import count, quote, shorten
from preflight.facts.command import Problem
from preflight.job.schedulers.slurm.options import GPU_OPTIONS, MEMORY_OPTIONS, Options, parse

MARK = "#SBATCH"
LOOKS_LIKE_ONE = re.compile(r"\s*#SBATCH\s+-")
VARIABLE = re.compile(r"\$(\{[^}]*\}?|\(|\w+)")
NUMERIC = ("nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "time", "array", *MEMORY_OPTIONS, *GPU_OPTIONS)
PATHS = ("output", "error", "chdir")
FREE_TEXT = ("comment", "wrap")


class Directives(NamedTuple):
    """The top of a batch script."""

    options: Options
    problems: list[Problem]
    several_jobs: bool = False  # a heterogeneous job, of which we read only the first part


def read_directives(name: str, text: str) -> Directives:
    """Read the options that stand above the script's first command."""
    lines = text.split("\n")
    options: Options = {}
    problems: list[Problem] = []
    first_command = _first_command(lines)
    for number, line in enumerate(lines[:first_command], start=1):
        if not line.startswith(MARK):
            continue
        words = _words(line)
        if words[:1] in (["hetjob"], ["packjob"]):
            return Directives(options, problems, several_jobs=True)
        parsed = parse(words, "directive", number)
        options |= parsed.options
        if parsed.rest and parsed.sure:
            problems.append(_stray_word(name, number, parsed.rest[0]))
    problems += _ignored(name, lines, first_command)
    return Directives(options, problems)


def _first_command(lines: list[str]) -> int:
    for index, line in enumerate(lines):
        if line.strip() and not line.lstrip().startswith("#"):
            return index
    return len(lines)


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line.removeprefix(MARK), comments=True)
    except ValueError:  # sbatch has its own words for an open quote
        return []


def _stray_word(name: str, number: int, word: str) -> Problem:
    return Problem(
        summary=f"the #SBATCH at line {number} of {name} holds {shorten(word, 20)!r}, which is no option",
        cause='sbatch would refuse the script, as with "Invalid directive found in batch script".',
        fix="Write each option as --name=value, without spaces, and put a # before any remark.",
    )


def _ignored(name: str, lines: list[str], first_command: int) -> Iterator[Problem]:
    """Yield the directives that sbatch takes for comments."""
    indented, late = [], []
    for index, line in enumerate(lines):
        if index >= first_command and "<<" in line:  # what follows may be the text of another script
            break
        if not LOOKS_LIKE_ONE.match(line):
            continue
        if index > first_command:
            late.append(index + 1)
        elif not line.startswith(MARK):
            indented.append(index + 1)
    if late:
        yield Problem(
            summary=f"sbatch ignores {count(len(late), '#SBATCH line')} of {name}, from line {late[0]}",
            cause=f"It stops reading at the first command, in line {first_command + 1}, so the job gets defaults.",
            fix="Move these above that line:\n" + "\n".join(f"  {lines[number - 1].strip()}" for number in late[:8]),
            certain=False,
        )
    if indented:
        yield Problem(
            summary=f"sbatch ignores the indented #SBATCH at line {indented[0]} of {name}",
            cause="It reads only those that begin a line, so the job gets defaults.",
            fix=f"Remove the indent:\n  sed -i -E '1,{first_command}s/^\\s+#SBATCH/#SBATCH/' {quote(name)}",
            certain=False,
        )


def unexpanded(options: Options) -> Iterator[Problem]:
    """Yield the directives in force that hold what only a shell would expand."""
    for name, asked in options.items():
        if asked.origin != "directive" or name in FREE_TEXT:
            continue
        variable = VARIABLE.search(asked.value)
        if variable:
            literal = variable[0]
        elif name in PATHS and asked.value.startswith("~"):
            literal = "~"
        else:
            continue
        value = re.sub("^~", "$HOME", asked.value)
        fix = f'Write the value out, or give it on the command line:\n  sbatch --{name}="{value}" ...'
        if name in ("output", "error"):
            fix += "\nIn a log's name, %j is the job's id, %x its name and %u the user."
        yield Problem(
            summary=f"{shorten(literal, 30)} won't expand in the #SBATCH --{name} at line {asked.line}",
            cause="No shell reads a directive, so Slurm takes those very letters.",
            fix=fix,
            certain=name in NUMERIC,
        )
