"""Reports what is wrong with a scheduler's request, under the check that it concerns."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged
from preflight.facts.batch import Submission


def request_findings(submission: Submission | None, id: str) -> Iterator[Finding]:
    if submission is None:
        return
    for check, problem in submission.problems:
        if check == id:
            yield flagged(
                problem.summary, certain=problem.certain, cause=problem.cause, fix=problem.fix, of_request=True
            )
