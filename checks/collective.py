"""Whether the ranks can really talk: the outcome of --live."""

from collections.abc import Iterator, Sequence
from typing import Any

from preflight.core.edits import Fix, Variable
from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count, listing, quote
from preflight.facts.job import Job
from preflight.facts.peers import Peers
from preflight.facts.rehearsal import STAGES, Attempt, Rank, Rehearsal, Remedy

STALLED = 3.0  # seconds without progress; below this the ranks merely ran out of time
HUNG = {"nccl": 20.0, "gloo": 10.0}  # from here on it is no slow start
SLOW_STAGES = ("start", "device")  # a healthy driver or file system can hold these up for longer than we wait
HUNG_PER_RANK = 0.1  # a larger group takes longer to set up
SLOW_TIMES = 2.0  # a slow rank takes this many times its like's median
SLOW_SECONDS = {"nccl": 0.02, "gloo": 0.25}  # and this much more: a busy CPU delays a healthy rank too
ECHOES = ("by peer", "remote process", "Broken pipe")  # errors that follow from another rank's
BACKEND_NAMES = {"nccl": "NCCL", "gloo": "gloo"}
LOGGING = {"nccl": Variable("NCCL_DEBUG", "INFO"), "gloo": Variable("TORCH_CPP_LOG_LEVEL", "INFO")}


@check("collective")
def collective(rehearsal: Rehearsal, peers: Peers | None, job: Job | None) -> Iterator[Finding]:
    """With --live: the ranks start, and an all-reduce and an all-gather give the right results."""
    first = rehearsal.attempts[0]
    busy = [rank for rank in first.ranks if _is_busy(rank.error)]
    if busy and not job:
        yield unknown(f"{_who(busy, rehearsal)} found the GPU in use", data=_data(rehearsal))
    elif first.passed:
        yield _success(rehearsal)
        yield from _slow_ranks(rehearsal)
    else:
        blocked = peers is not None and any(link.endpoint.needed for link in peers.broken)
        yield _failure(rehearsal, blocked)


def _success(rehearsal: Rehearsal) -> Finding:
    first = rehearsal.attempts[0]
    summary = count(rehearsal.world_size, f"{BACKEND_NAMES[rehearsal.backend]} rank")
    notes = []
    if rehearsal.spanned_nodes:
        summary += f" on {rehearsal.nodes} nodes"
    elif not rehearsal.whole_job:
        summary += " of this node"
        notes.append("The other nodes took no part: add --peers on every node.")
    if rehearsal.world_size > 1:
        summary += f", bus bandwidth {_speed(first)}"
    if rehearsal.backend == "gloo":
        notes.append("gloo ran on the CPU, which says nothing of NCCL.")
    data = _data(rehearsal) | {"bus_bandwidth": round(first.bus_bandwidth)}
    return passed(summary, notable=True, notes=tuple(notes), data=data)


def _slow_ranks(rehearsal: Rehearsal) -> Iterator[Finding]:
    slowdowns = _slowdowns(rehearsal.attempts[0].ranks, SLOW_SECONDS[rehearsal.backend])
    if not slowdowns:
        return
    fix = "Look for other work, heat or a power cap there."
    if rehearsal.backend == "nccl":
        fix = "Look for other work, heat or a power cap there:\n  nvidia-smi -q -d PIDS,PERFORMANCE,POWER"
    yield warned(
        f"{_who(list(slowdowns), rehearsal)}: {max(slowdowns.values()):.1f} times slower",
        cause="The same matrix products took that much longer than on the median rank, and every step waits for "
        "the slowest. Another process may be using the device, or it is throttled.",
        fix=fix,
        fault="environment",
        data={"slow_ranks": [rank.rank for rank in slowdowns]},
    )


