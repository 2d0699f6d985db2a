"""The ways in which a launcher's flags contradict the place that Slurm's variables give it."""

from collections.abc import Iterator

from preflight.core.edits import AnyEdit, Edit
from preflight.core.findings import Finding, flagged, warned
from preflight.core.text import count
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.network import Master
from preflight.job.schedulers.records import Task


def misfits(job: Job, task: Task, gpus: Gpus | None, master: Master | None) -> Iterator[Finding]:
    """Yield the first contradiction, since it brings the later ones with it."""
    finding = _launcher_for_each_task(job, task, gpus) or _too_few_launchers(job, task) or _same_rank(job, task, master)
    if finding:
        yield finding


def _launcher_for_each_task(job: Job, task: Task, gpus: Gpus | None) -> Finding | None:
    """Several launchers may share a node, if each counts as a node or runs a job of its own on its own GPUs."""
    ranks = job.nproc_per_node
    if not task.in_step or task.tasks_here < 2 or ranks is None:
        return None
    on_node = task.gpus
    if on_node is None and gpus and not task.binds_gpus:
        on_node = len(gpus.devices) or None
    crowds_the_gpus = on_node is not None and ranks > 1 and task.tasks_here * ranks > on_node and not job.on_cpu
    counts_only_nodes = 1 < job.nnodes == task.nodes
    may_share_one_port = ranks > 1 and job.nnodes == 1 and bool(job.master_port) and (on_node is None or job.on_cpu)
    if not (crowds_the_gpus or counts_only_nodes or may_share_one_port):
        return None
    name = job.launcher.name
    cause = f"Each starts {count(ranks, 'rank')}, so {task.tasks_here * ranks} would compete for the node's "
    cause += f"{count(on_node, 'GPU')} and one rendezvous." if on_node else "GPUs and one rendezvous."
    return flagged(
        f"srun starts {name} {task.tasks_here} times on each node",
        certain=(crowds_the_gpus or counts_only_nodes) and task.local > 0,  # the script may let only the first launch
        cause=cause,
        fix=[f"{name} starts the ranks, so ask for one task a node:", Edit("tasks_per_node", 1)],
        data={"tasks": task.tasks_here, "ranks": ranks},
        of_request=True,
    )


def _too_few_launchers(job: Job, task: Task) -> Finding | None:
    if job.fans_out or job.hosts or job.min_nodes == 1:
        return _idle_nodes(job, task)
    name = job.launcher.name
    seen_whole = job.allocation is not None and job.allocation.alone
    nodes_are_open = job.allocation is not None and job.allocation.nodes is None
    if job.min_nodes > max(task.job_nodes, task.tasks) and not nodes_are_open:
        fix: list[str | AnyEdit] = ["Ask for them all:", Edit("allocated_nodes", job.min_nodes)]
        if "nnodes" in job.launcher.options:
            fix += ["Or use those that the job has:", Edit("nnodes", task.job_nodes)]
        return flagged(
            f"{name} waits for {job.min_nodes} nodes, but the job has {task.job_nodes}",
            certain=seen_whole,  # the others may belong to other jobs
            cause="The rendezvous would time out.",
            fix=fix,
            of_request=True,
        )
    others_are_started = job.allocation is not None and not job.allocation.alone
    if task.in_step or task.node > 0 or others_are_started or "OMPI_COMM_WORLD_RANK" in job.env:
        return None
    return flagged(
        f"{name} waits for {job.min_nodes} nodes, but runs without srun",
        certain=seen_whole or task.script_starts_nothing,
        cause="A batch script runs on the first node only. Unless something else starts the launcher on the others, "
        "the rendezvous would time out.",
        fix=f"Start it once on each node:\n  srun --ntasks-per-node=1 {name} ...",
        of_request=True,
    )


def _idle_nodes(job: Job, task: Task) -> Finding | None:
    seen_whole = job.allocation is not None and job.allocation.alone
    if not seen_whole or task.in_step or task.job_nodes == 1 or job.nnodes > 1:
        return None
    return warned(
        f"the job has {task.job_nodes} nodes, but {job.launcher.name} runs on one, without srun",
        cause="A batch script runs on the first node only, so the others would stay idle.",
        fix=["Start it with srun, and tell it of all the nodes. Or ask for one:", Edit("allocated_nodes", 1)],
        of_request=True,
    )


def _same_rank(job: Job, task: Task, master: Master | None) -> Finding | None:
    """Only a static rendezvous uses the node's rank, so under c10d the same mistake does no harm."""
    is_one_job = task.in_step and task.nodes == job.nnodes and not job.fans_out and not job.hosts
    if not is_one_job or job.rendezvous != "static" or task.node == 0 or job.node_rank != 0:
        return None
    named_as_master = (job.master_addr or "").partition(".")[0] == task.node_name
    if named_as_master or (master and master.local and not master.lookup.loopback):
        return None
    return flagged(
        f"node {task.node} of the job gets node rank 0, as the first does",
        certain=master is not None or job.allocation is not None,
        cause="A static rendezvous needs each node's own rank, and would time out. The batch script's shell expands "
        "$SLURM_NODEID once, to 0, before srun starts.",
        fix="Quote the command, so that each node expands it for itself:\n"
        f"  srun bash -c '{job.launcher.name} ... {_rank_flag(job)} $SLURM_NODEID ...'",
        data={"node": task.node},
        of_request=True,
    )


def _rank_flag(job: Job) -> str:
    return "--machine_rank" if job.launcher.counts_all_nodes else "--node_rank"
