"""The report for people: one screen, with the verdict last."""

import re
from collections import Counter
from collections.abc import Iterator

from preflight.core.findings import Finding, Status
from preflight.core.text import count, listing, printable
from preflight.report import Report
from preflight.report.layout import WIDTH, advice, wrap

LABELS = {Status.SKIP: "skip", Status.PASS: "pass", Status.UNKNOWN: "unknown", Status.FAIL: "FAIL", Status.WARN: "warn"}
SHORT_FIX = 40  # a longer way to settle an unknown goes above the verdict, not into it


def render(report: Report, verbose: bool = False) -> str:
    title = wrap(report.title) if report.title else []
    sources = list(_sources(report)) if verbose else []
    parts = (title, sources, list(_rows(report, verbose)), list(_details(report)), _verdict(report))
    return "\n\n".join("\n".join(lines) for lines in parts if lines) + "\n"


def _having(report: Report, *statuses: Status) -> list[Finding]:
    return [finding for status in statuses for finding in report.findings if finding.status is status]


def _sources(report: Report) -> Iterator[str]:
    for name, value in (report.job or {}).items():
        if value is not None:
            source = report.sources.get(name)
            yield from wrap(f"{value} ({source})" if source else str(value), f"{name:<23} ")


def _rows(report: Report, verbose: bool) -> Iterator[str]:
    statuses = report.by_check()
    shown = [
        finding
        for finding in _having(report, *LABELS)
        if verbose or finding.status.severity > Status.PASS.severity
        or (finding.notable and statuses[finding.check] is Status.PASS)
    ]  # fmt: skip
    quiet = [id for id, status in statuses.items() if status is Status.PASS and all(f.check != id for f in shown)]
    label_width = max((len(LABELS[finding.status]) for finding in shown), default=4) + 2
    id_width = max((len(finding.check) for finding in shown), default=0) + 2
    for status, label in LABELS.items():
        label = label.ljust(label_width)
        for first, *others in _sharing_rows([finding for finding in shown if finding.status is status], verbose):
            ids = list(dict.fromkeys(finding.check for finding in (first, *others)))
            if ids[1:]:
                ways = [wrap(f"{listing(ids, most)}: {first.summary}", label) for most in (3, 2, 1)]
                yield from min(ways, key=len)
            else:
                yield from wrap(first.summary, label + printable(first.check).ljust(id_width))
            for note in first.notes if verbose else ():
                yield from wrap(note, " " * label_width + "- ")
        if status is Status.PASS and quiet:
            lines = (label + printable(listing(quiet, most)) for most in range(len(quiet), 0, -1))
            yield next((line for line in lines if len(line) <= WIDTH), label + count(len(quiet), "check"))


def _sharing_rows(findings: list[Finding], verbose: bool) -> list[list[Finding]]:
    """Unknowns with one reason share a row, but for --verbose."""
    rows: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        shares = finding.status is Status.UNKNOWN and not verbose
        rows.setdefault(finding.summary if shares else number, []).append(finding)
    return list(rows.values())


def _details(report: Report) -> Iterator[str]:
    unsettled = [finding for finding in _having(report, Status.UNKNOWN) if not _short(finding.fix)]
    said = set()
    pasted: set[str] = set()
    for finding in (*_having(report, Status.FAIL, Status.WARN), *unsettled):
        if (key := (finding.cause, finding.fix)) in said or not any(key):
            continue
        said.add(key)
        lead = finding.cause or ("" if finding.fix.startswith("  ") else finding.fix.partition("\n")[0])
        yield from wrap(f"{finding.check}: {lead}", rest="  ")
        yield from advice(_once(finding.fix, pasted) if finding.cause else finding.fix.removeprefix(lead))


def _once(fix: str, pasted: set[str]) -> str:
    """Several lines to paste are not shown a second time."""
    for block in re.findall(r":(?:\n  .*){2,}", fix):
        fix = fix.replace(block, " (as above).") if block in pasted else fix
        pasted.add(block)
    return fix


def _short(fix: str) -> bool:
    return len(fix) <= SHORT_FIX and "\n" not in fix and not fix.startswith("  ")


def _joined(fixes: list[str]) -> str:
    flags = [fix.removeprefix("pass ") for fix in fixes if fix.startswith("pass --")]
    return ", ".join(
        [*([f"pass {listing(flags)}"] if flags else []), *(f for f in fixes if not f.startswith("pass --"))]
    )


def _verdict(report: Report) -> list[str]:
    """The closing lines: what was not tried, and then the verdict, which keeps to one line."""
    lines = []
    if not report.blockers:
        lines = _untried(report)
    elif report.bypass:
        lines = [f"To launch anyway: {report.bypass}"]
    verdict = f"{_outcome(report)}: {_counts(report)}"
    seconds = f"({report.seconds:.1f} s)"
    fixes = [finding.fix for finding in _having(report, Status.UNKNOWN) if finding.fix and _short(finding.fix)]
    if not fixes:
        return [*lines, f"{verdict} {seconds}"]
    settle = printable(_joined(list(dict.fromkeys(fixes))))
    whole = f"{verdict}: {settle} {seconds}"
    if len(whole) <= WIDTH:
        return [*lines, whole]
    return [*lines, *wrap(f"To check more: {settle}", rest="  "), f"{verdict} {seconds}"]


def _untried(report: Report) -> list[str]:
    text = report.untried
    if report.options.only:
        text += " --only left out the other checks."
    elif report.options.skip:
        text += f" Skipped: {listing(report.options.skip, 3)}."
    return wrap(text.strip()) if text else []


def _outcome(report: Report) -> str:
    """Reading can't show that a job is ready, so the best outcome is that nothing blocks it."""
    if report.blockers:
        return "Not ready"
    if report.saw_little:
        return "Next to nothing was checked"
    return "No blockers"


def _counts(report: Report) -> str:
    tally = Counter(report.by_check().values())
    counts = []
    if tally[Status.FAIL]:
        counts.append(f"{tally[Status.FAIL]} failed")
    if tally[Status.WARN]:
        counts.append(count(tally[Status.WARN], "warning"))
    counts.append(f"{tally[Status.PASS]} passed")
    text = ", ".join(counts)
    if unseen := {finding.check for finding in _having(report, Status.UNKNOWN)}:
        text += f"; {len(unseen)} not checked"
    return text