def _slowdowns(ranks: Sequence[Rank], margin: float) -> dict[Rank, float]:
    """Return each slow rank, with how many times longer it took than the median of those with its kind of device."""
    by_device: dict[str, dict[Rank, float]] = {}
    for rank in ranks:
        if rank.work_seconds:
            by_device.setdefault(rank.device, {})[rank] = rank.work_seconds
    slowdowns: dict[Rank, float] = {}
    for times in by_device.values():
        usual = sorted(times.values())[(len(times) - 1) // 2]  # the lower median
        limit = max(usual * SLOW_TIMES, usual + margin)
        slowdowns |= {rank: seconds / usual for rank, seconds in times.items() if seconds > limit}
    return slowdowns


def _failure(rehearsal: Rehearsal, blocked: bool) -> Finding:
    """Judge a rehearsal that failed with the job's own settings. `blocked` says that `peers` has found the cause."""
    first = rehearsal.attempts[0]
    last = rehearsal.attempts[-1]
    culprits = _culprits(first.ranks)
    error = culprits[0].error
    stage = culprits[0].stage
    stalled = min(rank.stalled for rank in first.ranks if not rank.passed)
    who = _who(culprits, rehearsal)
    data = _data(rehearsal) | {"stage": stage, "ranks": [rank.rank for rank in culprits], "error": error or None}
    if not error and stalled < STALLED:
        return unknown(f"out of time in {stage}, while still making progress", fix="raise --timeout", data=data)
    if blocked and not last.passed:
        return unknown(f"{who} did not get past {stage}: see peers", data=data)
    if error:
        summary = f"{who} failed in {stage}"
        cause = f"Rank {culprits[0].rank}: {error.rstrip('.')}."
        proven = True
    else:
        summary = f"{who} hung in {stage}"
        cause = f"Nothing moved for {stalled:.0f} s; the job would wait as well."
        hung_after = HUNG[rehearsal.backend] + HUNG_PER_RANK * rehearsal.world_size
        proven = stalled >= hung_after and stage not in SLOW_STAGES
    if last.passed and last.remedy:
        data |= {"remedy": _setting(last.remedy), "bus_bandwidth": round(last.bus_bandwidth)}
        fix = _proven_fix(rehearsal, last.remedy)
    else:
        fix = _likeliest_fix(rehearsal, error)
    return flagged(
        summary,
        certain=proven and not rehearsal.doubt,
        cause=f"{cause} {rehearsal.doubt}".strip(),
        fix=fix,
        fault="environment",
        transient=_is_busy(error),
        data=data,
    )


def _proven_fix(rehearsal: Rehearsal, remedy: Remedy) -> Fix:
    outcome = "It passed with this setting"
    if rehearsal.spanned_nodes:
        outcome += " on every node"
    return [f"{outcome}, at {_speed(rehearsal.attempts[-1])}. {remedy.cost}", Variable(remedy.name, remedy.value)]


def _likeliest_fix(rehearsal: Rehearsal, error: str) -> Fix:
    """Say what to do when no remedy passed."""
    advice = ""
    tried = [_setting(attempt.remedy) for attempt in rehearsal.attempts if attempt.remedy]
    if tried:
        advice += f"It failed with {listing(tried)} too. "
    if rehearsal.untried:
        advice += f"Raise --timeout to try {listing(map(_setting, rehearsal.untried))}. "
    if "SIGBUS" in error or "/dev/shm" in error:
        return [f"{advice}/dev/shm is probably full: enlarge it, or launch with", Variable("NCCL_SHM_DISABLE", 1)]
    if _is_busy(error):
        return f"{advice}See what is using the GPUs:\n  nvidia-smi"
    return [f"{advice}For the library's own account, launch the job with", LOGGING[rehearsal.backend]]


def _is_busy(error: str) -> bool:
    return "out of memory" in error or "busy or unavailable" in error


def _culprits(ranks: Sequence[Rank]) -> list[Rank]:
    """Return the ranks with an error of their own, or else those that the others waited for."""
    failed = [rank for rank in ranks if rank.error]
    failed_first = [rank for rank in failed if not _is_echo(rank.error)]
    suspects = failed_first or failed or ranks
    earliest = min((rank.stage for rank in suspects), key=STAGES.index)
    return [rank for rank in suspects if rank.stage == earliest]


def _is_echo(error: str) -> bool:
    return any(echo in error for echo in ECHOES)


def _who(ranks: Sequence[Rank], rehearsal: Rehearsal) -> str:
    """Name ranks, as in "rank 3 (gpu07, GPU 3)"."""
    several = len(ranks) > 1
    if several and len(ranks) == rehearsal.world_size:
        return f"all {len(ranks)} ranks"
    noun = "ranks" if several else "rank"
    who = f"{noun} {listing((rank.rank for rank in ranks), 4)}"
    places = []
    if rehearsal.spanned_nodes:
        places.append(listing(dict.fromkeys(rank.host for rank in ranks), 2))
    if not several and ranks[0].gpu is not None:
        places.append(f"GPU {ranks[0].gpu}")
    if places:
        who += f" ({', '.join(places)})"
    return who


def _speed(attempt: Attempt) -> str:
    """Write the bus bandwidth in decimal units, as nccl-tests prints it."""
    speed = attempt.bus_bandwidth
    if speed >= 1e9:
        return f"{speed / 1e9:.1f} GB/s"
    return f"{speed / 1e6:.0f} MB/s"


def _setting(remedy: Remedy) -> str:
    return f"{remedy.name}={quote(remedy.value)}"


def _data(rehearsal: Rehearsal) -> dict[str, Any]:
    return {"backend": rehearsal.backend, "world_size": rehearsal.world_size, "nodes": rehearsal.nodes}
