"""Plain python: one process, which may be one task of srun or mpirun."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from preflight.facts.job import Job, Program
from preflight.job.context import Context
from preflight.job.launchers.descriptors import PLAIN_PYTHON

PYTHON = re.compile(r"python[\d.]*t?$")
# Switches in a cluster such as -uB, then the letter of an option that takes a value, then that value if it is attached.
VALUED_OPTION = re.compile(r"-[a-bd-ln-zA-VYZ]*([cmWX])(.*)", re.DOTALL)
# The variables that give a task its rank, the world size, and the tasks on its node.
TASK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)


def python_program(argv: Sequence[str]) -> Program:
    """What the interpreter would run, given the arguments after its name."""
    rest = list(argv)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word == "--check-hash-based-pycs":
            rest = rest[1:]
            continue
        found = VALUED_OPTION.match(word)
        if not found:
            continue
        letter, value = found[1], found[2] or None
        if value is None and rest:
            value = rest.pop(0)
        if letter == "m":
            return Program(script=value, kind="module", arguments=tuple(rest))
        if letter == "c":
            return Program()
    if not rest or rest[0] == "-":
        return Program()
    return Program(script=rest[0], arguments=tuple(rest[1:]))


def python_job(program: Program, context: Context) -> Job:
    """One process, or one of several tasks where the variables say so."""
    env = context.environ.variables
    job = Job(launcher=PLAIN_PYTHON, program=program, rendezvous="none", env=env)
    for rank_name, world_name, local_name in TASK_VARIABLES:
        rank, world = _number(env, rank_name), _number(env, world_name)
        if rank is None or world is None or world < 2:
            continue
        local = min(_number(env, local_name) or 1, world)
        nodes = math.ceil(world / local)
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
