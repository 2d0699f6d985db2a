"""What the watcher says when the job has ended."""

import signal
import time
from collections.abc import Iterator
from dataclasses import replace

from preflight.core.text import size
from preflight.explain import Explanation, Log, explain
from preflight.explain.catalog import signature_named
from preflight.report.layout import wrap
from preflight.run.watch.prediction import Predicted
from preflight.run.watch.sampler import Peaks, Use

RECENT = 120.0  # seconds: a launcher may take this long to notice a dead rank and clean up
FULL = 0.95
NO_KILL_COUNTED = (
    "But the kernel counted no kill of its own, so a person, a scheduler or a daemon such as systemd-oomd "
    "may have sent the signal"
)


def ending(code: int) -> str:
    """Say how the job ended. `code` is negative for a signal."""
    if code >= 0:
        return f"the job exited with status {code}"
    try:
        return f"the job was ended by {signal.Signals(-code).name}"
    except ValueError:  # most real-time signals have no name
        return f"the job was ended by signal {-code}"


def diagnose(output: Log, code: int, peaks: Peaks) -> Explanation:
    """Explain a failure from the job's output and exit code. What was measured decides where they leave doubt."""
    output.close()
    output.observe_failure(code)
    from_output = explain([output])
    in_doubt = from_output.cause in ("unknown", "host-oom") and from_output.confidence != "high"
    if not in_doubt:
        return from_output

    if peaks.last_kill and time.monotonic() - peaks.last_kill < RECENT:
        rank = from_output.rank if from_output.cause == "host-oom" else None
        return _explain_again(output, from_output, "oom-killer", _describe_kill(peaks.cgroup, rank), rank)
    if from_output.cause == "host-oom" and peaks.oom_kills == 0:
        return replace(from_output, confidence="low", summary=f"{from_output.summary}. {NO_KILL_COUNTED}")
    if from_output.cause == "unknown" and peaks.shm and peaks.shm.used >= FULL * peaks.shm.total:
        summary = f"/dev/shm filled up to its {size(peaks.shm.total)}"
        return _explain_again(output, from_output, "shm-seen-full", summary)
    return from_output


def _describe_kill(cgroup: Use | None, rank: int | None) -> str:
    victim = "a process" if rank is None else f"rank {rank}"
    if cgroup:
        return f"the cgroup reached its {size(cgroup.total)} limit and the kernel killed {victim}"
    return f"the machine ran out of RAM and the kernel killed {victim}"


def _explain_again(
    output: Log, from_output: Explanation, signature: str, summary: str, rank: int | None = None
) -> Explanation:
    """Weigh the output together with a measurement, which counts as a sighting of this signature."""
    measured = Log("watch").close()
    measured.observe(signature_named(signature), rank)
    better = explain([measured, output])
    if not better.found:
        return from_output
    return replace(better, summary=summary, evidence=from_output.evidence)


def peak_lines(peaks: Peaks, predicted: Predicted) -> Iterator[str]:
    """Yield a line for each peak that was measured, beside what the check had expected."""
    if peaks.job:
        yield from _row("job's RAM", size(peaks.job) + _expected(predicted.host))
    for name, use in (("cgroup", peaks.cgroup), ("machine", peaks.machine), ("/dev/shm", peaks.shm)):
        if use:
            yield from _row(name, _share(use))

    gpus = peaks.gpus
    if predicted.gpus:
        gpus = {index: use for index, use in gpus.items() if index in predicted.gpus}
    if not gpus:
        return
    fullest = max(gpus, key=lambda index: gpus[index])
    text = _share(gpus[fullest]) + _expected(predicted.gpu)
    if len(gpus) > 1:
        text += f", the fullest of {len(gpus)}"
    yield from _row(f"GPU {fullest}", text)


def _row(name: str, text: str) -> list[str]:
    return wrap(text, f"peak  {name:<11}")


def _share(use: Use) -> str:
    return f"{size(use.used)} of {size(use.total)}"


def _expected(amount: float | None) -> str:
    if not amount:
        return ""
    return f" (predicted {size(amount)})"
