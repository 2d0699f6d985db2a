"""One inspection, from a command line to a report."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preflight.catalog import Catalog, discover
from preflight.core.findings import Finding, skipped, unknown
from preflight.core.plugins import Check, NotApplicable, Unavailable
from preflight.core.redaction import redact, redact_all, secrets_in
from preflight.engine import Engine
from preflight.facts.batch import Allocation, Submission
from preflight.facts.command import Command
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Driver, Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.observed import Observed
from preflight.facts.recipe import Recipe
from preflight.facts.request import LATE_CHECKS, TIMEOUT, Environ, Options
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job import schedulers
from preflight.job.command import read_command
from preflight.report import Report
from preflight.report.heading import job_record, job_sources, title
from preflight.report.scope import job_is_hidden, what_was_not_tried
from preflight.settings import Misuse, no_such, options_from, parse_all
from preflight.settings.void import void_options
from preflight.system.files import working_folder
from preflight.verdict import Circumstances, UnseenWork, settle

if TYPE_CHECKING:
    from preflight.facts.rehearsal import Rehearsal
    from preflight.job.schedulers.records import Request


@dataclass(eq=False, repr=False)
class Inspection:
    """A job and a machine, ready to be judged. `prepare` makes one."""

    command: Command
    environ: Environ
    options: Options
    catalog: Catalog
    engine: Engine
    started: float = field(default_factory=time.monotonic)
    rehearsal: "Rehearsal | None" = None  # once --live has made one
    request: "Request | None" = None  # of a line that begins with a scheduler's command
    unseen_work: UnseenWork | None = None  # of the shell script that makes this launch
    login_node: bool = False  # --smoke has found that the job wants GPUs, and this machine has none
    is_replay: bool = False  # the node is a snapshot

    def report(self) -> Report:
        """Run each check once, and settle the findings."""
        not_asked = _late_checks_not_asked(self.options)
        checks = [check for check in self.catalog.checks if self.options.wants(check.id) and check.id not in not_asked]
        if self.options.late_checks:
            from preflight.late import judge_in_rounds

            findings = judge_in_rounds(self, checks)
        else:
            findings = self.judge(checks)
        return self.summary(self.settle(findings + self.unjudged()))

    def judge(self, checks: list[Check[...]]) -> list[Finding]:
        """Run these checks, and return their findings as they gave them."""
        findings = self.engine.judge(checks, also=(Job, Training, Host))
        return [self._with_edits_written(finding) for finding in findings]

    def _with_edits_written(self, finding: Finding) -> Finding:
        if not finding.steps:
            return finding
        from preflight.job.edits import write_fix

        known = self.engine.known
        return write_fix(finding, known(Job), known(Training), described=not self.command.words)

    def unjudged(self) -> list[Finding]:
        """Account for the checks that don't run: those that did not load, and late ones that were not asked for."""
        findings = []
        ids = self.catalog.ids
        may_be_in_any_plugin = any(id not in ids for id in self.options.only)
        for id, reason in self.catalog.broken.items():
            if may_be_in_any_plugin or self.options.wants(id):
                findings.append(unknown(reason, check=id))
        for id in _late_checks_not_asked(self.options):
            if self.options.wants(id) and id in ids:
                findings.append(replace(skipped(f"pass --{LATE_CHECKS[id]}"), check=id))
        return findings

    def settle(self, findings: Iterable[Finding]) -> list[Finding]:
        """Apply the rules of the verdict, by what is known so far."""
        return settle(findings, self.circumstances())

    def circumstances(self) -> Circumstances:
        """Collect what the rules of the verdict weigh findings against."""
        job = self.engine.known(Job)
        return Circumstances(
            options=self.options,
            rehearsal=self.rehearsal,
            elsewhere=self.command.elsewhere,
            allocation=self.engine.known(Allocation),
            unseen_work=self.unseen_work,
            job_doubt=job.doubt if job else "",
            login_node=self.login_node,
        )

    def summary(self, findings: Iterable[Finding]) -> Report:
        """Make a report of settled findings, headed by the facts that have been read."""
        known = self.engine.known
        job, training, script, host = known(Job), known(Training), known(Script), known(Host)
        findings = tuple(self.safe(findings))
        smoke = next((finding for finding in findings if finding.check == "smoke"), None)
        secrets = self._secrets()
        record, sources = None, {}
        if job:
            record = redact_all(job_record(job, training), secrets)
            sources = redact_all(job_sources(job, training), secrets)
        return Report(
            findings=findings,
            host=host.name if host else os.uname().nodename,
            job=record,
            title=redact(title(job, training, known(Model), known(Gpus), host), secrets),
            sources=sources,
            untried=what_was_not_tried(self.command, job, script, known(Recipe), smoke),
            job_hidden=not known(Observed) and job_is_hidden(self.command, job, script, training),
            seconds=time.monotonic() - self.started,
            options=self.options,
        )

    def safe(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return the findings without tokens and passwords."""
        secrets = self._secrets()
        return [_redacted(finding, secrets) for finding in findings]

    def _secrets(self) -> set[str]:
        """Collect the caller's secrets, and those that the job's own files set."""
        secrets = secrets_in(self.environ.variables, self.command.words)
        if job := self.engine.known(Job):
            secrets |= secrets_in(job.env)
        if training := self.engine.known(Training):
            secrets |= secrets_in({name: value for name, value in training.arguments.items() if isinstance(value, str)})
        return secrets


def _redacted(finding: Finding, secrets: set[str]) -> Finding:
    return replace(
        finding,
        summary=redact(finding.summary, secrets),
        cause=redact(finding.cause, secrets),
        fix=redact(finding.fix, secrets),
        data=redact_all(finding.data, secrets),
        notes=tuple(redact_all(finding.notes, secrets)),
    )


def _late_checks_not_asked(options: Options) -> list[str]:
    asked = options.late_checks
    return [id for id in LATE_CHECKS if id not in asked]


def prepare(
    argv: Sequence[str] = (),
    options: Options | None = None,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    given: Mapping[type, object] | None = None,
    machine: Mapping[type, object] | None = None,
) -> Inspection:
    """Set an inspection up. `given` facts are not probed. With `machine`, a snapshot's facts, this one isn't read."""
    started = time.monotonic()
    options = options or Options()
    if env is None:
        env = os.environ
    command, environ = read_command(argv, env, working_folder() / (cwd or ""))

    facts: dict[type, object] = {Observed: NotApplicable("pass --smoke")}
    facts |= dict.fromkeys((Submission, Allocation), NotApplicable("no scheduler is asked"))
    given = dict(given or {})
    request = None
    if command.elsewhere in schedulers.BY_COMMAND and Allocation not in given:
        from preflight.allocation import facts_of_request, request_of, scheduler_line

        request = request_of(scheduler_line(command), environ, options, machine)
        given = facts_of_request(request, environ, machine) | given
    elsewhere = None
    if machine is not None:
        facts.update(machine)
        command = replace(command, elsewhere=None)
        elsewhere = Unavailable("a snapshot doesn't hold this", "run preflight on that node")
    elif command.elsewhere:
        elsewhere = Unavailable(f"the job runs behind {command.elsewhere}, not here")
    elif Allocation in given:
        elsewhere = Unavailable("the job's node was not seen", "pass --machine")
    facts.update({Command: command, Environ: environ, Options: options})
    facts.update(given)

    catalog = Catalog()
    left = _time_for_reading(options) - (time.monotonic() - started)
    engine = Engine(catalog, facts, timeout=left, elsewhere=elsewhere)
    if Gpus not in facts:
        _ask_the_driver(engine, catalog, options)
    discover((options.timeout or TIMEOUT) / 3, catalog, without=_late_checks_not_asked(options))
    _refuse_unknown_ids(options, catalog)
    return Inspection(command, environ, options, catalog, engine, started, request=request)


def _ask_the_driver(engine: Engine, catalog: Catalog, options: Options) -> None:
    """Start the slowest probes, which answer while the rest loads."""
    catalog.load("gpus", "preflight.probes.gpus")
    engine.begin(Driver)
    if not options.only and not options.skip:  # else CUDA may not be wanted
        catalog.load("cuda", "preflight.probes.cuda")
        engine.begin(CudaDriver)


def _time_for_reading(options: Options) -> float:
    """Return the seconds for the checks that only read. Most of a long timeout is kept for the late ones."""
    timeout = options.timeout or TIMEOUT
    if options.late_checks:
        return max(min(timeout, TIMEOUT), timeout / 3)
    return timeout


def _refuse_unknown_ids(options: Options, catalog: Catalog) -> None:
    if catalog.broken:  # any id may belong to a plugin that didn't load
        return
    named = {
        "--only": options.only,
        "--skip": options.skip,
        "--warn-only": options.warn_only,
        "--strict": options.strict,
    }
    for flag, ids in named.items():
        for id in ids:
            if id not in catalog.ids:
                raise Misuse(f"{flag}: {no_such('check', id, catalog.ids)} See `preflight list`.")


def inspect(
    command: str | Sequence[str] = (),
    *,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Judge a launch command on this machine; with no command, the machine alone.

    `options` are those of the command line, as in `skip=["cpu"]` and `model="7B"`. No settings file is read.
    Raises `ValueError` for a bad option, and warns of one that another makes void.
    """
    import shlex

    if isinstance(command, str):
        argv = shlex.split(command)
    else:
        argv = [os.fspath(word) for word in command]
    parsed = options_from(parse_all(options, "inspect()"))
    for notice in void_options(parsed, typed=options):
        warnings.warn(notice, stacklevel=2)
    return prepare(argv, parsed, env=env, cwd=Path(cwd or "")).report()
