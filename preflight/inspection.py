"""One inspection, from a command line to a report."""

import os
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from preflight.catalog import Catalog, discover
from preflight.core.findings import Finding, Status, skipped, unknown
from preflight.core.plugins import Check, NotApplicable, Unavailable
from preflight.core.redaction import redact, redact_all, secrets_in
from preflight.engine import Engine
from preflight.facts.command import Command
from preflight.facts.gpus import Driver, Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.peers import Peers, Vote
from preflight.facts.recipe import Recipe
from preflight.facts.rehearsal import Rehearsal
from preflight.facts.request import Environ, LocalBlockers, Options
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job.command import read_command
from preflight.probes.peers import AFTER_GATHERING, PeerSession
from preflight.report import Report
from preflight.report.heading import job_record, job_sources, title
from preflight.report.scope import job_is_hidden, what_was_not_tried
from preflight.settings import Misuse, no_such, options_from, parse_all
from preflight.system.files import working_folder
from preflight.verdict import Circumstances, settle

TIMEOUT, LIVE_TIMEOUT, PEERS_TIMEOUT = 10.0, 60.0, 600.0
# These wait for the other checks' results. With each: the flag that asks for it, and the facts that are read only then.
LATE_CHECKS = {"peers": ("--peers", (PeerSession, Peers)), "collective": ("--live", (Rehearsal,))}


