"""What no node of a fleet can see alone: how it differs from the others."""

import contextlib
from collections.abc import Iterator, Mapping

from preflight.cluster.differences import SUBJECTS, Traits, find_differences, is_fatal
from preflight.cluster.fleet.agent import AgentAnswer
from preflight.cluster.nodes import fold
from preflight.cluster.snapshots.comparison import compare, name_odd_nodes
from preflight.cluster.snapshots.profile import NodeProfile, profile_of
from preflight.cluster.snapshots.storage import restore
from preflight.core.findings import Finding, unknown
from preflight.facts.job import Job
from preflight.system.files import BadFile

# One command stands for every node's, so these differ only where it means them to, as a hostfile's slots can.
SET_BY_THE_COMMAND = ("rendezvous", "ranks")


def odd_nodes(answers: Mapping[str, AgentAnswer], job: Job | None, asked: int) -> Iterator[Finding]:
    """Yield the differences that `compare` would for a spot check, and those that --peers would for a job.

    `asked` is the number of nodes, with those that gave no answer.
    """
    profiles = {}
    for node, answer in answers.items():
        with contextlib.suppress(BadFile):
            profiles[node] = profile_of(restore(answer.snapshot))
    if job is None:
        for finding in compare(profiles):
            if "differences" in finding.data:
                yield finding
    elif job.nnodes > 1:
        yield from _for_job(answers, profiles, spare_nodes=asked - job.min_nodes)


def _for_job(
    answers: Mapping[str, AgentAnswer], profiles: Mapping[str, NodeProfile], spare_nodes: int
) -> Iterator[Finding]:
    traits: dict[str, Traits] = {node: answer.traits for node, answer in answers.items() if answer.traits}
    for subject, differences in find_differences(traits).items():
        if subject in SET_BY_THE_COMMAND:
            continue
        odd = sum(len(side.nodes) for side in differences[0].odd)
        job_needs_them = 0 <= spare_nodes < odd  # with too few nodes asked, the job runs on others
        fatal = job_needs_them and is_fatal(subject, differences)
        yield from name_odd_nodes(subject, differences, profiles, fatal=fatal)
    untold = [node for node in answers if node not in traits]
    if untold:
        yield unknown(
            f"{fold(untold)}: not compared with the other nodes",
            check=SUBJECTS["nccl"].check,
            cause="The job or its torch was not read there, or its preflight is older than this one.",
            data={"hosts": untold},
        )
