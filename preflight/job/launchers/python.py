"""Plain python: one process, which may be one task of srun or mpirun."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from preflight.facts.job import Job, Launcher, Program
from preflight.job.context import Context

LAUNCHER = Launcher(name="python", ranks="", port="MASTER_PORT={}")
# The variables that give a task its rank, the world size, and the tasks on its node.
TASK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)


def python_program(words: Sequence[str]) -> Program:
    """What the interpreter would run, given the words after its name."""
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-" and (word := rest.pop(0)) != "--":
        if word == "--check-hash-based-pycs":
            rest = rest[1:]
        elif found := re.match(r"-[a-bd-ln-zA-VYZ]*([cmWX])(.*)", word, re.DOTALL):
            value = found[2] or (rest.pop(0) if rest else None)
            if found[1] in "cm":
                return Program(script=value, kind="module", arguments=tuple(rest)) if found[1] == "m" else Program()
    return Program(script=rest[0], arguments=tuple(rest[1:])) if rest and rest[0] != "-" else Program()


def python_job(program: Program, context: Context) -> Job:
    env = context.environ.variables
    job = Job(launcher=LAUNCHER, program=program, rendezvous="none", env=env)
    for rank_name, world_name, local_name in TASK_VARIABLES:
        rank, world = _number(env, rank_name), _number(env, world_name)
        if rank is not None and world and world > 1:
            local = min(_number(env, local_name) or 1, world)
            nodes = -(-world // local)
            binds = rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            return replace(
                job,
                nnodes=nodes,
                min_nodes=nodes,
                nproc_per_node=local,
                node_rank=rank // local,
                per_task=True,
                rendezvous="unknown",
                master_addr=env.get("MASTER_ADDR"),
                master_port=_number(env, "MASTER_PORT"),
                is_host=binds,
                if_port_taken="unknown",
                sources={"nproc_per_node": local_name, "nnodes": world_name, "master_port": "MASTER_PORT"},
            )
    return job


def _number(env: Mapping[str, str], name: str) -> int | None:
    found = re.match(r"[0-9]{1,9}", env.get(name, ""))  # Slurm writes "8(x2)"
    return int(found[0]) if found else None
