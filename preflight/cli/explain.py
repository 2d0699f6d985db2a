"""preflight explain"""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from preflight.cli.exits import Exit
from preflight.cli.options import Call, command
from preflight.core.redaction import secrets_in
from preflight.core.text import MiB, printable
from preflight.explain import Explanation, Log, explain
from preflight.explain.dumps import dumps_in, is_dump, read_dump
from preflight.explain.hangs import with_dumps
from preflight.explain.sources import UnreadableLog, logs_in, read_file, read_stream
from preflight.report.explanation import render
from preflight.settings import Misuse

STANDARD_INPUT = Path("-")
WORTH_A_BAR = 64 * MiB


@command(only=("format", "output"))
def app(
    call: Call,
    names: Annotated[
        list[Path],
        typer.Argument(
            metavar="LOG...", help="Logs or flight-recorder dumps, a folder of them, or - for standard input."
        ),
    ],
) -> int:
    """Name the cause of a crash from its logs.

    Exits with 0 if it found the cause, 1 if the logs do not show one, and 2 for misuse.

    \b
    Examples:
      preflight explain slurm-4121.out
      preflight explain node*.log.gz --format json
      kubectl logs trainer-0 | preflight explain -
    """
    if call.typed.get("format", "table") not in ("table", "json"):
        raise Misuse(f"explain has no format {call.format}; use table or json.")
    try:
        explanation = _explain_files(_expand(names))
    except OSError as error:
        raise Misuse(f"{error.filename or 'the log'} can't be read: {error.strerror}.") from None
    except UnreadableLog as error:
        raise Misuse(str(error)) from None
    if call.format == "json":
        call.emit(json.dumps(explanation.as_json(), indent=2) + "\n")
    else:
        call.emit(render(explanation))
    return Exit.OK if explanation.found else Exit.NOT_READY


def _expand(names: Sequence[Path]) -> list[Path]:
    """Replace each folder by the logs and the dumps in it."""
    paths = []
    for name in dict.fromkeys(names):
        is_device = name.is_char_device() or name.is_block_device()
        if is_device and name.name not in ("stdin", "null"):
            raise Misuse(f"{name} is a device, not a log.")
        if name == STANDARD_INPUT or not name.is_dir():
            paths.append(name)
        elif logs := logs_in(name) + dumps_in(name):
            paths += logs
        else:
            raise Misuse(
                f"{name} holds no logs. torchrun writes them to its --log-dir only with --tee 3 or --redirects 3."
            )
    return paths


def _explain_files(paths: Sequence[Path]) -> Explanation:
    """Explain logs and dumps together. A rank that is killed may leave half a dump, so a bad one is only skipped."""
    logs, dumps, errors = [], [], []
    for path in paths:
        if path == STANDARD_INPUT or not is_dump(path):
            logs.append(path)
            continue
        try:
            dumps.append(read_dump(path))
        except UnreadableLog as error:
            errors.append(error)
    if errors and not logs and not dumps:
        raise errors[0]
    for skipped in errors:
        print(f"preflight: {printable(str(skipped))} It is left out.", file=sys.stderr)
    explanation = explain(_read(logs))
    if dumps:
        return with_dumps(explanation, dumps)
    return explanation


def _read(paths: Sequence[Path]) -> list[Log]:
    logs = []
    secrets = secrets_in(os.environ)
    with _progress(sum(map(_size, paths))) as advance:
        for path in paths:
            if path == STANDARD_INPUT:
                with open(0, "rb", closefd=False) as stream:
                    logs.append(read_stream(stream, Log("-", secrets=secrets), advance))
            else:
                logs.append(read_file(path, advance, secrets))
    return logs


def _size(path: Path) -> int:
    if path == STANDARD_INPUT:
        return os.fstat(0).st_size
    return path.stat().st_size


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """Show a bar on a terminal, once there is enough to read. A pipe's `total` is 0."""
    reads_a_pipe = total == 0 and not os.isatty(0)
    worth_a_bar = total >= WORTH_A_BAR or reads_a_pipe
    if not (worth_a_bar and os.isatty(2)):
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    columns = ("reading", BarColumn(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=total or None)
        yield lambda amount: progress.advance(task, amount)
