"""Every rule that raises, lowers or overrules a finding, applied in one pass.

A check judges the facts that it asked for. These rules weigh its findings against what it can't know: what a
rehearsal showed later, whether this machine is where the job will run, and what the user asked for.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from preflight.core.findings import Finding, Status
from preflight.facts.batch import Allocation
from preflight.facts.request import Options

if TYPE_CHECKING:
    from preflight.facts.rehearsal import Rehearsal

SHARES_OUR_FILES = ("srun", "sbatch", "salloc", "qsub", "bsub", "sudo")
ABOUT_THE_SHARE = ("gpu-count", "host-memory", "cpu")  # these judge what a request would get
ABOUT_FILES = ("launch", "deepspeed-config")
# These hold on any machine that shares the job's files.
ABOUT_THE_JOB = (*ABOUT_FILES, "packages", "model-files", "data", "tokenizer", "resume", "smoke")


class UnseenWork(NamedTuple):
    """What a shell script would do before a launch, and we could not see."""

    reason: str
    checks: tuple[str, ...]  # whose findings it may undo


class Circumstances(NamedTuple):
    """All that the rules know, beside the finding."""

    options: Options = Options()
    rehearsal: "Rehearsal | None" = None
    elsewhere: str | None = None  # the command behind which the job runs, such as ssh
    allocation: Allocation | None = None  # what a scheduler's request would give the job
    unseen_work: UnseenWork | None = None
    job_doubt: str = ""  # why the job's ranks may not run here as we read them
    login_node: bool = False  # the job wants GPUs, and will run on another machine
    from_snapshot: bool = False
    files_elsewhere: bool = False  # the job's files may be on the snapshot's node only


def settle(findings: Iterable[Finding], circumstances: Circumstances) -> list[Finding]:
    """Return the findings as they count for the verdict. Give it the checks' own findings, not settled ones."""
    settled = []
    for finding in findings:
        for rule in RULES:
            finding = rule(finding, circumstances)
        settled.append(finding)
    return settled


def _overrule_prediction(finding: Finding, circumstances: Circumstances) -> Finding:
    """Turn a prediction of trouble into a pass where ranks really talked."""
    trial, rehearsal = finding.trial, circumstances.rehearsal
    if trial is None or trial.obstacle_seen or rehearsal is None:
        return finding
    if finding.status in (Status.SKIP, Status.PASS):
        return finding
    if not rehearsal.proves(trial.backend, between_nodes=trial.between_nodes):
        return finding
    return Finding(
        status=Status.PASS,
        check=finding.check,
        summary="the rehearsal passed",
        notes=(f"Predicted without it: {finding.summary}",),
        data=finding.data,
    )


def _weigh_obstacle(finding: Finding, circumstances: Circumstances) -> Finding:
    """Let the rehearsal decide whether an obstacle that we saw between nodes stops the job."""
    trial, rehearsal = finding.trial, circumstances.rehearsal
    if trial is None or not trial.obstacle_seen or rehearsal is None:
        return finding
    if rehearsal.backend != trial.backend or not rehearsal.spanned_nodes:
        return finding
    if rehearsal.passed:
        return replace(finding, status=Status.WARN, cause=f"{finding.cause} The rehearsal got by all the same.")
    return replace(finding, status=Status.FAIL, cause=f"{finding.cause} The rehearsal did not get by.")


def _allow_for_other_machine(finding: Finding, circumstances: Circumstances) -> Finding:
    """Lower what we saw here when the job runs behind another command."""
    elsewhere = circumstances.elsewhere
    judges_the_share = circumstances.allocation is not None and finding.check in ABOUT_THE_SHARE
    if not elsewhere or finding.of_request or judges_the_share:
        return finding
    if finding.check == "smoke":  # it weighs for itself whether this machine is to blame
        return finding
    if elsewhere in SHARES_OUR_FILES:
        return _at_most_warning(finding, f"since the job runs behind {elsewhere}")
    if finding.status in (Status.WARN, Status.FAIL):
        summary = f"the job runs behind {elsewhere}, with other files"
        return Finding(status=Status.UNKNOWN, check=finding.check, summary=summary)
    return finding


