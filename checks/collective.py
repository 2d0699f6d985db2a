"""Whether the ranks can really talk: the outcome of --live."""

from collections.abc import Iterator, Sequence
from typing import Any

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


@check("collective")
def collective(rehearsal: Rehearsal, peers: Peers | None, job: Job | None) -> Iterator[Finding]:
    """With --live: the ranks start, and an all-reduce and an all-gather give the right results."""
    first = rehearsal.attempts[0]
    if not job and (busy := [rank for rank in first.ranks if _is_busy(rank.error)]):
        yield unknown(f"{_who(busy, rehearsal)} found the GPU in use", data=_data(rehearsal))
        return
    if not first.passed:
        yield _failure(rehearsal, blocked=bool(peers and any(link.endpoint.needed for link in peers.broken)))
        return
    where = (
        f" on {rehearsal.nodes} nodes" if rehearsal.spanned_nodes else "" if rehearsal.whole_job else " of this node"
    )
    speed = f", bus bandwidth {_speed(first)}" if rehearsal.world_size > 1 else ""
    notes = ["The other nodes took no part: add --peers on every node."] * (not rehearsal.whole_job)
    notes += ["gloo ran on the CPU, which says nothing of NCCL."] * (rehearsal.backend == "gloo")
    yield passed(
        f"{count(rehearsal.world_size, _name(rehearsal) + ' rank')}{where}{speed}",
        notable=True,
        notes=tuple(notes),
        data=_data(rehearsal) | {"bus_bandwidth": round(first.bus_bandwidth)},
    )
    if slow := _slow(first.ranks, SLOW_SECONDS[rehearsal.backend]):
        yield warned(
            f"{_who([rank for rank, _ in slow], rehearsal)}: {max(times for _, times in slow):.1f} times slower",
            cause="The same matrix products took that much longer than on the median rank, and every step waits for "
            "the slowest. Another process may be using the device, or it is throttled.",
            fix="Look for other work, heat or a power cap there"
            + (":\n  nvidia-smi -q -d PIDS,PERFORMANCE,POWER" if rehearsal.backend == "nccl" else "."),
            fault="environment",
            data={"slow_ranks": [rank.rank for rank, _ in slow]},
        )


def _failure(rehearsal: Rehearsal, blocked: bool) -> Finding:
    first, last = rehearsal.attempts[0], rehearsal.attempts[-1]
    culprits = _culprits(first.ranks)
    error, stage = culprits[0].error, culprits[0].stage
    stalled = min(rank.stalled for rank in first.ranks if not rank.passed)
    who = _who(culprits, rehearsal)
    data = _data(rehearsal) | {"stage": stage, "ranks": [rank.rank for rank in culprits], "error": error or None}
    if not error and stalled < STALLED:
        return unknown(f"out of time in {stage}, while still making progress", fix="raise --timeout", data=data)
    if blocked and not last.passed:
        return unknown(f"{who} did not get past {stage}: see peers", data=data)
    if not error:
        summary, cause = f"{who} hung in {stage}", f"Nothing moved for {stalled:.0f} s; the job would wait as well."
    else:
        summary, cause = f"{who} failed in {stage}", f"Rank {culprits[0].rank}: {error.rstrip('.')}."
    hung = HUNG[rehearsal.backend] + HUNG_PER_RANK * rehearsal.world_size
    if last.passed and last.remedy:
        data |= {"remedy": _setting(last.remedy), "bus_bandwidth": round(last.bus_bandwidth)}
    return flagged(
        summary,
        certain=not rehearsal.doubt and (bool(error) or (stalled >= hung and stage not in SLOW_STAGES)),
        cause=f"{cause} {rehearsal.doubt}".strip(),
        fix=_fix(rehearsal, error),
        fault="environment",
        transient=_is_busy(error),
        data=data,
    )


def _fix(rehearsal: Rehearsal, error: str) -> str:
    last = rehearsal.attempts[-1]
    if last.passed and last.remedy:
        everywhere = " on every node" if rehearsal.spanned_nodes else ""
        outcome = f"It passed with this setting{everywhere}, at {_speed(last)}. {last.remedy.cost}"
        return f"{outcome}\n  export {_setting(last.remedy)}"
    tried = [_setting(attempt.remedy) for attempt in rehearsal.attempts if attempt.remedy]
    lines = [f"It failed with {listing(tried)} too."] if tried else []
    if rehearsal.untried:
        lines.append(f"Raise --timeout to try {listing(map(_setting, rehearsal.untried))}.")
    if "SIGBUS" in error or "/dev/shm" in error:
        return " ".join([*lines, "/dev/shm is probably full: enlarge it, or launch with\n  export NCCL_SHM_DISABLE=1"])
    if _is_busy(error):
        return " ".join([*lines, "See what is using the GPUs:\n  nvidia-smi"])
    log = "NCCL_DEBUG=INFO" if rehearsal.backend == "nccl" else "TORCH_CPP_LOG_LEVEL=INFO"
    return " ".join([*lines, f"For the library's own account, launch the job with\n  export {log}"])


def _is_busy(error: str) -> bool:
    return "out of memory" in error or "busy or unavailable" in error


def _culprits(ranks: Sequence[Rank]) -> list[Rank]:
    """Those with an error of their own, else those that the others waited for."""

    def order(rank: Rank) -> tuple[bool, bool, int]:
        return not rank.error, any(echo in rank.error for echo in ECHOES), STAGES.index(rank.stage)

    least = min(map(order, ranks))
    return [rank for rank in ranks if order(rank) == least]


def _slow(ranks: Sequence[Rank], margin: float) -> list[tuple[Rank, float]]:
    slow = []
    for device in dict.fromkeys(rank.device for rank in ranks):
        alike = [(rank, rank.work_seconds) for rank in ranks if rank.device == device and rank.work_seconds]
        usual = sorted(seconds for _, seconds in alike)[(len(alike) - 1) // 2] if alike else 0
        slow += [(rank, took / usual) for rank, took in alike if took > max(usual * SLOW_TIMES, usual + margin)]
    return slow


def _who(ranks: Sequence[Rank], rehearsal: Rehearsal) -> str:
    if len(ranks) == rehearsal.world_size > 1:
        return f"all {len(ranks)} ranks"
    numbers = f"rank{'s' * (len(ranks) > 1)} {listing((rank.rank for rank in ranks), 4)}"
    places = [listing(dict.fromkeys(rank.host for rank in ranks), 2)] if rehearsal.spanned_nodes else []
    if len(ranks) == 1 and ranks[0].gpu is not None:
        places.append(f"GPU {ranks[0].gpu}")
    return f"{numbers} ({', '.join(places)})" if places else numbers


def _name(rehearsal: Rehearsal) -> str:
    return "NCCL" if rehearsal.backend == "nccl" else "gloo"


def _speed(attempt: Attempt) -> str:
    """In decimal units, as nccl-tests prints it."""
    speed = attempt.bus_bandwidth
    return f"{speed / 1e9:.1f} GB/s" if speed >= 1e9 else f"{speed / 1e6:.0f} MB/s"


def _setting(remedy: Remedy) -> str:
    return f"{remedy.name}={quote(remedy.value)}"


def _data(rehearsal: Rehearsal) -> dict[str, Any]:
    return {"backend": rehearsal.backend, "world_size": rehearsal.world_size, "nodes": rehearsal.nodes}
