"""`preflight fit`: each part as a bar against what is free, and the changes that fit."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from preflight.core.edits import texts
from preflight.core.findings import Finding, Status
from preflight.core.text import listing, size
from preflight.job.edits import lines_for
from preflight.memory.breakdown import SEE_FIT, Breakdown
from preflight.memory.estimate import GpuNeed
from preflight.memory.suggest import Suggestion
from preflight.report import Report
from preflight.report.fit_answer import answer_of, last_line
from preflight.report.json import record
from preflight.report.layout import advice, wrap
from preflight.report.table import LABELS

BAR = 50
SHOWN = 5  # suggestions, without --verbose


def as_json(report: Report, fit: Breakdown | None) -> str:
    """Write `check`'s JSON with the breakdown added."""
    answer: dict[str, Any] = {
        "gpu": None,
        "host": None,
        "largest_micro_batch": None,
        "suggestions": [],
        "assumptions": [],
    }
    if fit:
        answer["gpu"] = _gpu_record(fit)
        answer["host"] = _host_record(fit)
        answer["largest_micro_batch"] = fit.largest_micro_batch
        answer["suggestions"] = [_suggestion_record(suggestion, fit) for suggestion in fit.suggestions]
        answer["assumptions"] = fit.assumptions
    return json.dumps(record(report) | answer, indent=2, default=str) + "\n"


def as_table(report: Report, fit: Breakdown | None, verbose: bool) -> str:
    """Write the breakdown for a terminal, with the answer first and last."""
    problems = [finding for finding in report.findings if finding.status.severity > Status.PASS.severity]
    answer = answer_of(problems, fit)
    sections: list[Iterable[str]] = [wrap(f"{answer.verdict}: {answer.detail}", rest="  ") + wrap(report.title)]
    if fit is None:
        distinct = {finding.summary: finding for finding in problems}
        sections.append(_problems(distinct.values(), has_suggestions=False))
        return _joined(sections)
    if fit.gpu:
        sections.append(_gpu_section(fit.gpu, fit.budget.gpu))
    if fit.gpu and verbose:
        sections.append(["Tensors at the peak of each phase", *_bars(fit.gpu.phases, fit.budget.gpu)])
    sections.append(_host_section(fit))
    sections.append(_assumptions(fit))
    sections.append(_suggestions(fit, verbose))
    sections.append(_problems(problems, has_suggestions=bool(fit.suggestions)))
    sections.append(wrap(last_line(answer, problems, fit), rest="  "))
    return _joined(sections)


def _lines_to_paste(suggestion: Suggestion, fit: Breakdown) -> list[str]:
    lines = lines_for(suggestion.edits, fit.job, fit.workload.training, described=fit.workload.described)
    return [*suggestion.installs, *texts(lines)]


def _gpu_record(fit: Breakdown) -> dict[str, Any] | None:
    need = fit.gpu
    if need is None:
        return None
    return {
        "allocated": need.allocated,
        **need.free._asdict(),
        "parts": need.parts,
        "phase": need.phase,
        "phases": need.phases,
        "free": fit.budget.gpu,
    }


def _host_record(fit: Breakdown) -> dict[str, Any]:
    needs = fit.host._asdict()
    expected = {phase: need.expected for phase, need in needs.items()}
    ranges = {phase: need._asdict() for phase, need in needs.items()}
    return {**expected, "ranges": ranges, "free": fit.budget.host}


def _suggestion_record(suggestion: Suggestion, fit: Breakdown) -> dict[str, Any]:
    return {
        "change": suggestion.change,
        "lines": _lines_to_paste(suggestion, fit),
        "gpu": suggestion.gpu,
        "host": suggestion.host,
        "changes_result": suggestion.changes_result,
        "more_gpus": suggestion.more_gpus,
        "ranks": suggestion.ranks,
    }


def _joined(sections: Iterable[Iterable[str]]) -> str:
    paragraphs = ["\n".join(lines) for lines in sections]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def _bars(sizes: Mapping[str, int], free: int | None) -> list[str]:
    """Lay out a table of names, sizes and bars."""
    from tabulate import tabulate  # a run in another format has no use for it

    largest = max(*sizes.values(), 1)
    rows = [(name, size(amount), _bar(amount, free, largest)) for name, amount in sizes.items()]
    table = tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=("left", "right", "left"))
    return [f"  {line}" for line in table.splitlines()]


def _bar(amount: int, free: int | None, largest: int) -> str:
    """Draw an amount. A full bar is what is free, and ">" marks more; if that is not known, it is the largest row."""
    if not free:
        return "#" * math.ceil(BAR * amount / largest)
    if amount > free:
        return "#" * BAR + ">"
    return ("#" * math.ceil(BAR * amount / free)).ljust(BAR, ".")


def _against(free: int | None, option: str) -> str:
    if free is None:
        return f" (pass {option} to judge it)"
    return f", against {size(free)} free"


def _gpu_section(need: GpuNeed, free: int | None) -> Iterator[str]:
    yield f"Each GPU at its peak, in the {need.phase}{_against(free, '--gpus')}"
    present = {name: amount for name, amount in need.parts.items() if amount}
    yield from _bars(present | {"total": need.free.expected}, free)
    yield f"  from {size(need.free.low)} to {size(need.free.high)}, of which {size(need.allocated)} is tensors"
    absent = [name for name in need.parts if name not in present]
    if absent:
        yield f"  not held at that moment: {listing(absent)}"


def _host_section(fit: Breakdown) -> Iterator[str]:
    yield f"Host RAM of each node{_against(fit.budget.host, '--ram')}"
    need = fit.host
    sizes = {"loading": need.load.expected, "training": need.train.expected, "saving": need.save.expected}
    yield from _bars(sizes, fit.budget.host)


def _assumptions(fit: Breakdown) -> Iterator[str]:
    for sentence in fit.assumptions:
        yield from wrap(sentence, "- ")


def _suggestions(fit: Breakdown, verbose: bool) -> Iterator[str]:
    if not fit.suggestions:
        return
    yield "What would fit, from the smallest change"
    shown = fit.suggestions if verbose else fit.suggestions[:SHOWN]
    for number, suggestion in enumerate(shown, 1):
        outcome = f"{size(suggestion.host)} of RAM"
        if fit.gpu:
            outcome = f"{size(suggestion.gpu)} per GPU, {outcome}"
        if suggestion.changes_result:
            outcome += "; changes the result"
        yield from wrap(f"{suggestion.change}: {outcome}", f"{number:>3}. ")
        yield from advice("\n".join(f"  {line}" for line in _lines_to_paste(suggestion, fit)), "     ")
    if len(shown) < len(fit.suggestions):
        yield f"  and {len(fit.suggestions) - len(shown)} more with --verbose"


def _problems(findings: Iterable[Finding], has_suggestions: bool) -> Iterator[str]:
    """List findings, each with its fix unless that is among the suggestions."""
    for finding in findings:
        yield from wrap(f"{finding.check}: {finding.summary}", f"{LABELS[finding.status]}  ")
        fix_was_suggested = has_suggestions and finding.fault == "job" and finding.check != "checkpoint-save"
        if not fix_was_suggested:
            yield from advice(finding.fix.removesuffix(SEE_FIT), "      ")
