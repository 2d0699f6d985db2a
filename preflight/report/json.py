"""The report for programs. Its schema is docs/schemas/report.json."""

import json
from typing import Any

from preflight.core.findings import Finding
from preflight.report import Report
from preflight.version import VERSION

SCHEMA = 1


def finding_record(finding: Finding) -> dict[str, Any]:
    return {
        "check": finding.check,
        "status": finding.status.value,
        "fault": finding.fault,
        "summary": finding.summary,
        "cause": finding.cause or None,
        "fix": finding.fix or None,
        "transient": finding.transient,
        "notes": list(finding.notes),
        "data": _strict_json(dict(finding.data)),
    }


def _strict_json(data: dict[str, Any]) -> Any:
    """Turn what JSON can't hold into text, and NaN and infinity into null."""
    return json.loads(json.dumps(data, default=str), parse_constant=lambda constant: None)


def record(report: Report) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "version": VERSION,
        "verdict": report.verdict.value,
        "ready": report.ready,
        "host": report.host,
        "seconds": round(report.seconds, 3),
        "job": None if report.job is None else dict(report.job),
        "sources": dict(report.sources),
        "findings": [finding_record(finding) for finding in report.findings],
    }


def render(report: Report, verbose: bool = False) -> str:
    return json.dumps(record(report), indent=2, default=str) + "\n"
