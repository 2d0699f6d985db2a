"""The outcome of an inspection, and one module per format that shows it."""

import importlib
from collections.abc import Mapping
from dataclasses import field
from typing import Any

from preflight.facts.request import Options
from preflight.findings import Finding, Status, worst
from preflight.records import dataclass

FORMATS = ("table", "json", "junit", "prometheus", "nagios")


@dataclass(frozen=True, kw_only=True)
class Report:
    """Findings, free of secrets, with what they are about."""

    findings: tuple[Finding, ...]
    host: str = ""
    job: Mapping[str, Any] | None = None  # None in a spot check
    title: str = ""  # the job and the hardware in one line
    sources: Mapping[str, str] = field(default_factory=dict)  # where each value of `job` came from
    seconds: float = 0.0
    options: Options = field(default_factory=Options, repr=False)

    @property
    def verdict(self) -> Status:
        return worst(finding.status for finding in self.findings)

    @property
    def blockers(self) -> tuple[Finding, ...]:
        """What stops the job, under `fail_on`, `warn_only` and `fault`."""
        return tuple(filter(self.options.stops, self.findings))

    @property
    def ready(self) -> bool:
        return not self.blockers

    def by_check(self) -> dict[str, Status]:
        """The worst status of each check."""
        statuses: dict[str, Status] = {}
        for finding in self.findings:
            statuses[finding.check] = worst((finding.status, statuses.get(finding.check, Status.SKIP)))
        return statuses

    def render(self, format: str = "table", verbose: bool = False) -> str:
        if format not in FORMATS:
            raise ValueError(f"format {format!r} is not one of {', '.join(FORMATS)}")
        return str(importlib.import_module(f"{__name__}.{format}").render(self, verbose))

    def __str__(self) -> str:
        return self.render()
