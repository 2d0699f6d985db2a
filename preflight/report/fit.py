"""`preflight fit`: each part as a bar against the room, and the changes that fit."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from preflight.findings import Finding, Status
from preflight.memory.breakdown import Breakdown
from preflight.memory.estimate import GpuNeed
from preflight.report import Report
from preflight.report.json import record
from preflight.report.layout import advice, wrap
from preflight.report.table import LABELS
from preflight.text import size

BAR = 50
SHOWN = 5  # suggestions, without --verbose
HOST_PHASES = {"load": "loading", "train": "training", "save": "saving"}
VERDICTS = {Status.FAIL: "Not ready: the job would fail", Status.WARN: "No blockers, but it may not fit"}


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
    if fit is None:
        return report.render("table", verbose)
    problems = [finding for finding in report.findings if finding.status.severity > Status.PASS.severity]
    sections = (
        wrap(report.title),
        _gpu(fit, fit.gpu, verbose) if fit.gpu else (),
        _host(fit),
        [line for note in fit.assumptions for line in wrap(note, "- ")],
        _suggestions(fit, verbose),
        [line for finding in problems for line in _problem(finding, fit)],
        wrap(_verdict(report, fit), rest="  "),
    )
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
    yield from _bars(need.parts | {"total": need.free.expected}, fit.room.gpu)
    yield f"  from {size(need.free.low)} to {size(need.free.high)}, of which {size(need.allocated)} is tensors"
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


def _problem(finding: Finding, fit: Breakdown) -> Iterator[str]:
    """With its fix, unless that is among the suggestions."""
    yield from wrap(f"{finding.check}: {finding.summary}", f"{LABELS[finding.status]}  ")
    if finding.check == "checkpoint-save" or finding.fault != "job" or not fit.suggestions:
        yield from advice(finding.fix.partition("\n`preflight fit`")[0], "      ")


def _verdict(report: Report, fit: Breakdown) -> str:
    judged = report.verdict is Status.PASS
    verdict = VERDICTS.get(report.verdict, "Ready: it fits" if judged else "No blockers; not all was judged")
    if report.verdict is Status.WARN and fit.gpu and fit.gpu.free.expected > (fit.room.gpu or math.inf):
        verdict = "No blockers, but it will probably not fit"
    if judged and fit.room.host is None:
        verdict = "Ready: it fits the GPUs; the host's RAM was not judged"
    if any(each.check == "host-memory" and each.status is Status.FAIL for each in report.findings):
        return f"{verdict}."  # no micro batch would mend that
    if fit.largest_micro_batch:
        return f"{verdict}. The largest micro batch is {fit.largest_micro_batch}, at {fit.tokens} tokens."
    return (
        f"{verdict}{', even with a micro batch of 1' * (fit.largest_micro_batch == 0 and report.verdict in VERDICTS)}."
    )
