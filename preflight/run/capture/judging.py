"""Makes one report of a script: its own flaws, and the findings of each launch that it makes."""

import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from preflight.allocation import scheduler_line
from preflight.cluster.snapshots.replay import Replay
from preflight.cluster.snapshots.storage import Snapshot
from preflight.core.findings import Finding, Status, flagged, unknown
from preflight.core.plugins import Unavailable
from preflight.core.text import listing, quote, shorten
from preflight.facts.batch import Submission
from preflight.facts.command import Problem
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.request import TIMEOUT
from preflight.inspection import Inspection
from preflight.job import shell
from preflight.job.command import ELSEWHERE, is_launcher
from preflight.job.launchers import SHELLS
from preflight.job.schedulers import BY_COMMAND
from preflight.job.schedulers.records import PartitionNode, Request
from preflight.report import Report
from preflight.run.capture.launches import LaunchJudge, distinct
from preflight.run.capture.running import CapturedLaunch, Failure, Outcome, describe_gpus, line_of, run_script
from preflight.system.files import read_if_possible
from preflight.system.sandbox import Sandbox
from preflight.verdict import Circumstances, settle

MOST_LAUNCHES = 8
SECONDS_TO_SET_UP = 20.0  # for the sandbox
RAN = "The shell script ran in a sandbox."
DEFINES_CONDA = 'source "$(conda info --base)/etc/profile.d/conda.sh"'
SHELL_ERROR = re.compile(r"(line [0-9]+: )?\S+: (No such file or directory|(command )?not found|unbound variable)$")
IS_OF_MODULES = re.compile(r"(module|ml) ")
ACTIVATES = re.compile(
    r"(conda|mamba|micromamba) +activate\b|(source|\.) +\S*(activate|conda\.sh)\b|(module +(load|add)|ml) "
)


