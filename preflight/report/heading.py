"""The job as it was read: the report's first line, and the `job` of its JSON."""

import os
from collections import Counter
from typing import Any

from preflight.core.text import GiB, count
from preflight.facts.gpus import Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.training import Training

JOB_FIELDS = ("framework", "nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port")
TRAINING_FIELDS = ("model", "strategy", "offload", "tuning", "precision", "optimizer", "micro_batch",
                   "gradient_accumulation", "seq_len", "gradient_checkpointing", "attention", "output_dir")  # fmt: skip
NAMES = {"full": "full finetune", "lora": "LoRA", "qlora": "QLoRA", "ddp": "DDP", "fsdp": "FSDP",
         "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}  # fmt: skip


def job_record(job: Job, training: Training | None) -> dict[str, Any]:
    return {
        "launcher": job.launcher.name,
        "script": job.program.script,
        **{name: getattr(job, name) for name in JOB_FIELDS},
        **{name: getattr(training, name, None) for name in TRAINING_FIELDS},
    }


def job_sources(job: Job, training: Training | None) -> dict[str, str]:
    sources = {name: job.sources[name] for name in JOB_FIELDS if name in job.sources}
    for name in TRAINING_FIELDS if training else ():
        source = training and training.sources.get(name)
        sources[name] = f"{source.kind} {source.where}".strip() if source else "guess"
    return sources


def title(job: Job | None, training: Training | None, model: Model | None, gpus: Gpus | None, host: Host | None) -> str:
    hardware = _hardware(job, gpus)
    if job is None:
        return ", ".join(filter(None, (host.name if host else "", hardware)))
    parts = []
    if training and training.model:
        weights = model and model.origin != "size" and model.parameters
        billions = (
            f" ({weights / 1e9:.1f}B)" if weights and weights >= 1e9 else f" ({weights / 1e6:.0f}M)" if weights else ""
        )
        parts.append(os.path.basename(training.model.rstrip("/")) + billions)
        known = [name for name in ("tuning", "strategy", "precision") if training.certain(name)]
        parts += [
            NAMES.get(value := getattr(training, name), value)
            for name in known
            if job.distributed or name != "strategy"
        ]
    ranks = count(job.nproc_per_node, "rank") if job.nproc_per_node else "an unknown number of ranks"
    ranks = f"{job.nnodes} nodes x {ranks}" if job.nnodes > 1 else ranks
    place = "the CPU" if job.on_cpu else hardware
    if not (parts or place or job.nproc_per_node):
        return ""
    return ", ".join([*parts, f"{ranks} on {place}" if place else ranks])


def _hardware(job: Job | None, gpus: Gpus | None) -> str:
    if gpus is None:
        return ""
    kinds: Counter[str] = Counter()
    for gpu in gpus.visible_to(job) if job else gpus.devices:
        words = [word for word in gpu.name.replace("-", " ").split() if word not in ("NVIDIA", "Tesla", "GeForce")]
        name = " ".join(words[: 2 if words[:1] == ["RTX"] else 1]) or "GPU"
        kinds[f"{name} {gpu.total / GiB:.0f} GiB" if gpu.total else name] += 1
    return " + ".join(f"{number} x {kind}" for kind, number in kinds.items()) or (
        "no visible GPU" if gpus.devices else "no NVIDIA GPU"
    )
