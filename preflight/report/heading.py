"""The job as it was read: the report's first line, and the `job` of its JSON."""

import os
from collections import Counter
from typing import Any

from preflight.core.text import GiB, count
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.training import Training

JOB_FIELDS = ("framework", "nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port")
TRAINING_FIELDS = (
    "model",
    "strategy",
    "offload",
    "tuning",
    "precision",
    "optimizer",
    "micro_batch",
    "gradient_accumulation",
    "seq_len",
    "gradient_checkpointing",
    "attention",
    "output_dir",
)
NAMES = {
    "full": "full finetune",
    "lora": "LoRA",
    "qlora": "QLoRA",
    "ddp": "DDP",
    "fsdp": "FSDP",
    "zero1": "ZeRO-1",
    "zero2": "ZeRO-2",
    "zero3": "ZeRO-3",
}
BRANDS = ("NVIDIA", "Tesla", "GeForce")


def job_record(job: Job, training: Training | None) -> dict[str, Any]:
    """Collect the job's main values."""
    return {
        "launcher": job.launcher.name,
        "script": job.program.script,
        **{name: getattr(job, name) for name in JOB_FIELDS},
        **{name: getattr(training, name, None) for name in TRAINING_FIELDS},
    }


def job_sources(job: Job, training: Training | None) -> dict[str, str]:
    """Say where each value of `job_record` came from."""
    sources = {name: job.sources[name] for name in JOB_FIELDS if name in job.sources}
    if training is None:
        return sources
    for name in TRAINING_FIELDS:
        if source := training.sources.get(name):
            sources[name] = f"{source.kind} {source.where}".strip()
        else:
            sources[name] = "guess"
    return sources


def title(job: Job | None, training: Training | None, model: Model | None, gpus: Gpus | None, host: Host | None) -> str:
    """Describe the job and the hardware in one line."""
    hardware = _hardware(job, gpus) if gpus else ""
    parts = []
    if job is None:
        if host:
            parts.append(host.name)
        parts.append(hardware)
        return ", ".join(part for part in parts if part)

    if training and training.model:
        parts.append(os.path.basename(training.model.rstrip("/")) + _model_size(model))
        parts += _method(job, training)
    place = "the CPU" if job.on_cpu else hardware
    if place:
        parts.append(f"{_ranks(job)} on {place}")
    elif parts or job.nproc_per_node:
        parts.append(_ranks(job))
    return ", ".join(parts)


def _model_size(model: Model | None) -> str:
    if model is None or model.origin == "size" or not model.parameters:
        return ""
    if model.parameters >= 1e9:
        return f" ({model.parameters / 1e9:.1f}B)"
    return f" ({model.parameters / 1e6:.0f}M)"


def _method(job: Job, training: Training) -> list[str]:
    """Name what is certain of how the model is trained."""
    names = ["tuning", "strategy", "precision"]
    if not job.distributed:
        names.remove("strategy")
    values = [getattr(training, name) for name in names if training.certain(name)]
    return [NAMES.get(value, value) for value in values]


def _ranks(job: Job) -> str:
    ranks = count(job.nproc_per_node, "rank") if job.nproc_per_node else "an unknown number of ranks"
    if job.nnodes > 1:
        return f"{job.nnodes} nodes x {ranks}"
    return ranks


def _hardware(job: Job | None, gpus: Gpus) -> str:
    if not gpus.devices:
        return "no NVIDIA GPU"
    visible = gpus.visible_to(job) if job else gpus.devices
    if not visible:
        return "no visible GPU"
    kinds = Counter(_kind(gpu) for gpu in visible)
    return " + ".join(f"{number} x {kind}" for kind, number in kinds.items())


def _kind(gpu: Gpu) -> str:
    """Name a GPU briefly, as in "A100 80 GiB" or "RTX 4090 24 GiB"."""
    words = [word for word in gpu.name.replace("-", " ").split() if word not in BRANDS]
    if not words:
        name = "GPU"
    elif words[0] == "RTX":
        name = " ".join(words[:2])
    else:
        name = words[0]
    if gpu.total:
        return f"{name} {gpu.total / GiB:.0f} GiB"
    return name
