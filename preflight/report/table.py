"""The report for people: one screen, with the verdict last."""

import re
from collections import Counter
from collections.abc import Iterator

from preflight.core.findings import Finding, Status
from preflight.core.text import count, listing, printable
from preflight.report import Report
from preflight.report.layout import GAP, WIDTH, advice, after, columns, wrap

# In the order of the rows.
LABELS = {Status.SKIP: "skip", Status.PASS: "pass", Status.UNKNOWN: "unknown", Status.FAIL: "FAIL", Status.WARN: "warn"}
SHORT_FIX = 40  # a longer way to settle an unknown goes above the verdict, not into it


def render(report: Report, verbose: bool = False) -> str:
    paragraphs = []
    if report.title:
        paragraphs.append(wrap(report.title))
    if verbose:
        paragraphs.append(_sources(report))
    paragraphs += [_rows(report, verbose), list(_details(report)), _closing(report)]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def _having(report: Report, *statuses: Status) -> list[Finding]:
    findings = []
    for status in statuses:
        findings += [finding for finding in report.findings if finding.status is status]
    return findings


def _sources(report: Report) -> list[str]:
    """Show each value of the job, with where it came from."""
    rows = []
    for name, value in (report.job or {}).items():
        if value is None:
            continue
        text = str(value)
        if source := report.sources.get(name):
            text += f" ({source})"
        rows.append((name, text))
    return columns(rows)


def _rows(report: Report, verbose: bool) -> list[str]:
    """Show the findings by status. Passes with nothing to say share one row."""
    statuses = report.by_check()
    shown = [finding for finding in report.findings if verbose or _earns_a_row(finding, statuses[finding.check])]
    shown_ids = {finding.check for finding in shown}
    quiet_ids = [id for id, status in statuses.items() if status is Status.PASS and id not in shown_ids]
    label_width = max((len(LABELS[finding.status]) for finding in shown), default=len("pass"))
    id_width = max((len(printable(id)) for id in shown_ids), default=0)
    room = WIDTH - label_width - GAP

    rows = []
    for status, label in LABELS.items():
        prefix = label.ljust(label_width + GAP)
        findings = [finding for finding in shown if finding.status is status]
        for group in _sharing_rows(findings, verbose):
            lines = _summary_lines(group, id_width, room)
            if verbose:
                for note in group[0].notes:
                    lines += wrap(note, "- ", width=room)
            rows += after(prefix, lines)
        if status is Status.PASS and quiet_ids:
            rows.append(prefix + _on_one_line(quiet_ids, room))
    return rows


def _earns_a_row(finding: Finding, status_of_check: Status) -> bool:
    if finding.status.severity > Status.PASS.severity:
        return True
    return finding.notable and status_of_check is Status.PASS


def _sharing_rows(findings: list[Finding], verbose: bool) -> list[list[Finding]]:
    """Group the findings by row. Unknowns with one reason share a row, but for --verbose."""
    rows: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        if finding.status is Status.UNKNOWN and not verbose:
            rows.setdefault(finding.summary, []).append(finding)
        else:
            rows[number] = [finding]
    return list(rows.values())


def _summary_lines(group: list[Finding], id_width: int, room: int) -> list[str]:
    """Write a row's ids and summary. Of several ids, as many are named as take no further line."""
    summary = group[0].summary
    ids = list(dict.fromkeys(finding.check for finding in group))
    if len(ids) == 1:
        return wrap(summary, printable(ids[0]).ljust(id_width + GAP), width=room)
    ways = [wrap(f"{listing(ids, most)}: {summary}", width=room) for most in (3, 2, 1)]
    return min(ways, key=len)


def _on_one_line(ids: list[str], room: int) -> str:
    for most in range(len(ids), 0, -1):
        line = printable(listing(ids, most))
        if len(line) <= room:
            return line
    return count(len(ids), "check")


def _details(report: Report) -> Iterator[str]:
    """Give each cause and fix once."""
    unsettled = [finding for finding in _having(report, Status.UNKNOWN) if not _is_short(finding.fix)]
    said = {("", "")}
    pasted: set[str] = set()
    for finding in [*_having(report, Status.FAIL, Status.WARN), *unsettled]:
        if (finding.cause, finding.fix) in said:
            continue
        said.add((finding.cause, finding.fix))
        if finding.cause:
            lead, fix = finding.cause, _without_repeats(finding.fix, pasted)
        elif finding.fix.startswith("  "):
            lead, fix = "", finding.fix
        else:
            lead, _, fix = finding.fix.partition("\n")
        yield from wrap(f"{finding.check}: {lead}", rest="  ")
        yield from advice(fix)


def _without_repeats(fix: str, pasted: set[str]) -> str:
    """Refer back to several lines for pasting that were shown already, and add new ones to `pasted`."""
    for block in re.findall(r":(?:\n  .*){2,}", fix):
        if block in pasted:
            fix = fix.replace(block, " (as above).")
        pasted.add(block)
    return fix


def _is_short(fix: str) -> bool:
    return len(fix) <= SHORT_FIX and "\n" not in fix and not fix.startswith("  ")


def _closing(report: Report) -> list[str]:
    """Write what was not tried, and then the verdict, which keeps to one line."""
    lines = []
    if not report.blockers:
        lines = _untried(report)
    elif report.bypass:
        lines = [f"To launch anyway: {report.bypass}"]
    verdict = f"{_outcome(report)}: {_counts(report)}"
    seconds = f"({report.seconds:.1f} s)"
    more = _how_to_check_more(report)
    if not more:
        return [*lines, f"{verdict} {seconds}"]
    whole = f"{verdict}: {more} {seconds}"
    if len(whole) <= WIDTH:
        return [*lines, whole]
    return [*lines, *wrap(f"To check more: {more}", rest="  "), f"{verdict} {seconds}"]


def _how_to_check_more(report: Report) -> str:
    """Join the short fixes of the unknowns. Those in the form that `unknown` asks for become one list of flags."""
    flags, others = [], []
    for fix in dict.fromkeys(finding.fix for finding in _having(report, Status.UNKNOWN)):
        if not fix or not _is_short(fix):
            continue
        if fix.startswith("pass --"):
            flags.append(fix.removeprefix("pass "))
        else:
            others.append(fix)
    if flags:
        others.insert(0, f"pass {listing(flags)}")
    return printable(", ".join(others))


def _untried(report: Report) -> list[str]:
    text = report.untried
    if report.options.only:
        text += " --only left out the other checks."
    elif report.options.skip:
        text += f" Skipped: {listing(report.options.skip, 3)}."
    if not text:
        return []
    return wrap(text.strip())


def _outcome(report: Report) -> str:
    """Name the outcome. Reading can't show that a job is ready: without a smoke run, nothing blocks it at best."""
    if report.blockers:
        return "Not ready"
    if report.smoke_passed:
        return "No blockers" if report.saw_little else "Ready"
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
