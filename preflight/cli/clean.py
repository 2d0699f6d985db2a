"""preflight clean"""

import enum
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


class Consent(enum.Enum):
    ASK = enum.auto()
    GIVEN = enum.auto()
    REFUSED = enum.auto()


@command(only=("never_stale", "timeout"))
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
    consent = Consent.ASK
    if dry_run:
        consent = Consent.REFUSED
    elif yes:
        consent = Consent.GIVEN
    try:
        remaining = _clean_processes(call, consent, all_users)
    except Unavailable as reason:
        complain(reason.reason)
        return Exit.NOT_READY
    remaining += _clean_files(consent)
    return Exit.NOT_READY if remaining else Exit.OK


def _say(text: str, indent: str = "") -> None:
    emit("\n".join(wrap(text, indent, indent + "  ")) + "\n")


def _agrees(question: str, consent: Consent) -> bool:
    if consent is not Consent.ASK:
        return consent is Consent.GIVEN
    if not os.isatty(0):
        _say("There is no terminal to ask on, so they are left. To go ahead, add --yes.")
        return False
    emit(f"{question} [y/N] ", error=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _clean_processes(call: Call, consent: Consent, all_users: bool) -> int:
    """List the leftover processes, and end them if that is agreed. Returns how many remain."""
    found = _read_processes(call)
    _list_doubtful(found)
    if not found.leftovers:
        _say("No leftover ranks.")
        return 0
    gpus = _read_gpus(call)
    ours = [each for each in found.leftovers if all_users or each.process.mine]
    theirs = [each for each in found.leftovers if each not in ours]
    if theirs:
        _list("Other users' leftovers, for sudo preflight clean --all-users:", theirs, gpus)
    if ours:
        _list("Left by earlier runs:", ours, gpus)
    if not ours or not _agrees(f"End {count(len(ours), 'process')}?", consent):
        return len(found.leftovers)

    # While the question was open, a suspended job may have been resumed.
    still_left = {(each.process.pid, each.process.started) for each in _read_processes(call).leftovers}
    ours = [each for each in ours if (each.process.pid, each.process.started) in still_left]
    survivors = end([each.process for each in ours])
    _say(f"Ended {count(len(ours) - len(survivors), 'process')}.")
    for process in survivors:
        may_signal = process.mine or os.geteuid() == 0
        why = "it is stuck in the kernel" if may_signal else "that needs root"
        _say(f"pid {process.pid} could not be ended: {why}.")
    _confirm_ports(ours)
    _confirm_gpus(call, ours, gpus)
    return len(survivors) + len(theirs)


def _list_doubtful(found: Processes) -> None:
    if found.hidden:
        _say(f"{count(found.hidden, 'process')} of other users may be leftovers, but only root can tell.")
    if found.spared:
        _say("Left alone:")
    for spared in found.spared:
        _say(spared.process.describe(), "  ")
        _say(spared.reason, "    ")


def _read_processes(call: Call) -> Processes:
    return call.prepare().engine.get(Processes)


def _read_gpus(call: Call) -> Gpus:
    try:
        return call.prepare().engine.get(Gpus)
    except Unavailable:
        return Gpus()


def _held(leftovers: Sequence[Leftover], gpus: Gpus) -> dict[int, int]:
    """Sum what they hold on each GPU. In a container NVML may give the host's pids, so they must have one open."""
    return gpus.held_by({each.process.pid for each in leftovers if each.process.gpu_open})


def _list(heading: str, leftovers: Sequence[Leftover], gpus: Gpus) -> None:
    _say(heading)
    for each in leftovers:
        holds = [f"{size(amount)} on GPU {index}" for index, amount in _held([each], gpus).items()]
        holds += [f"{size(each.process.resident)} of RAM", *(f"port {port}" for port in each.ports)]
        _say(each.process.describe(), "  ")
        kind = f"suspended {each.kind}" if each.suspended else each.kind
        _say(f"{kind}, holding {listing(holds)}", "    ")


def _confirm_ports(ended: Sequence[Leftover]) -> None:
    ports = {port for each in ended for port in each.ports}
    taken = ports & {socket.port for socket in proc.sockets()}
    for numbers, state in ((ports - taken, "free"), (taken, "still taken")):
        if numbers:
            noun = "Ports" if len(numbers) > 1 else "Port"
            _say(f"{noun} {listing(sorted(numbers))}: {state}.")


def _confirm_gpus(call: Call, ended: Sequence[Leftover], before: Gpus) -> None:
    """Say what is now free on the GPUs that the ended processes held, or on all if that is not known."""
    if not before.devices or not any(each.process.gpu_open for each in ended):
        return
    until = time.monotonic() + DRIVER_TIME
    after = _read_gpus(call)
    while _held(ended, after) and time.monotonic() < until:
        time.sleep(DRIVER_TIME / 4)
        after = _read_gpus(call)

    still_held = _held(ended, after)
    involved = _held(ended, before)
    for gpu in after.devices:
        if gpu.free is None or not gpu.total:
            continue
        if involved and gpu.index not in involved:
            continue
        line = f"GPU {gpu.index}: {size(gpu.free)} of {size(gpu.total)} free"
        if gpu.index in still_held:
            line += f"; the driver has not yet taken back {size(still_held[gpu.index])}"
        _say(f"{line}.")


def _clean_files(consent: Consent) -> int:
    """List our unused files in /dev/shm, and remove them if that is agreed. Returns how many remain."""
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
