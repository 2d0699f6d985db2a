"""gpu-count: the ranks against the GPUs that they will see."""

from collections.abc import Iterator

from preflight.core.findings import Finding, failed, flagged, passed, skipped, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count, quote
from preflight.facts.accelerators import other_accelerator
from preflight.facts.gpus import Gpus
from preflight.facts.host import GpuShare, Host
from preflight.facts.job import Job
from preflight.facts.network import uses_gloo
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Options
from preflight.facts.script import Script
from preflight.facts.training import Training

from ._gpus import DEVICES, may_set, not_read


@check("gpu-count")
def enough_gpus(
    job: Job | None,
    gpus: Gpus,
    options: Options,
    host: Host | None,
    python: PythonEnv | None,
    torch: Torch | None,
    training: Training | None,
    script: Script | None,
) -> Iterator[Finding]:
    """Each rank needs a GPU of its own."""
    present = len(gpus.devices)
    share = _share(host, job)
    accelerator = job.accelerator if job else None
    if job is None and not present:
        accelerator = gpus.other or other_accelerator(python, torch, gpus)
    expected = 0 if gpus.other else _must_be_seen(options.expect_gpus or 0, share, gpus)
    if accelerator:
        yield not_read(accelerator)
    elif present < expected:
        yield failed(
            f"{count(present, 'GPU')} found, but {expected} are expected",
            cause="A GPU has dropped off the bus, or isn't passed into this container or job.",
            fix="Compare the driver's list with the hardware's:\n  nvidia-smi -L; lspci -d 10de:",
            fault="node",
            data={"gpus": present, "expected": expected},
        )
    elif job is None and share and present < (options.expect_gpus or 0):
        yield unknown(
            f"this {share.owner} sees {count(present, 'GPU')}; the node's {options.expect_gpus} were not counted",
            fix=f"run it outside the {share.owner}",
            data={"gpus": present},
        )
    elif job is None:
        yield passed(count(present, "GPU"), data={"gpus": present}) if present else skipped("no NVIDIA GPU")
    elif job.on_cpu:
        yield passed(
            ("the job asks for" if present else "no NVIDIA GPU: the job runs on") + " the CPU, over gloo", notable=True
        )
    elif job.nproc_per_node is None:
        yield unknown("the number of ranks was not seen", fix="pass --nproc-per-node")
    elif script and DEVICES in script.environment and job.nproc_per_node <= present:
        yield _chosen_by_script(job, job.nproc_per_node, gpus, script)
    else:
        yield _compare(job, job.nproc_per_node, gpus, training, script)


def _share(host: Host | None, job: Job | None) -> GpuShare | None:
    """The part of the node that we were given. A pod that asks for all GPUs and runs no job is a health check."""
    share = host.gpu_share if host else None
    if share and share.asked_for_all and job is None:
        return None
    return share


def _must_be_seen(on_node: int, share: GpuShare | None, gpus: Gpus) -> int:
    """How many GPUs a healthy node shows us, of those that --expect-gpus says it has."""
    if share is None:
        return on_node
    if share.granted is None or any(gpu.mig for gpu in gpus.devices):  # a grant counts MIG instances
        return 0
    return min(on_node, share.granted)


def _chosen_by_script(job: Job, ranks: int, gpus: Gpus, script: Script) -> Finding:
    """The node has enough GPUs, and the script overwrites the list of those that are visible."""
    wanted = script.environment[DEVICES]
    if wanted is None and ranks > len(gpus.visible_to(job)) and not job.per_task:
        return unknown(f"the launch shows too few GPUs, but the script may compute {DEVICES}")
    if wanted is None:
        return passed(f"{count(ranks, 'rank')} on a node of {count(len(gpus.devices), 'GPU')}; the script may pick")
    visible = len(gpus.visible({**job.env, DEVICES: wanted}))
    data = {"ranks": ranks, "visible": visible, "gpus": len(gpus.devices)}
    if ranks <= visible or (job.per_task and visible):
        return passed(f"{count(ranks, 'rank')} on the script's {count(visible, 'GPU')}", data=data)
    if wanted in ("", "-1"):
        return passed("the script hides the GPUs", data=data, notable=True)
    return warned(
        f"{count(ranks, 'rank')}, but the script leaves {count(visible, 'GPU')} visible",
        cause=f"It sets {DEVICES}={quote(wanted)}. Unless CUDA has started by then, ranks would find no GPU of "
        "their own.",
        fix=f"Remove that line from {script.path.name}, and choose the GPUs in the launch command.",
        data=data,
    )


