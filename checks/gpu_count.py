"""gpu-count: the ranks against the GPUs that they will see."""

from collections.abc import Iterator

from preflight.core.edits import AnyEdit, Edit
from preflight.core.findings import Finding, failed, flagged, passed, skipped, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import count, quote
from preflight.facts.accelerators import other_accelerator
from preflight.facts.batch import Allocation, Submission
from preflight.facts.gpus import Gpus
from preflight.facts.host import GpuShare, Host
from preflight.facts.job import Job, Launch
from preflight.facts.network import uses_gloo
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Options
from preflight.facts.script import Script
from preflight.facts.training import Training

from ._gpus import DEVICES, may_set, not_read
from ._issues import reporter
from ._request import request_findings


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
    launch: Launch | None = None,
) -> Iterator[Finding]:
    """Each rank needs a GPU of its own."""
    present = len(gpus.devices)
    share = _share(host, job)
    accelerator = job.accelerator if job else None
    if job is None and not present:
        accelerator = gpus.other or other_accelerator(python, torch, gpus)
    expected = _must_be_seen(options.expect_gpus or 0, share, gpus)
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
    elif job is None:
        yield _judge_node(present, share, options)
    elif launch and launch.ray_address:
        from ._ray import judge_cluster

        yield judge_cluster(job, launch)
    else:
        yield _judge_job(job, gpus, training, script)


