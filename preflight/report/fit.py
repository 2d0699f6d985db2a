"""`preflight fit`: each part as a bar against the room, and the changes that fit."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from preflight.core.findings import Finding, Status
from preflight.core.text import listing, size
from preflight.memory.breakdown import Breakdown
from preflight.memory.estimate import GpuNeed
from preflight.memory.room import share
from preflight.report import Report
from preflight.report.json import record
from preflight.report.layout import advice, wrap
from preflight.report.table import LABELS

BAR = 50
SHOWN = 5  # suggestions, without --verbose
HOST_PHASES = {"load": "loading", "train": "training", "save": "saving"}
PLACES = {"host-memory": "in host RAM", "checkpoint-save": "when it saves"}


class Answer(NamedTuple):
    verdict: str  # as in "Does not fit"
    detail: str


def as_json(report: Report, fit: Breakdown | None) -> str:
    gpu: dict[str, Any] | None = None
    host: dict[str, Any] | None = None
    if fit and fit.gpu:
        details = {"parts": fit.gpu.parts, "phase": fit.gpu.phase, "phases": fit.gpu.phases, "free": fit.room.gpu}
        gpu = {"allocated": fit.gpu.allocated, **fit.gpu.free._asdict(), **details}
    if fit:
        needs = fit.host._asdict()
        ranges = {phase: need._asdict() for phase, need in needs.items()}
        host = {**{phase: need.expected for phase, need in needs.items()}, "ranges": ranges, "free": fit.room.host}
    answer = {
        "gpu": gpu,
        "host": host,
        "largest_micro_batch": fit and fit.largest_micro_batch,
        "suggestions": [each._asdict() for each in fit.suggestions] if fit else [],
        "assumptions": fit.assumptions if fit else [],
    }
    return json.dumps(record(report) | answer, indent=2, default=str) + "\n"


def as_table(report: Report, fit: Breakdown | None, verbose: bool) -> str:
    problems = [finding for finding in report.findings if finding.status.severity > Status.PASS.severity]
    answer = _answer(problems, fit)
    opening = [*wrap(f"{answer.verdict}: {answer.detail}", rest="  "), *wrap(report.title)]
    if fit is None:
        distinct = {finding.summary: finding for finding in problems}.values()
        return _joined(opening, [line for finding in distinct for line in _problem(finding, fit)])
    return _joined(
        opening,
        _gpu(fit, fit.gpu, verbose) if fit.gpu else (),
        _host(fit),
        [line for note in fit.assumptions for line in wrap(note, "- ")],
        _suggestions(fit, verbose),
        [line for finding in problems for line in _problem(finding, fit)],
        wrap(_last_line(answer, problems, fit), rest="  "),
    )


def _joined(*sections: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, sections))) + "\n"


def _bars(sizes: Mapping[str, int], room: int | None) -> Iterator[str]:
    """A full bar is the room; ">" marks what goes past it."""
    scale = room or max(*sizes.values(), 1)
    for name, amount in sizes.items():
        bar = "#" * min(math.ceil(BAR * amount / scale), BAR)
        yield f"  {name:<15}{size(amount):>9}  " + (bar.ljust(BAR, ".") + ">" * (amount > room) if room else bar)


def _against(room: int | None, option: str) -> str:
    return f" (pass {option} to judge it)" if room is None else f", against {size(room)} free"


def _gpu(fit: Breakdown, need: GpuNeed, verbose: bool) -> Iterator[str]:
    yield f"Each GPU at its peak, in the {need.phase}{_against(fit.room.gpu, '--gpus')}"
    present = {name: amount for name, amount in need.parts.items() if amount}
    yield from _bars(present | {"total": need.free.expected}, fit.room.gpu)
    yield f"  from {size(need.free.low)} to {size(need.free.high)}, of which {size(need.allocated)} is tensors"
    if absent := [name for name in need.parts if name not in present]:
        yield f"  not held at that moment: {listing(absent)}"
    if verbose:
        yield "\nTensors at the peak of each phase"
        yield from _bars(need.phases, fit.room.gpu)


def _host(fit: Breakdown) -> Iterator[str]:
    yield f"Host RAM of each node{_against(fit.room.host, '--ram')}"
    yield from _bars({HOST_PHASES[name]: need.expected for name, need in fit.host._asdict().items()}, fit.room.host)


def _suggestions(fit: Breakdown, verbose: bool) -> Iterator[str]:
    if fit.suggestions:
        yield "What would fit, from the smallest change"
    for number, each in enumerate(fit.suggestions if verbose else fit.suggestions[:SHOWN], 1):
        needs = f"{size(each.gpu)} per GPU, " * bool(fit.gpu) + f"{size(each.host)} of RAM"
        yield from wrap(f"{each.change}: {needs}{'; changes the result' * each.changes_result}", f"{number:>3}. ")
        yield from advice("\n".join(f"  {line}" for line in each.lines), "     ")
    if len(fit.suggestions) > SHOWN and not verbose:
        yield f"  and {len(fit.suggestions) - SHOWN} more with --verbose"


def _problem(finding: Finding, fit: Breakdown | None) -> Iterator[str]:
    """With its fix, unless that is among the suggestions."""
    yield from wrap(f"{finding.check}: {finding.summary}", f"{LABELS[finding.status]}  ")
    suggested = fit and fit.suggestions and finding.fault == "job" and finding.check != "checkpoint-save"
    if not suggested:
        yield from advice(finding.fix.partition("\n`preflight fit`")[0], "      ")


def _answer(problems: list[Finding], fit: Breakdown | None) -> Answer:
    """Answer from the worst problem, and among equals from the GPU's."""
    worst = max(problems, key=lambda each: (each.status.severity, each.check == "gpu-memory"), default=None)
    if fit is None:
        unseen = next((each for each in problems if each.status is Status.UNKNOWN), worst)
        return Answer("Not known whether it fits", unseen.summary if unseen else "no job was estimated")
    if worst and worst.status is Status.UNKNOWN:
        if fit.gpu and fit.room.gpu is None and worst.check == "gpu-memory":
            need = f"it needs about {size(fit.gpu.free.expected)} a GPU, as {fit.reading}; pass --gpus"
            return Answer("Not known whether it fits", need)
        return Answer("Not known whether it fits", worst.summary)
    if worst and worst.check in PLACES:
        verdict = "Does not fit" if worst.status is Status.FAIL else "May not fit"
        return Answer(f"{verdict} {PLACES[worst.check]}", worst.summary)
    if fit.gpu and fit.room.gpu is not None:
        return _gpu_answer(worst, fit, fit.gpu, fit.room.gpu)
    host = max(fit.host.load.expected, fit.host.train.expected)
    if fit.room.host is None:
        return Answer("Not known whether it fits", f"it needs about {size(host)} of host RAM; pass --ram")
    return Answer("Fits", f"{share(host, fit.room.host)} of host RAM, as {fit.reading}")