@check("gpu-count")
def devices_count_per_node(job: Job | None, gpus: Gpus | None, script: Script | None) -> Iterator[Finding]:
    if job and gpus and script and script.global_device and (job.world_size or 0) > len(gpus.visible_to(job)) > 0:
        yield warned(
            f"{script.global_device} takes the global rank for a GPU's number",
            cause=f"Ranks count up to {(job.world_size or 1) - 1} across the nodes, but each node numbers its GPUs "
            'from 0. Ranks on the later nodes would die of "invalid device ordinal".',
            fix='Use the rank within the node:\n  torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        )


def _compare(job: Job, ranks: int, gpus: Gpus, training: Training | None, script: Script | None) -> Finding:
    visible, present = len(gpus.visible_to(job)), len(gpus.devices)
    data = {"ranks": ranks, "visible": visible, "gpus": present}
    if ranks <= visible or (job.per_task and visible):
        return passed(f"{count(ranks, 'rank')} on {count(visible, 'GPU')}", data=data, notes=_notes(job))
    causes, fixes = [], []
    if visible:
        causes.append('The extra ranks would die of "invalid device ordinal" or "Duplicate GPU detected".')
        if "nproc_per_node" in job.launcher.options:
            fixes.append(f"Start one rank per GPU:\n  {job.launcher.with_ranks(visible * _total(job))}")
    else:
        causes.append("The job would crash, or crawl on the CPU.")
    if visible < present:
        wanted = job.env.get(DEVICES, "")
        flaw = _flaw(wanted, visible)
        causes.append(f"{DEVICES}={quote(wanted)} shows {visible} of the {present} here{flaw}.")
        shown = gpus.visible_to(job)
        chosen = [*shown, *sorted((gpu for gpu in gpus.devices if gpu not in shown), key=lambda gpu: bool(gpu.users))]
        named = job.launcher.with_devices(",".join(map(str, sorted(gpu.index for gpu in chosen[:ranks]))))
        if flaw or not visible:
            fixes.insert(0 if ranks <= present else 1, f"Name each GPU once, by its number:\n  {named}")
        elif ranks <= present and "SLURM_JOB_ID" not in job.env:  # Slurm's list is all that the job was given
            fixes.append(f"{'Or give' if fixes else 'Give'} the job more GPUs:\n  {named}")
    if gpus.other:
        causes.append(f"This node has {gpus.other}, which the job's torch is not built for.")
        fixes.append(f"Install torch's build for {gpus.other}.")
    elif not present:
        fixes.append(
            "Ask for GPUs where the container or the job is started:\n  docker run --gpus all ...\n  srun --gres=gpu:"
            + f"{ranks} ..."
        )
    needs_gpu = bool(training and training.certain("strategy") and training.strategy != "ddp")
    needs_gpu |= bool(training and training.certain("precision") and training.precision != "fp32")
    seen = "no GPU is" if not visible else "only 1 GPU is" if visible == 1 else f"only {visible} GPUs are"
    may_see_more = ranks <= sum(len(gpu.instances) or 1 for gpu in gpus.devices) and may_set(script, DEVICES)
    return flagged(
        f"{count(ranks, 'rank')}, but {seen} visible",
        certain=(bool(visible) or needs_gpu) and not may_see_more and not _may_share(job, script),
        cause=" ".join(causes),
        fix="\n".join([*fixes, *_notes(job)]) or "Start fewer ranks.",
        fault="job" if visible else "environment",
        data=data,
    )


def _flaw(wanted: str, visible: int) -> str:
    """Why a list of devices gives fewer than it names."""
    entries = [entry.strip() for entry in wanted.rstrip(",").split(",")] if wanted else []
    if not visible and len(set(entries)) < len(entries):
        return ": a repeat hides them all"
    if visible < len(entries):
        return f": the list ends at {quote(entries[visible])}, which names no GPU"
    return ": only commas divide the list" if any(" " in entry for entry in entries) else ""


def _total(job: Job) -> int:
    """accelerate counts the ranks of all nodes."""
    return job.nnodes if job.launcher.counts_all_nodes else 1


def _notes(job: Job) -> tuple[str, ...]:
    return (job.devices_note,) if job.devices_note else ()


def _may_share(job: Job, script: Script | None) -> bool:
    """Ranks can share a GPU, or do without one, if they don't talk through NCCL."""
    allowed = job.env.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    return allowed or uses_gloo(job, None) or bool(script and _avoids_nccl(script))


def _avoids_nccl(script: Script) -> bool:
    return script.cpu_only or script.backend == "gloo" or script.distributed is False