@dataclass
class ScriptInspection(Inspection):
    """The inspection of a command that is a shell script, or submits one."""

    snapshot: Snapshot | None = None
    spooled: str = ""  # the path of the batch script's copy, once it is made

    @property
    def batch(self) -> Request | None:
        """The request, where the script is a batch job's."""
        if self.request and self.request.submits:
            return self.request
        return None

    def report(self) -> Report:
        """Run the script, and judge it with its launches."""
        findings = self._flaws_of_text()
        cannot_start = any(finding.status is Status.FAIL for finding in findings) and not self.batch
        if cannot_start or (self.batch and self.batch.script is None):
            return self._merged(findings, [])
        if self.batch and not self.batch.understood:
            return self._merged([*findings, _unknown("the script was not run, since it is not seen to be one job")], [])

        timeout = self.options.timeout or TIMEOUT
        self.engine.announce(timeout + SECONDS_TO_SET_UP)
        folder = self.batch.folder(self.environ) if self.batch else self.environ.cwd
        try:
            sandbox = Sandbox(folder, paths=[*self.command.words, *self._paths_in_script()])
        except Unavailable as gap:
            return self._merged([*findings, _unknown(gap.reason, fix=gap.fix)], [])
        with sandbox:
            outcome = run_script(sandbox, *self._start(sandbox.scratch), self._order(), timeout)
            return self._judge_outcome(outcome, findings, folder)

    def _flaws_of_text(self) -> list[Finding]:
        """Judge what needs no run: the request, and the script's text."""
        if self.batch:
            checks = [check for check in self.catalog.checks if check.facts_needed == {Submission}]
            self.engine.gather(Job)
            findings = self.judge([check for check in checks if self.options.wants(check.id)])
            return [finding for finding in findings if finding.status is not Status.SKIP]
        return [_of_problem(problem) for problem in self._problems_of_shell_script()]

    def _shell_script(self) -> str | None:
        """Name the file in a command such as `bash x.sh` or `./x.sh`."""
        if self.command.elsewhere or self.request:
            return None
        program, *arguments = self.command.inner
        if os.path.basename(program) in SHELLS:
            return arguments[0] if arguments and not arguments[0].startswith(("-", "+")) else None
        return program if "/" in program and program.endswith((".sh", ".bash")) else None

    def _problems_of_shell_script(self) -> Iterator[Problem]:
        name = self._shell_script()
        if name is None:
            return
        try:
            text = shell.read_script(name, self.environ.path(name))
        except shell.Unreadable as error:
            if error.problem.certain:
                yield error.problem
            return
        if "\r\n" in text:
            problem = shell.windows_line_ends(name, "The shell takes each carriage return for part of a word.")
            yield problem._replace(certain="\\\r\n" in text)
        elif os.path.basename(self.command.inner[0]) in ("bash", "sh") or shell.is_for_bash(text):
            yield from shell.syntax_errors(name, text)
            yield from shell.spaces_after_backslash(name, text)

    def _paths_in_script(self) -> list[str]:
        """List the absolute paths that the script names, where it may want to write."""
        name = self._shell_script()
        text = read_if_possible(self.environ.path(name)) if name else ""
        if self.batch:
            text = self.batch.script or ""
        return re.findall(r"(?<![\w/.}#!])/[\w./-]+", text)

    def _start(self, scratch: Path) -> tuple[Sequence[str], dict[str, str]]:
        """Give the script's command line and its variables."""
        if self.batch is None:
            if self.request:
                return [self.request.command, *scheduler_line(self.command)[1:]], dict(self.environ.variables)
            argv = self.command.words if self.command.runner else self.command.inner
            return ["env", *argv], dict(self.environ.variables)
        batch = self.batch
        text = batch.script or ""
        script = scratch / "spool/job/slurm_script"  # as Slurm does, so that $0 leads nowhere here too
        script.parent.mkdir(parents=True)
        script.write_text(text)
        script.chmod(0o700)
        self.spooled = str(script)
        name = os.path.basename(batch.argv[0]) if batch.path else "wrap"
        scheduler = BY_COMMAND[batch.command]
        variables = scheduler.load().without_job(self.environ.variables)
        variables |= scheduler.load_submission().exported(batch)
        variables |= scheduler.load().job_variables(batch.allocation, self.environ.cwd, name)
        return [self.spooled, *batch.argv[1:]], variables

    def _order(self) -> dict[str, Any]:
        """Tell the stand-ins what the job has."""
        try:
            gpus = self.engine.get(Gpus).devices
        except Unavailable:
            gpus = ()
        allocation = self.batch.allocation if self.batch else None
        node = self.request.node if self.request else PartitionNode()
        return {"gpus": describe_gpus(gpus[: allocation and allocation.gpus]), "allocation": allocation, "node": node}

    def _judge_outcome(self, outcome: Outcome, findings: list[Finding], folder: Path) -> Report:
        launches = distinct(outcome.launches)
        if self.batch:  # what it submits is another job, and may be this one again
            launches = [launch for launch in launches if launch.argv[0] != self.batch.command]
        if any(_has_blank_argument(launch.argv) for launch in launches):
            findings, cut_short = _with_continuation_confirmed(findings)
            launches = [launch for launch in launches if not (cut_short and _has_blank_argument(launch.argv))]

        if self.spooled:
            findings += _in_spool(launches, str(Path(self.spooled).parents[1]))

        lines = {failure: line_of(failure, folder) for failure in outcome.failures}
        activations = {failure: line for failure, line in lines.items() if ACTIVATES.match(line)}
        explained = {failure for failure, line in lines.items() if ACTIVATES.match(line) or IS_OF_MODULES.match(line)}
        if activations:
            findings.append(self._not_activated(outcome, *next(iter(activations.items())), explained))
        has_failed = any(finding.status is Status.FAIL and finding.check == "launch" for finding in findings)
        if outcome.code is None:
            findings.append(_unknown("the script was stopped at the deadline", fix="raise --timeout"))
        elif not launches and not has_failed:
            findings.append(self._no_launch(outcome))
        if len(launches) > MOST_LAUNCHES:
            findings.append(_unknown(f"only the first {MOST_LAUNCHES} of {len(launches)} launches were judged"))

        judge = LaunchJudge(self, self.snapshot, outcome, explained, run_submitted=with_script_run)
        return self._merged(findings, [judge.report(launch) for launch in launches[:MOST_LAUNCHES]])

    def _not_activated(self, outcome: Outcome, failure: Failure, line: str, explained: set[Failure]) -> Finding:
        ends_the_job = outcome.code not in (0, None) and not outcome.launches and outcome.failures[-1] == failure
        programs = [shutil.which(each.argv[0], path=each.env.get("PATH")) for each in outcome.launches]
        ends_the_job = ends_the_job or (bool(programs) and not any(programs))
        earlier = outcome.failures[: outcome.failures.index(failure)]
        may_be_our_doing = failure.after_a_guess or not explained.issuperset(earlier)
        place = f"line {failure.line} of {self._name_of(failure.script)}"
        if may_be_our_doing:
            return _unknown(f"{place} fails to activate the environment, perhaps only in the sandbox")
        consequence = "The job would die of it" if ends_the_job else "The job would go on with other packages"
        line = re.split("[;&|]", line)[0].strip()
        fix = f"Mend it until it works in a new shell:\n  bash -c {quote(line)}"
        if line.startswith(("conda", "mamba")):
            fix = f"Check its name, and define the command above it:\n  {DEFINES_CONDA}"
        if line.startswith("source") and self.batch and (self.batch.script or "").startswith("#!/bin/sh\n"):
            fix = f"Check its path. Also, sh may lack `source`, so write:\n  .{line.removeprefix('source')}"
        is_a_module = bool(IS_OF_MODULES.match(line))  # a compute node may have modules that this one lacks
        finding = flagged(
            f"the environment doesn't activate: {shorten(line, 50)}",
            certain=ends_the_job and not is_a_module and self.snapshot is None,
            cause=f"That is {place}. {consequence}, unless its node has what this machine lacks.",
            fix=fix,
            of_request=True,
        )
        return replace(finding, check="launch")

    def _name_of(self, script: str) -> str:
        return self.batch.name if self.batch and script == self.spooled else script

    def _no_launch(self, outcome: Outcome) -> Finding:
        fix = "To check one, put `preflight run --` before it in the script."
        if outcome.code == 0:
            return _unknown("the script made no launch that we know", fix=fix)
        cause = "The sandbox has no network, GPU or daemon, which may be why."
        if error := SHELL_ERROR.search(outcome.last_words):  # other output may hold a secret of the script's
            cause += f" The last error was: {shorten(error[0], 200)}"
        elif outcome.failures:
            last = outcome.failures[-1]
            cause += f" The last to fail was line {last.line} of {self._name_of(last.script)}."
        return _unknown(f"the script ended with status {outcome.code} before any launch", cause=cause, fix=fix)

    def _merged(self, own: list[Finding], reports: list[Report]) -> Report:
        """Join the launches' reports, under the heading of the first that is stopped."""
        own = [finding for finding in own if self.options.wants(finding.check)]
        # These were seen on this machine, wherever the job runs.
        base = self.summary(settle(own, Circumstances(options=self.options)))
        seconds = time.monotonic() - self.started
        if not reports:
            return replace(base, title="", untried="No launch of the script was judged.", job_hidden=True)
        findings = [*base.findings, *_each_once(reports)]
        lead = min(reports, key=lambda report: (report.ready, report.job_hidden))
        untried = f"{RAN} {lead.untried.removeprefix(RAN).strip()}"
        return replace(lead, findings=tuple(findings), untried=untried, seconds=seconds)


