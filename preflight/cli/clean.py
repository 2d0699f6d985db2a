"""preflight clean"""

import os
import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from preflight.clean import segments
from preflight.clean.ending import end
from preflight.cli.console import complain, emit
from preflight.cli.exits import Exit
from preflight.cli.options import Call, command
from preflight.core.plugins import Unavailable
from preflight.core.text import count, listing, size
from preflight.facts.gpus import Gpus
from preflight.facts.processes import Leftover, Processes
from preflight.report.layout import wrap
from preflight.system import proc

DRIVER_TIME = 2.0  # seconds for the driver to take back what an ended process held


@command(words=False, only=("never_stale", "timeout"))
def app(
    call: Call,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be ended or removed.")] = False,
    all_users: Annotated[
        bool, typer.Option("--all-users", help="End other users' leftovers too (needs root).")
    ] = False,
) -> int:
    """End the ranks that earlier runs left behind, after asking.

    It also offers your own unused nccl-* and torch_* files in /dev/shm.
    Exits with 0 if nothing is left, and 1 if something is.
    """
    consent = False if dry_run else yes or None
    try:
        remaining = _clean_processes(call, consent, all_users)
    except Unavailable as reason:
        complain(reason.reason)
        return Exit.NOT_READY
    remaining += _clean_files(consent)
    return Exit.NOT_READY if remaining else Exit.OK


def _say(text: str, indent: str = "") -> None:
    emit("\n".join(wrap(text, indent, indent + "  ")) + "\n")


def _agrees(question: str, consent: bool | None) -> bool:
    if consent is not None:
        return consent
    if not os.isatty(0):
        _say("There is no terminal to ask on, so they are left. To go ahead, add --yes.")
        return False
    emit(f"{question} [y/N] ", error=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _clean_processes(call: Call, consent: bool | None, all_users: bool) -> int:
    """Returns how many remain."""
    found = call.prepare().engine.get(Processes)
    if found.hidden:
        _say(f"{count(found.hidden, 'process')} of other users may be leftovers, but only root can tell.")
    if found.spared:
        _say("Left alone:")
    for spared in found.spared:
        _say(spared.process.describe(), "  ")
        _say(spared.reason, "    ")
    if not found.leftovers:
        _say("No leftover ranks.")
        return 0
    gpus = _read_gpus(call)
    ours = [each for each in found.leftovers if all_users or each.process.mine]
    if theirs := [each for each in found.leftovers if each not in ours]:
        _list("Other users' leftovers, for sudo preflight clean --all-users:", theirs, gpus)
    if ours:
        _list("Left by earlier runs:", ours, gpus)
    if not ours or not _agrees(f"End {count(len(ours), 'process')}?", consent):
        return len(found.leftovers)
    # While the question was open, a suspended job may have been resumed.
    still = {(each.process.pid, each.process.started) for each in call.prepare().engine.get(Processes).leftovers}
    ours = [each for each in ours if (each.process.pid, each.process.started) in still]
    survivors = end([each.process for each in ours])
    _say(f"Ended {count(len(ours) - len(survivors), 'process')}.")
    for process in survivors:
        why = "it is stuck in the kernel" if process.mine or os.geteuid() == 0 else "that needs root"
        _say(f"pid {process.pid} could not be ended: {why}.")
    _confirm_ports(ours)
    _confirm_gpus(call, ours, gpus)
    return len(survivors) + len(theirs)


def _read_gpus(call: Call) -> Gpus:
    try:
        return call.prepare().engine.get(Gpus)
    except Unavailable:
        return Gpus()


def _held(leftovers: Sequence[Leftover], gpus: Gpus) -> dict[int, int]:
    """Bytes, by GPU. In a container NVML may give the host's pids, so the process must have a GPU open too."""
    return gpus.held_by({each.process.pid for each in leftovers if each.process.gpu_open})


def _list(heading: str, leftovers: Sequence[Leftover], gpus: Gpus) -> None:
    _say(heading)
    for each in leftovers:
        holds = [f"{size(amount)} on GPU {index}" for index, amount in _held([each], gpus).items()]
        holds += [f"{size(each.process.resident)} of RAM", *(f"port {port}" for port in each.ports)]
        _say(each.process.describe(), "  ")
        _say(f"{'suspended ' if each.suspended else ''}{each.kind}, holding {listing(holds)}", "    ")


def _confirm_ports(ended: Sequence[Leftover]) -> None:
    ports = {port for each in ended for port in each.ports}
    taken = ports & {socket.port for socket in proc.sockets()}
    for numbers, state in ((ports - taken, "free"), (taken, "still taken")):
        if numbers:
            _say(f"Port{'s' if len(numbers) > 1 else ''} {listing(sorted(numbers))}: {state}.")


def _confirm_gpus(call: Call, ended: Sequence[Leftover], before: Gpus) -> None:
    if not before.devices or not any(each.process.gpu_open for each in ended):
        return
    until = time.monotonic() + DRIVER_TIME
    while (held := _held(ended, after := _read_gpus(call))) and time.monotonic() < until:
        time.sleep(DRIVER_TIME / 4)
    involved = _held(ended, before)
    for gpu in after.devices:
        if gpu.free is not None and gpu.total and (gpu.index in involved or not involved):
            late = f"; the driver has not yet taken back {size(held[gpu.index])}" if gpu.index in held else ""
            _say(f"GPU {gpu.index}: {size(gpu.free)} of {size(gpu.total)} free{late}.")


def _clean_files(consent: bool | None) -> int:
    """Returns how many remain."""
    unused = segments.unused()
    files = [each for each in unused if not each.maker_unseen]
    if doubtful := [each for each in unused if each.maker_unseen]:
        total = size(sum(each.size for each in doubtful))
        _say(f"Left alone in {segments.FOLDER}, since a job in another container may own them, {total} in all:")
        _say(listing(each.path.name for each in doubtful), "  ")
    if not files:
        return 0
    _say(f"Unused files of yours in {segments.FOLDER}, {size(sum(each.size for each in files))} in all:")
    _say(listing(each.path.name for each in files), "  ")
    if not _agrees(f"Remove {count(len(files), 'file')}?", consent):
        return len(files)
    removed = segments.remove(files)
    _say(f"Removed {count(removed, 'file')}.")
    return len(files) - removed
