"""launch: the scheduler takes the request, and the launcher fits the tasks and nodes that it is given."""

from collections.abc import Iterator

from preflight.core.findings import Finding, passed, unknown
from preflight.core.plugins import check
from preflight.facts.batch import Submission
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.network import Master
from preflight.job.schedulers import running_under

from .._request import request_findings


@check("launch")
def request_is_sound(submission: Submission | None) -> Iterator[Finding]:
    if submission is None:
        return
    yield from request_findings(submission, "launch")
    for gap in submission.unseen:
        yield unknown(gap.summary, fix=gap.fix)
    if submission.accepted and not submission.problems:
        yield passed(submission.accepted, notable=True)


@check("launch")
def launcher_fits_its_task(job: Job | None, gpus: Gpus | None, master: Master | None) -> Iterator[Finding]:
    if job is None:
        return
    scheduler = running_under(job.env)
    if scheduler is None or not job.launcher.known or not job.launcher.starts_ranks or job.per_task:
        return
    task = scheduler.load().read_task(job.env)
    if task:
        from ._tasks import misfits

        yield from misfits(job, task, gpus, master)
