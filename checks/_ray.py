"""gpu-count, for workers that a running Ray cluster places."""

from preflight.core.edits import AnyEdit, Edit
from preflight.core.findings import Finding, passed, unknown, warned
from preflight.core.text import count
from preflight.facts.job import Job, Launch


def judge_cluster(job: Job, launch: Launch) -> Finding:
    """Each of the job's nodes is a group of GPUs on one of the cluster's. Nodes may yet join, so nothing fails."""
    per_node, nodes = job.nproc_per_node or 1, launch.ray_gpus
    wanted, present = per_node * job.nnodes, sum(nodes)
    if not nodes:
        reason, remedy = launch.ray_unseen
        fix = remedy or f"see that `ray status` shows {count(wanted, 'GPU')}"
        return unknown(f"the Ray cluster's size was not seen: {reason}", fix=fix)
    data = {"ranks": wanted, "gpus": present, "nodes": len(nodes)}
    groups = sum(gpus // per_node for gpus in nodes)
    if groups >= job.nnodes:
        return passed(f"{count(wanted, 'worker')} on the Ray cluster's {count(present, 'GPU')}", data=data)

    if present < wanted:
        summary = f"{count(wanted, 'worker')}, but the Ray cluster has {count(present, 'GPU')}"
        cause = "Unless nodes join first, verl would stop: it doesn't wait for an autoscaler."
    else:
        summary = f"the Ray cluster has room for {groups} of {count(job.nnodes, 'node')} of {per_node} GPUs"
        cause = f"Its {present} GPUs are on {count(len(nodes), 'node')}. verl would stop, or wait for more to join."
    steps: list[str | AnyEdit] = ["Start Ray on more nodes with GPUs, by `ray start --address`."]
    if present:
        size = per_node if groups else max(nodes)
        fitting = sum(gpus // size for gpus in nodes)
        steps += ["Or ask for what it has:", Edit("nnodes", fitting), Edit("nproc_per_node", size)]
    return warned(summary, cause=cause, fix=steps, data=data)
