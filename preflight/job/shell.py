"""Flaws of a shell script that show without running it. Only bash itself parses the script."""

import re
import shutil
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.core.text import closest, quote
from preflight.facts.command import Problem
from preflight.system.child import run_child
from preflight.system.files import BadFile, read_bytes

SECONDS_TO_PARSE = 2.0
LONGEST_SCRIPT = 4 << 20  # Slurm's default limit
SHEBANG = re.compile(r"#!\s*(\S*/env\s+(-S\s*)?)?(\S*/)?(bash|sh)\b")
BROKEN_CONTINUATION = re.compile(r"\s*[^#\s][^#]*?(?<!\\)\\[ \t]+(#.*)?")
LAUNCHES = re.compile(r"(?m)^[^#\n]*\b(srun|torchrun|deepspeed|accelerate|python3?|exit|exec)\b")
CUT_SHORT = "The command ends there, without the arguments below it, and gets a blank one instead."
MOST_COMPARED = 2000  # file names, in looking for a mistyped one


class Unreadable(Exception):
    """The script can't be read, and so can't be run."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.summary)
        self.problem = problem


def read_script(name: str, path: Path) -> str:
    """Return a script's text, with its line ends as they are. Raises `Unreadable`."""
    try:
        return read_bytes(path, LONGEST_SCRIPT).decode(errors="replace")
    except Unavailable as error:
        raise Unreadable(Problem(summary=error.reason, fix="", certain=False)) from None
    except BadFile as error:
        flaw = str(error)
    fix = f"Change to its folder, or give its whole path:\n  find . -name {quote(path.name)}"
    if not path.exists() and path.parent.is_dir():
        beside = [each.name for each in islice(path.parent.glob("*"), MOST_COMPARED)]
        if similar := closest(path.name, beside):
            fix = f"A file with a similar name is there:\n  {quote(Path(name).with_name(similar))}"
    raise Unreadable(Problem(summary=f"the script {name} {flaw}", fix=fix, certain=not path.exists() or path.is_dir()))


def windows_line_ends(name: str, cause: str) -> Problem:
    return Problem(
        summary=f"{name} has Windows line ends (CRLF)",
        cause=cause,
        fix=f"Convert it:\n  sed -i 's/\\r$//' {quote(name)}",
    )


def is_for_bash(text: str) -> bool:
    """Whether a script's first line gives it to bash or sh."""
    return bool(SHEBANG.match(text))


def syntax_errors(name: str, text: str) -> Iterator[Problem]:
    """Yield what `bash -n` says of the script."""
    error = _first_error(text)
    if error is None:
        return
    line, message = error
    before = text.split("\n")[: line - 1]
    while before and before[-1].endswith("\\"):
        before.pop()
    beginning = "\n".join(before)
    may_work_until_then = bool(LAUNCHES.search(beginning)) and _first_error(beginning) is None
    yield Problem(
        summary=f"{name} has a syntax error at line {line}",
        cause=f'The shell would stop there with "{message}".',
        fix=f"Mend it until this is silent:\n  bash -n {quote(name)}",
        certain=not may_work_until_then,
    )


def _first_error(text: str) -> tuple[int, str] | None:
    import tempfile

    bash = shutil.which("bash") or "/bin/bash"
    try:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            # The script may turn extglob on, which a shell that runs nothing would miss.
            done = run_child([bash, "-O", "extglob", "-n", file.name], timeout=SECONDS_TO_PARSE, env={"LC_ALL": "C"})
    except (Unavailable, OSError):
        return None
    found = re.search(r": line ([0-9]+): (?!warning)(.*)", done.stderr)
    if done.returncode == 0 or not found:
        return None
    return int(found[1]), found[2]


def spaces_after_backslash(name: str, text: str) -> Iterator[Problem]:
    """Yield the first line that is meant to go on, and doesn't."""
    lines = text.split("\n")
    for number, (line, following) in enumerate(pairwise(lines), start=1):
        was_to_go_on = following.strip() and (following[0].isspace() or following.startswith("-"))
        if "\\" in line and was_to_go_on and BROKEN_CONTINUATION.fullmatch(line) and not _in_quotes(lines[:number]):
            yield Problem(
                summary=f"a space follows the backslash at line {number} of {name}",
                cause=CUT_SHORT,
                fix=f"End the line with its backslash:\n  sed -i -E '{number}s/\\\\\\s+(#.*)?$/\\\\/' {quote(name)}",
                certain=False,
            )
            return


def _in_quotes(lines: list[str]) -> bool:
    """Whether these lines end inside a string, where a backslash is only text."""
    error = _first_error("\n".join(lines))
    return error is not None and "looking for matching" in error[1]
