"""What the watcher says when the job has ended."""

import signal
import time
from collections.abc import Iterator
from dataclasses import replace

from preflight.core.text import size
from preflight.explain import Explanation, Log, explain
from preflight.report.layout import wrap
from preflight.run.watch.prediction import Predicted
from preflight.run.watch.sampler import Peaks

RECENT = 120.0  # seconds: a launcher may take this long to notice a dead rank and clean up
FULL = 0.95


def ending(code: int) -> str:
    """The landmarks and signatures know these words."""
    if code >= 0:
        return f"the job exited with status {code}"
    return f"the job was ended by {signal.Signals(-code).name if -code in list(signal.Signals) else f'signal {-code}'}"


def diagnose(output: Log, code: int, peaks: Peaks) -> Explanation:
    """What the output says, with what was measured deciding where it leaves doubt."""
    output.feed(f"\n{ending(code)}\n".encode())
    told = explain([output.close()])
    told = replace(told, evidence=tuple(each for each in told.evidence if each.text != ending(code)))
    if told.cause not in ("unknown", "host-oom") or told.confidence == "high":
        return told
    if peaks.last_kill and time.monotonic() - peaks.last_kill < RECENT:
        victim = f"rank {told.rank}" if told.cause == "host-oom" and told.rank is not None else "a process"
        limit = peaks.cgroup and f"the cgroup reached its {size(peaks.cgroup.total)} limit"
        return _knowing(f"{limit or 'the machine ran out of RAM'} and the kernel killed {victim}", output, told)
    if told.cause == "host-oom" and peaks.oom_kills == 0:
        return replace(
            told,
            confidence="low",
            summary=f"{told.summary}. But the kernel counted no kill of its own, so a person, a scheduler or a "
            "daemon such as systemd-oomd may have sent the signal",
        )
    if told.cause == "unknown" and peaks.shm and peaks.shm.used >= FULL * peaks.shm.total:
        return _knowing(f"/dev/shm filled up to its {size(peaks.shm.total)}", output, told)
    return told


def _knowing(observation: str, output: Log, told: Explanation) -> Explanation:
    seen = Log("watch")
    seen.feed(observation.encode())
    better = explain([seen.close(), output])
    return replace(better, summary=observation, evidence=told.evidence) if better.found else told


def peak_lines(peaks: Peaks, predicted: Predicted) -> Iterator[str]:
    def expected(amount: float | None) -> str:
        return f" (predicted {size(amount)})" if amount else ""

    yield from wrap(size(peaks.job) + expected(predicted.host), "peak  job's RAM  ") if peaks.job else ()
    rows = {"cgroup": peaks.cgroup, "machine": peaks.machine, "/dev/shm": peaks.shm}
    for name, use in rows.items():
        yield from wrap(f"{size(use.used)} of {size(use.total)}", f"peak  {name:<11}") if use else ()
    gpus = {index: use for index, use in peaks.gpus.items() if index in predicted.gpus or not predicted.gpus}
    if gpus:
        index = max(gpus, key=gpus.__getitem__)
        fullest = f", the fullest of {len(gpus)}" if len(gpus) > 1 else ""
        text = f"{size(gpus[index].used)} of {size(gpus[index].total)}{expected(predicted.gpu)}{fullest}"
        yield from wrap(text, f"peak  {f'GPU {index}':<11}")