def _gpu_answer(problem: Finding | None, fit: Breakdown, need: GpuNeed, room: int) -> Answer:
    detail = f"{share(need.free.expected, room)}, as {fit.reading}"
    if problem is None:
        return Answer("Fits", detail)
    if problem.status is Status.FAIL or fit.least_as_read > room:
        return Answer("Does not fit", detail)
    if need.free.expected > room:
        return Answer("Probably does not fit", detail)
    if need.free.high > room:
        return Answer("A tight fit", detail)
    return Answer("May not fit", problem.summary)


def _last_line(answer: Answer, problems: list[Finding], fit: Breakdown) -> str:
    """Repeat the verdict where the eye ends, with the largest micro batch if that is what decides."""
    verdict = answer.verdict
    if not problems and fit.gpu and fit.room.host is None:
        verdict += " the GPUs; the host's RAM was not judged"
    if any(each.check == "host-memory" and each.status is Status.FAIL for each in problems):
        return f"{verdict}."
    if fit.largest_micro_batch:
        return f"{verdict}. The largest micro batch is {fit.largest_micro_batch}, at {fit.tokens} tokens."
    if fit.largest_micro_batch == 0 and any(each.status is not Status.UNKNOWN for each in problems):
        return f"{verdict}, even with a micro batch of 1."
    return f"{verdict}."