@check("gpu-count")
def devices_count_per_node(job: Job | None, gpus: Gpus | None, script: Script | None) -> Iterator[Finding]:
    if not job or not gpus or not script or not script.global_device:
        return
    ranks = job.world_size or 0
    if 0 < len(gpus.visible_to(job)) < ranks:
        yield warned(
            f"{script.global_device} takes the global rank for a GPU's number",
            cause=f"Ranks count up to {ranks - 1} across the nodes, but each node numbers its GPUs "
            'from 0. Ranks on the later nodes would die of "invalid device ordinal".',
            fix='Use the rank within the node:\n  torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        )


@check("gpu-count")
def request_names_gpus(job: Job | None, training: Training | None) -> Iterator[Finding]:
    if not job or not job.allocation or not job.allocation.gets_no_gpu or job.on_cpu or not job.launcher.known:
        return
    if _needs_a_gpu(training):
        yield warned(
            "the request names no GPU",
            cause="This partition gives a job only the GPUs that it asks for.",
            fix=["Ask for one for each rank:", Edit("gpus_per_node", job.nproc_per_node or 1)],
        )


@check("gpu-count")
def request_fits_a_node(submission: Submission | None) -> Iterator[Finding]:
    yield from request_findings(submission, "gpu-count")


known_issues = reporter("gpu-count")


def _share(host: Host | None, job: Job | None) -> GpuShare | None:
    """The part of the node that we were given. A pod that asks for all GPUs and runs no job is a health check."""
    if job and job.allocation:
        return GpuShare(owner="request")
    share = host.gpu_share if host else None
    if share and share.asked_for_all and job is None:
        return None
    return share


def _must_be_seen(on_node: int, share: GpuShare | None, gpus: Gpus) -> int:
    """How many GPUs a healthy node shows us, of those that --expect-gpus says it has."""
    if gpus.other:
        return 0
    if share is None:
        return on_node
    if share.granted is None or any(gpu.mig for gpu in gpus.devices):  # a grant counts MIG instances
        return 0
    return min(on_node, share.granted)


def _judge_node(present: int, share: GpuShare | None, options: Options) -> Finding:
    if share and present < (options.expect_gpus or 0):
        return unknown(
            f"this {share.owner} sees {count(present, 'GPU')}; the node's {options.expect_gpus} were not counted",
            fix=f"run it outside the {share.owner}",
            data={"gpus": present},
        )
    if not present:
        return skipped("no NVIDIA GPU")
    return passed(count(present, "GPU"), data={"gpus": present})


def _judge_job(job: Job, gpus: Gpus, training: Training | None, script: Script | None) -> Finding:
    ranks, present = job.nproc_per_node, len(gpus.devices)
    if job.on_cpu and present:
        return passed("the job asks for the CPU, over gloo", notable=True)
    if job.on_cpu:
        return passed("no NVIDIA GPU: the job runs on the CPU, over gloo", notable=True)
    if ranks is None:
        return unknown("the number of ranks was not seen", fix="pass --nproc-per-node")
    if script and DEVICES in script.environment and ranks <= present:
        return _chosen_by_script(job, ranks, gpus, script)

    visible = len(gpus.visible_to(job))
    data = {"ranks": ranks, "visible": visible, "gpus": present}
    notes = (job.devices_note,) if job.devices_note else ()
    if _each_has_one(job, ranks, visible):
        return passed(f"{count(ranks, 'rank')} on {count(visible, 'GPU')}", data=data, notes=notes)
    would_crash = visible > 0 or _needs_a_gpu(training)
    devices = sum(len(gpu.instances) or 1 for gpu in gpus.devices)
    may_see_more = ranks <= devices and may_set(script, DEVICES)
    if job.allocation and job.allocation.gpus and job.allocation.gpus < ranks:
        certain = not job.allocation.may_get_more_gpus and not _may_share(job, script)
        return _too_few_asked_for(job, ranks, job.allocation, certain)
    return flagged(
        f"{count(ranks, 'rank')}, but {_how_few(visible)} visible",
        certain=would_crash and not may_see_more and not _may_share(job, script),
        cause=_shortage_cause(job, gpus),
        fix=[*_shortage_fix(job, ranks, gpus), *notes] or "Start fewer ranks.",
        fault="job" if visible else "environment",
        data=data,
    )


def _too_few_asked_for(job: Job, ranks: int, allocation: Allocation, certain: bool) -> Finding:
    asked = allocation.gpus or 0
    fix: list[str | AnyEdit] = []
    if ranks <= (allocation.most_gpus or ranks):
        fix += ["Ask for one for each rank:", Edit("gpus_per_node", ranks)]
    if "nproc_per_node" in job.launcher.options:
        fix += ["Or start fewer ranks:" if fix else "Start fewer ranks:", Edit("nproc_per_node", asked)]
    return flagged(
        f"{count(ranks, 'rank')} on each node, but the request is for {count(asked, 'GPU')}",
        certain=certain,
        cause='The extra ranks would die of "invalid device ordinal".',
        fix=fix or "Start fewer ranks.",
        data={"ranks": ranks, "visible": asked, "gpus": asked},
    )


def _each_has_one(job: Job, ranks: int, visible: int) -> bool:
    """A task of srun may see only its own GPU."""
    return ranks <= visible or (job.per_task and visible > 0)


def _chosen_by_script(job: Job, ranks: int, gpus: Gpus, script: Script) -> Finding:
    """Judge a node that has enough GPUs, where the script overwrites the list of those that are visible."""
    wanted = script.environment[DEVICES]
    if wanted is None and ranks > len(gpus.visible_to(job)) and not job.per_task:
        return unknown(f"the launch shows too few GPUs, but the script may compute {DEVICES}")
    if wanted is None:
        return passed(f"{count(ranks, 'rank')} on a node of {count(len(gpus.devices), 'GPU')}; the script may pick")
    visible = len(gpus.visible({**job.env, DEVICES: wanted}))
    data = {"ranks": ranks, "visible": visible, "gpus": len(gpus.devices)}
    if _each_has_one(job, ranks, visible):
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


def _how_few(visible: int) -> str:
    if visible == 0:
        return "no GPU is"
    if visible == 1:
        return "only 1 GPU is"
    return f"only {visible} GPUs are"


def _shortage_cause(job: Job, gpus: Gpus) -> str:
    visible, present = len(gpus.visible_to(job)), len(gpus.devices)
    causes = []
    if visible:
        causes.append('The extra ranks would die of "invalid device ordinal" or "Duplicate GPU detected".')
    else:
        causes.append("The job would crash, or crawl on the CPU.")
    if visible < present:
        wanted = job.env.get(DEVICES, "")
        causes.append(f"{DEVICES}={quote(wanted)} shows {visible} of the {present} here{_flaw(wanted, visible)}.")
    if gpus.other:
        causes.append(f"This node has {gpus.other}, which the job's torch is not built for.")
    return " ".join(causes)


def _shortage_fix(job: Job, ranks: int, gpus: Gpus) -> list[str | AnyEdit]:
    visible, present = len(gpus.visible_to(job)), len(gpus.devices)
    can_start_fewer = "nproc_per_node" in job.launcher.options
    list_is_wrong = visible < present and (not visible or _flaw(job.env.get(DEVICES, ""), visible))
    in_slurm = "SLURM_JOB_ID" in job.env  # Slurm's list is all that the job was given
    name_devices = Edit("devices", _best_devices(job, ranks, gpus))

    choices: list[tuple[str, list[Edit]]] = []
    if list_is_wrong:
        edits = [name_devices]
        if ranks > present:
            edits.append(Edit("nproc_per_node", present))
        choices.append(("name each GPU once, by its number:", edits))
    if visible and can_start_fewer:
        choices.append(("start one rank per GPU:", [Edit("nproc_per_node", visible)]))
    if ranks <= present and not list_is_wrong and not in_slurm:
        choices.append(("give the job more GPUs:", [name_devices]))

    fix: list[str | AnyEdit] = []
    for advice, edits in choices:
        fix.append(f"Or {advice}" if fix else advice[0].upper() + advice[1:])
        fix += edits
    if gpus.other:
        fix.append(f"Install torch's build for {gpus.other}.")
    elif not present:
        fix.append("Ask for GPUs where the container or the job is started:")
        fix.append(f"  docker run --gpus all ...\n  srun --gres=gpu:{ranks} ...")
    return fix


def _best_devices(job: Job, ranks: int, gpus: Gpus) -> str:
    """A GPU for each rank: those that the job already sees, then idle ones, then busy ones."""
    shown = gpus.visible_to(job)
    hidden = [gpu for gpu in gpus.devices if gpu not in shown]
    hidden.sort(key=lambda gpu: bool(gpu.users))
    indices = sorted(gpu.index for gpu in [*shown, *hidden][:ranks])
    return ",".join(map(str, indices))


def _flaw(wanted: str, visible: int) -> str:
    """Why a list of devices gives fewer than it names."""
    if not wanted:
        return ""
    entries = [entry.strip() for entry in wanted.rstrip(",").split(",")]
    if not visible and len(set(entries)) < len(entries):
        return ": a repeat hides them all"
    if visible < len(entries):
        return f": the list ends at {quote(entries[visible])}, which names no GPU"
    if any(" " in entry for entry in entries):
        return ": only commas divide the list"
    return ""


def _needs_a_gpu(training: Training | None) -> bool:
    if training is None:
        return False
    shards = training.certain("strategy") and training.strategy != "ddp"
    uses_16_bits = training.certain("precision") and training.precision != "fp32"
    return shards or uses_16_bits


def _may_share(job: Job, script: Script | None) -> bool:
    """Ranks can share a GPU, or do without one, if they don't talk through NCCL."""
    if job.env.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1" or uses_gloo(job, None):
        return True
    return script is not None and (script.cpu_only or script.backend == "gloo" or script.distributed is False)