@dataclass
class Inspection:
    command: Command
    environ: Environ
    options: Options
    catalog: Catalog
    engine: Engine
    started: float = field(default_factory=time.monotonic)

    def report(self) -> Report:
        """Run the checks."""
        wanted = self.options.wants
        ordinary = [check for check in self.catalog.checks if wanted(check.id) and check.id not in LATE_CHECKS]
        flags = {"peers": self.options.peers, "collective": self.options.live}
        asked = [id for id in LATE_CHECKS if wanted(id) and flags[id]]
        for flag, facts in LATE_CHECKS.values():
            for fact in facts:
                self.engine.give(fact, NotApplicable(f"pass {flag}"))
        findings = self._judge(ordinary)
        missed = not set(self.options.only) <= set(self.catalog.ids)
        rest = [unknown(reason, check=id) for id, reason in self.catalog.broken.items() if missed or wanted(id)]
        rest += [
            replace(skipped(f"pass {flag}"), check=id)
            for id, (flag, _) in LATE_CHECKS.items()
            if wanted(id) and id not in asked and id in self.catalog.ids
        ]
        if asked:
            rest = self._with_late_checks(asked, findings, rest)
        return self.summary(settle(findings + rest, self.circumstances()))

    def _with_late_checks(self, ids: list[str], findings: list[Finding], rest: list[Finding]) -> list[Finding]:
        """Meet and rehearse; let the proof overrule the ordinary checks; and only then vote, on the final findings."""
        late = [check for check in self.catalog.checks if check.id in ids]
        voting = [check for check in late if any(need.fact is Vote for need in check.needs)]
        for id in ids:
            for fact in LATE_CHECKS[id][1]:
                self.engine.forget(fact)
        self._stand(findings)
        rest = self._judge([check for check in late if check not in voting]) + rest
        if (room := self.engine.known(PeerSession)) and room.meeting:
            self._stand(findings + rest)
            rest = [finding for finding in self._judge(voting) if finding.status is not Status.SKIP] + rest
        return rest

    def _stand(self, findings: list[Finding]) -> None:
        """Say what stops this node so far, and give the next checks all the time that is left."""
        settled = settle(findings, self.circumstances())
        self.engine.give(LocalBlockers, LocalBlockers(tuple(filter(self.options.stops, self.safe(settled)))))
        self.engine.allow(max(self._long_timeout(), 1.0))

    def summary(self, findings: Iterable[Finding]) -> Report:
        """A report of these findings, headed by the facts that have been read."""
        known, secrets = self.engine.known, self._secrets()
        job, training, host = known(Job), known(Training), known(Host)
        script = known(Script)
        return Report(
            findings=tuple(self.safe(findings)),
            host=host.name if host else os.uname().nodename,
            job=redact_all(job_record(job, training), secrets) if job else None,
            title=redact(title(job, training, known(Model), known(Gpus), host), secrets),
            sources=redact_all(job_sources(job, training), secrets) if job else {},
            untried=what_was_not_tried(self.command, job, script, known(Recipe)),
            job_hidden=job_is_hidden(self.command, job, script, training),
            seconds=time.monotonic() - self.started,
            options=self.options,
        )

    def safe(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings without tokens and passwords."""
        secrets = self._secrets()
        return [
            replace(
                finding,
                **{name: redact_all(getattr(finding, name), secrets) for name in ("summary", "cause", "fix", "data")},
                notes=tuple(redact_all(finding.notes, secrets)),
            )
            for finding in findings
        ]

    def _secrets(self) -> set[str]:
        """Those of the caller, and those that the job's own files set."""
        secrets = secrets_in(self.environ.variables, self.command.words)
        if job := self.engine.known(Job):
            secrets |= secrets_in(job.env)
        if training := self.engine.known(Training):
            secrets |= secrets_in({name: value for name, value in training.arguments.items() if isinstance(value, str)})
        return secrets

    def _judge(self, checks: list[Check[...]]) -> list[Finding]:
        findings = self.engine.judge(checks, also=(Job, Training, Host))
        return [self._with_edits_written(finding) for finding in findings]

    def _with_edits_written(self, finding: Finding) -> Finding:
        if not finding.steps:
            return finding
        from preflight.job.edits import write_fix

        known = self.engine.known
        return write_fix(finding, known(Job), known(Training), described=not self.command.words)

    def circumstances(self) -> Circumstances:
        """Collect what the rules of the verdict weigh findings against."""
        job = self.engine.known(Job)
        return Circumstances(
            options=self.options,
            rehearsal=self.engine.known(Rehearsal),
            elsewhere=self.command.elsewhere,
            job_doubt=job.doubt if job else "",
        )

    def _long_timeout(self) -> float:
        job = self.engine.known(Job)
        meeting = (job.rendezvous_timeout if job else PEERS_TIMEOUT) + AFTER_GATHERING if self.options.peers else 0
        whole = self.options.timeout or meeting + LIVE_TIMEOUT * self.options.live
        return max(whole - (time.monotonic() - self.started), 0)


def prepare(
    words: Sequence[str] = (),
    options: Options | None = None,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    given: Mapping[type, object] | None = None,
    machine: Mapping[type, object] | None = None,
) -> Inspection:
    """Set an inspection up. `given` facts are not probed. With `machine`, a snapshot's facts, this one isn't read."""
    started, options = time.monotonic(), options or Options()
    timeout = options.timeout or TIMEOUT
    catalog = Catalog()
    command, environ = read_command(words, os.environ if env is None else env, working_folder() / (cwd or ""))
    elsewhere = None
    if machine is not None:
        command = replace(command, elsewhere=None)
        elsewhere = Unavailable("a snapshot doesn't hold this", "run preflight on that node")
    elif command.elsewhere:
        elsewhere = Unavailable(f"the job runs behind {command.elsewhere}, not here")
    facts = {**(machine or {}), Command: command, Environ: environ, Options: options, **(given or {})}
    first_part = timeout
    if options.live or options.peers:  # most of a long timeout is theirs
        first_part = max(min(timeout, TIMEOUT), timeout / 3)
    engine = Engine(catalog, facts, timeout=first_part - (time.monotonic() - started), elsewhere=elsewhere)
    if Gpus not in facts:  # the driver answers while the rest loads
        catalog.load("gpus", "preflight.probes.gpus")
        engine.begin(Driver)
    _refuse_unknown_ids(options, discover(timeout / 3, catalog))
    return Inspection(command, environ, options, catalog, engine, started)


def _refuse_unknown_ids(options: Options, catalog: Catalog) -> None:
    """Any id may belong to a plugin that didn't load."""
    for name in () if catalog.broken else ("only", "skip", "warn_only"):
        for id in getattr(options, name):
            if id not in catalog.ids:
                raise Misuse(f"--{name.replace('_', '-')}: {no_such('check', id, catalog.ids)} See `preflight list`.")


def inspect(
    command: str | Sequence[str] = (),
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Judge a launch command on this machine; with no command, the machine alone.

    `options` are those of the command line, as in `skip=["cpu"]` and `model="7B"`. No settings file is read.
    Raises `ValueError` for a bad option.
    """
    words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    return prepare(
        words, options_from(parse_all(options, "inspect()")), env=env, cwd=Path(cwd) if cwd else None
    ).report()
