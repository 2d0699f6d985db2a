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
        "data": json.loads(json.dumps(dict(finding.data), default=str), parse_constant=lambda nan: None),
    }


def record(report: Report) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "version": VERSION,
        "verdict": report.verdict.value,
        "ready": report.ready,
        "host": report.host,
        "seconds": round(report.seconds, 3),
        "job": report.job and dict(report.job),
        "sources": dict(report.sources),
        "findings": [finding_record(finding) for finding in report.findings],
    }


def render(report: Report, verbose: bool = False) -> str:
    return json.dumps(record(report), indent=2, default=str) + "\n"
