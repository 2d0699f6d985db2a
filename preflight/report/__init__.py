"""The outcome of an inspection, and one module per format that shows it."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from preflight.core.findings import Finding, Status, worst
from preflight.facts.request import Options

FORMATS = ("table", "json", "junit", "prometheus", "nagios")


@dataclass(frozen=True, kw_only=True)
class Report:
    """Findings, free of secrets, with what they are about."""

    findings: tuple[Finding, ...]
    host: str = ""
    job: Mapping[str, Any] | None = None  # None in a spot check
    title: str = ""  # the job and the hardware in one line
    sources: Mapping[str, str] = field(default_factory=dict)  # where each value of `job` came from
    untried: str = ""  # a sentence on how deep the inspection went
    job_hidden: bool = False  # the command shows next to nothing of its job
    bypass: str = ""  # the command that launches the job in spite of its blockers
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
    def node_warnings(self) -> tuple[Finding, ...]:
        """The warnings that are an admin's to mend."""
        return tuple(finding for finding in self.findings if finding.status is Status.WARN and finding.fault == "node")

    @property
    def ready(self) -> bool:
        return not self.blockers

    @property
    def saw_little(self) -> bool:
        """Whether next to nothing was checked: the job is hidden, or most checks could judge nothing."""
        judging = (Status.PASS, Status.WARN, Status.FAIL)
        judged = {finding.check for finding in self.findings if finding.status in judging}
        unseen = {finding.check for finding in self.findings if finding.status is Status.UNKNOWN} - judged
        return self.job_hidden or not judged or len(unseen) > len(judged)

    @property
    def smoke_passed(self) -> bool:
        """Whether the job was really run, to its end. A script's launches must all have been."""
        statuses = {finding.status for finding in self.findings if finding.check == "smoke"}
        return Status.PASS in statuses and statuses <= {Status.PASS, Status.WARN}

    def by_check(self) -> dict[str, Status]:
        """Return the worst status of each check."""
        statuses: dict[str, Status] = {}
        for finding in self.findings:
            statuses[finding.check] = worst((finding.status, statuses.get(finding.check, Status.SKIP)))
        return statuses

    def render(self, format: str = "table", verbose: bool = False) -> str:
        """Write the report in one of `FORMATS`."""
        if format not in FORMATS:
            raise ValueError(f"format {format!r} is not one of {', '.join(FORMATS)}")
        return str(importlib.import_module(f"{__name__}.{format}").render(self, verbose))

    def __str__(self) -> str:
        return self.render()