def _allow_for_unseen_node(finding: Finding, circumstances: Circumstances) -> Finding:
    """A request that suffices is no pass until a node is known to hold what it asks for."""
    allocation = circumstances.allocation
    if allocation is None or allocation.node_seen:
        return finding
    if finding.status is not Status.PASS or finding.check not in ABOUT_THE_SHARE:
        return finding
    summary = "the request suffices, but its node was not seen"
    return Finding(status=Status.UNKNOWN, check=finding.check, summary=summary, fix="pass --machine", data=finding.data)


def _allow_for_unseen_work(finding: Finding, circumstances: Circumstances) -> Finding:
    """Call unknown what a shell script may put right before its launch."""
    work = circumstances.unseen_work
    if work is None or finding.check not in work.checks or finding.of_request:
        return finding
    if finding.status not in (Status.WARN, Status.FAIL) or finding.data.get("about_files") is False:
        return finding
    return Finding(status=Status.UNKNOWN, check=finding.check, summary=f"{finding.summary}, but {work.reason}")


def _allow_for_login_node(finding: Finding, circumstances: Circumstances) -> Finding:
    """Set aside what we saw of a machine on which the job won't run."""
    if not circumstances.login_node or finding.check in ABOUT_THE_JOB or finding.status is Status.SKIP:
        return finding
    summary = "the job wants GPUs, and this machine has none"
    return Finding(status=Status.UNKNOWN, check=finding.check, summary=summary, fix="pass --machine")


def _allow_for_doubtful_job(finding: Finding, circumstances: Circumstances) -> Finding:
    """Lower failures of a job that may not run as we read it. The launcher itself does start here."""
    if circumstances.job_doubt and finding.check != "launch" and not finding.of_request:
        return _at_most_warning(finding, f"since {circumstances.job_doubt}")
    return finding


def _obey_warn_only(finding: Finding, circumstances: Circumstances) -> Finding:
    if finding.check in circumstances.options.warn_only:
        return _at_most_warning(finding, "by --warn-only")
    return finding


def _obey_strict(finding: Finding, circumstances: Circumstances) -> Finding:
    """Raise a warning to a failure. Its fault stays, so --fault node still passes over a node that is only busy."""
    options = circumstances.options
    is_strict = finding.check in options.strict and finding.check not in options.warn_only
    if not is_strict or finding.status is not Status.WARN:
        return finding
    cause = f"{finding.cause} This warning counts as a failure, by --strict."
    return replace(finding, status=Status.FAIL, cause=cause.strip())


def _allow_for_snapshot(finding: Finding, circumstances: Circumstances) -> Finding:
    """Lower what a snapshot can't prove: what was busy then may be free now, and files may be there but not here."""
    if circumstances.from_snapshot and finding.transient:
        return _at_most_warning(finding, "since it may have passed since the snapshot")
    if circumstances.files_elsewhere and finding.check in ABOUT_FILES and not finding.of_request:
        return _at_most_warning(finding, "since the job's files may be on that node only")
    return finding


def _at_most_warning(finding: Finding, reason: str) -> Finding:
    if finding.status is not Status.FAIL:
        return finding
    return replace(finding, status=Status.WARN, notes=(*finding.notes, f"only a warning, {reason}"))


# In order: what was observed, then how far our view holds for the job, and last the user's word.
RULES = (
    _overrule_prediction,
    _weigh_obstacle,
    _allow_for_other_machine,
    _allow_for_unseen_node,
    _allow_for_unseen_work,
    _allow_for_login_node,
    _allow_for_doubtful_job,
    _allow_for_snapshot,
    _obey_strict,
    _obey_warn_only,
)
