"""What the ranks fetch or send over HTTP can be reached."""

from collections.abc import Iterator

from preflight.core.findings import Finding, passed, skipped, unknown
from preflight.core.plugins import check
from preflight.facts.disk import CacheDisk
from preflight.facts.job import Job
from preflight.facts.model import HubAnswer, ModelFiles, ModelUse
from preflight.facts.services import HubTraffic, Trackers
from preflight.facts.training import Training


@check("hub")
def model_download(files: ModelFiles, answer: HubAnswer, disk: CacheDisk, use: ModelUse) -> Iterator[Finding]:
    """What the ranks fetch or send over HTTP can be reached."""
    if not files.download:
        yield _not_fetched(files)
        return
    from ._model import cache_space, not_downloadable
    from ._refusals import explain_refusal

    if answer.outcome == "unasked":
        yield unknown(f"{files.name} is not cached; the Hub was not asked: {answer.detail}")
    elif use.described:  # the job may load another copy
        note = "can be downloaded"
        if answer.outcome != "available":
            note = explain_refusal(answer, use.tool).summary
        yield unknown(f"the job is not seen to fetch {files.name}", notes=(note,))
    elif answer.outcome == "available":
        yield cache_space(files, answer, disk, use)
    elif answer.outcome == "offline" and files.damage:
        yield unknown(f"{files.name} is only partly cached: see model-files")
    else:
        yield not_downloadable(files, answer, use)


def _not_fetched(files: ModelFiles) -> Finding:
    if not files.cache:
        return skipped("the model is not fetched")
    if files.unread:
        return unknown(f"{files.name} may be only partly cached: see model-files")
    return passed(f"{files.name} is cached")


@check("hub")
def datasets_and_uploads(traffic: HubTraffic, use: ModelUse, job: Job, training: Training) -> Iterator[Finding]:
    """The job's datasets can be fetched, and its model can be pushed."""
    if not traffic.datasets and not traffic.upload:
        return
    from ._traffic import judge_dataset, judge_upload

    for answer in traffic.datasets:
        yield judge_dataset(answer, use)
    if traffic.upload and not job.node_rank:  # only the first rank pushes
        yield judge_upload(traffic.upload, use, training)


@check("hub")
def trackers(trackers: Trackers) -> Iterator[Finding]:
    """Each experiment tracker has a key, and its server answers."""
    for state in trackers.online:
        from ._trackers import judge_tracker

        yield judge_tracker(state)
