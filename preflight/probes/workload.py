"""Gathers what the memory estimate is made from."""

from preflight.core.plugins import Unavailable, probe
from preflight.facts.command import Command
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.python import PythonEnv
from preflight.facts.shape import Shape
from preflight.facts.training import Training
from preflight.facts.workload import Workload


@probe(portable=True)
def workload(
    command: Command, job: Job, training: Training, model: Model, shape: Shape, python: PythonEnv | None
) -> Workload:
    """Join the model, the training settings, the ranks and the libraries' versions."""
    if job.nproc_per_node is None:
        raise Unavailable("the number of ranks is not known", "pass --nproc-per-node")
    allocator = job.env.get("PYTORCH_CUDA_ALLOC_CONF", "") + job.env.get("PYTORCH_ALLOC_CONF", "")
    libraries = {}
    if python:
        libraries = {name: python.installed(name) for name in ("transformers", "torch", "accelerate")}
    return Workload(
        model=model,
        shape=shape,
        training=training.for_model(model.config),
        ranks=max(job.nproc_per_node, 1),
        nodes=max(job.nnodes, 1),
        on_cpu=job.on_cpu,
        described=not command.words,
        transformers=libraries.get("transformers"),
        torch=libraries.get("torch"),
        accelerate=libraries.get("accelerate"),
        expandable_segments="expandable_segments:True" in allocator.replace(" ", ""),
    )
