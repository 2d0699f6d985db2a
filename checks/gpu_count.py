"""gpu-count: the ranks against the GPUs that they will see."""

from collections.abc import Iterator

from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.network import uses_gloo
from preflight.facts.python import Torch
from preflight.facts.request import Options
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.findings import Finding, failed, flagged, passed, skipped, unknown, warned
from preflight.plugins import check
from preflight.text import count, quote

DEVICES = "CUDA_VISIBLE_DEVICES"


@check("gpu-count")
def enough_gpus(
    job: Job | None, gpus: Gpus, options: Options, torch: Torch | None, training: Training | None, script: Script | None
) -> Iterator[Finding]:
    """Each rank needs a GPU of its own."""
    present = len(gpus.devices)
    if options.expect_gpus and present < options.expect_gpus:
        yield failed(
            f"{count(present, 'GPU')} found, but {options.expect_gpus} are expected",
            cause="A GPU has dropped off the bus, or isn't passed into this container or job.",
            fix="Compare the driver's list with the hardware's:\n  nvidia-smi -L; lspci -d 10de:",
            fault="node",
            data={"gpus": present, "expected": options.expect_gpus},
        )
    elif job is None:
        yield passed(count(present, "GPU"), data={"gpus": present}) if present else skipped("no NVIDIA GPU")
    elif not present and torch and not torch.cuda and not torch.cpu_only:
        yield unknown(f"torch {torch.version} is not for NVIDIA GPUs, and only those are read")
    elif job.on_cpu:
        yield passed(
            ("the job asks for" if present else "no NVIDIA GPU: the job runs on") + " the CPU, over gloo", notable=True
        )
    elif job.nproc_per_node is None:
        yield unknown("the number of ranks was not seen", fix="pass --nproc-per-node")
    else:
        yield _compare(job, job.nproc_per_node, gpus, training, script)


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
        if job.launcher.ranks:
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
    if not present:
        fixes.append(
            "Ask for GPUs where the container or the job is started:\n  docker run --gpus all ...\n  srun --gres=gpu:"
            + f"{ranks} ..."
        )
    needs_gpu = bool(training and training.certain("strategy") and training.strategy != "ddp")
    needs_gpu |= bool(training and training.certain("precision") and training.precision != "fp32")
    seen = "no GPU is" if not visible else "only 1 GPU is" if visible == 1 else f"only {visible} GPUs are"
    return flagged(
        f"{count(ranks, 'rank')}, but {seen} visible",
        certain=(bool(visible) or needs_gpu) and not _may_share(job, script),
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
    return job.nnodes if job.started_by == "accelerate" else 1


def _notes(job: Job) -> tuple[str, ...]:
    return (job.devices_note,) if job.devices_note else ()


def _may_share(job: Job, script: Script | None) -> bool:
    """Ranks can share a GPU, or do without one, if they don't talk through NCCL."""
    allowed = job.env.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    return allowed or uses_gloo(job, None) or bool(script and _avoids_nccl(script))


def _avoids_nccl(script: Script) -> bool:
    return script.cpu_only or script.backend == "gloo" or script.distributed is False