def with_script_run(inspection: Inspection) -> Inspection:
    """Give an inspection that runs the command in the sandbox, unless it is a launch already, or runs out of reach."""
    command, request = inspection.command, inspection.request
    if request:
        hides_its_launch = request.submits or not command.inner
    else:
        is_out_of_reach = any(wrapper in ELSEWHERE for wrapper in command.wrappers)
        is_a_launch = not command.inner or is_launcher(command.inner[0]) or command.inner[0].endswith(".py")
        hides_its_launch = not is_out_of_reach and not is_a_launch
    if not hides_its_launch:
        return inspection
    shared = {field.name: getattr(inspection, field.name) for field in fields(Inspection)}
    return ScriptInspection(**shared, snapshot=inspection.snapshot if isinstance(inspection, Replay) else None)


def _each_once(reports: list[Report]) -> Iterator[Finding]:
    """Yield each finding once. A problem that not all launches have says whose it is."""
    launches: dict[tuple[str, Status, str], list[int]] = {}
    first: dict[tuple[str, Status, str], Finding] = {}
    for number, report in enumerate(reports, start=1):
        for finding in report.findings:
            key = (finding.check, finding.status, finding.summary)
            first.setdefault(key, finding)
            launches.setdefault(key, []).append(number)
    for key, finding in first.items():
        numbers = list(dict.fromkeys(launches[key]))
        is_shown = finding.notable or finding.status in (Status.WARN, Status.FAIL)
        if is_shown and len(numbers) < len(reports):
            finding = replace(finding, summary=f"launch {listing(numbers)}: {finding.summary}")
        yield finding


def _in_spool(launches: Sequence[CapturedLaunch], spool: str) -> list[Finding]:
    """Warn of a launch that looks for its files beside the batch script."""
    if not any(spool in word for launch in launches for word in [str(launch.cwd), *launch.argv]):
        return []
    problem = Problem(
        summary="the launch uses the batch script's own folder",
        cause="Slurm runs a copy of the script from its spool, so $0 and BASH_SOURCE lead to none of your files.",
        fix='Start from where it was submitted:\n  cd "$SLURM_SUBMIT_DIR"',
        certain=False,
    )
    return [_of_problem(problem)]


def _has_blank_argument(argv: Sequence[str]) -> bool:
    return bool(re.fullmatch(r"\s+(#.*)?", argv[-1]) or any(re.fullmatch(r"\s+#.*", word) for word in argv))


def _with_continuation_confirmed(findings: list[Finding]) -> tuple[list[Finding], bool]:
    """Raise the warning of a space after a backslash, now that a launch is seen to end in that space."""
    confirmed = [
        replace(finding, status=Status.FAIL) if finding.cause == shell.CUT_SHORT else finding for finding in findings
    ]
    return confirmed, confirmed != findings


def _of_problem(problem: Problem) -> Finding:
    finding = flagged(problem.summary, certain=problem.certain, cause=problem.cause, fix=problem.fix)
    return replace(finding, check="launch")


def _unknown(summary: str, **details: Any) -> Finding:
    return unknown(summary, check="launch", **details)
