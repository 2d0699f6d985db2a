"""Slurm's spellings, what they get, and how a change is written back."""

import random
import shlex

import pytest

from preflight.core.text import GiB, MiB
from preflight.job.schedulers.records import PartitionNode
from preflight.job.schedulers.slurm import read_task, write_edit
from preflight.job.schedulers.slurm.allocation import allocate, allocate_step
from preflight.job.schedulers.slurm.directives import read_directives, unexpanded
from preflight.job.schedulers.slurm.options import from_variables, parse
from preflight.job.schedulers.slurm.variables import job_variables

NODE = PartitionNode(name="partition gpu", gpus=8, cpus=64, memory=512 * GiB, defaults={"mem-per-cpu": 1000 * MiB})
UNSEEN = PartitionNode()


def share(line, node=UNSEEN, origin="directive"):
    return allocate(parse(shlex.split(line), origin).options, "sbatch", node)


@pytest.mark.parametrize(
    "line",
    [
        "-N2 --gres=gpu:4",
        "-N 2-4 --gres gpu:a100:4,nvme:100",
        "--nodes=2 --gpus-per-node=h100:4",
        "-vN2 -G8",
        "--ntasks=8 --tasks-per-node=4 --gpus-per-task=1",
        "--gpus=8 --gpus-per-n 4",
        "-N2 --ntasks-per-node=2 --tres-per-task=gres/gpu=2",
        "-N2 --sockets-per-node=2 --gpus-per-socket=2",
    ],
)
def test_two_nodes_of_four_gpus(line):
    assert (share(line).nodes, share(line).gpus) == (2, 4)


@pytest.mark.parametrize(
    ("line", "memory"),
    [
        ("--mem=2048", 2 * GiB),
        ("--mem 2gb", 2 * GiB),
        ("-c4 --ntasks-per-node=2 --mem-per-cpu=1G", 8 * GiB),
        ("-G2 --mem-per-gpu=10G", 20 * GiB),
        ("-c4", 4000 * MiB),
        ("--exclusive", 64000 * MiB),
        ("--mem=0", None),
        ("-n16", None),
    ],
)
def test_memory(line, memory):
    assert share(line, NODE).memory == memory


def test_a_whole_node_brings_its_gpus_but_a_step_may_not_get_them():
    job = share("--exclusive --gres=gpu:2", NODE)
    step = allocate_step(job, {}, NODE)
    assert (job.gpus, step.gpus, step.may_get_more_gpus) == (8, 2, True)


@pytest.mark.parametrize(
    ("line", "origin", "edit", "written"),
    [
        ("--gres=nvme:1,gpu:a100:2", "directive", ("gpus_per_node", 8), ["#SBATCH --gres=gpu:a100:8,nvme:1"]),
        ("-N2 -G4", "sbatch", ("gpus_per_node", 8), ["sbatch --gpus=16 ..."]),
        ("-c4 --mem-per-cpu=1G", "directive", ("memory_per_node", 8), ["#SBATCH --mem-per-cpu=2048M"]),
        ("--wrap=x", "sbatch", ("memory_per_node", 8), ["sbatch --mem=8G ..."]),
        (
            "-N2 -n16 --gpus-per-task=1",
            "directive",
            ("tasks_per_node", 1),
            ["#SBATCH --ntasks-per-node=1", "#SBATCH --ntasks=2", "#SBATCH --gpus-per-task=8"],
        ),
    ],
)
def test_a_change_goes_where_the_value_comes_from(line, origin, edit, written):
    assert [each.text for each in write_edit(*edit, share(line, origin=origin))] == written


def test_a_variable_overrules_a_directive_so_is_changed_itself():
    allocation = allocate(from_variables({"SBATCH_MEM_PER_NODE": "1G"}, "sbatch"), "sbatch", UNSEEN)
    assert write_edit("memory_per_node", 8, allocation)[0].text == "export SBATCH_MEM_PER_NODE=8G"


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("#SBATCH -N 2  # $two\n\n# a remark\n##SBATCH -N9\n#SBATCH -J 'a b'\ntrue\n# SBATCH -N3", None),
        ("true\ncat > next.sh <<END\n#SBATCH -N2\nEND", None),
        ("set -e\n#SBATCH -N2", "ignores 1 #SBATCH line"),
        (" #SBATCH -N2\ntrue", "indented"),
        ("#SBATCH --mem = 2G", "no option"),
        ("#SBATCH -N ${NODES}", "${NODES} won't expand"),
        ("#SBATCH -o ~/log", "~ won't expand"),
    ],
)
def test_directives(text, says):
    read = read_directives("job.sh", f"#!/bin/bash\n{text}\n")
    summaries = [problem.summary for problem in [*read.problems, *unexpanded(read.options)]]
    assert [says in summary for summary in summaries] == ([True] if says else [])


def test_a_task_knows_its_own_nodes_count():
    env = {"SLURM_NNODES": "3", "SLURM_STEP_ID": "0", "SLURM_NODEID": "2", "SLURM_STEP_TASKS_PER_NODE": "8(x2),1"}
    assert read_task(env).tasks_here == 1
    assert not read_task(env | {"SLURM_STEP_ID": "4294967290"}).in_step


def test_any_words_give_a_share_whose_changes_can_be_written():
    words = "-N -n -c -G -- - --gres --gres=gpu --mem --mem-per-gpu=1 --gpus-per-task --ntasks-per-gpu --exclusive"
    words = [*words.split(), "0", "2", "gpu:0", "a:b:c", "$X", "", "9" * 30, "2-", "²", "--ntasks-per-node"]
    rng = random.Random(16)
    for _ in range(2000):
        allocation = allocate(parse(rng.choices(words, k=6), "sbatch").options, "sbatch", rng.choice([NODE, UNSEEN]))
        assert allocation.tasks_per_node >= 1
        for name in ("gpus_per_node", "tasks_per_node", "memory_per_node", "cpus_per_node", "allocated_nodes"):
            assert write_edit(name, 1, allocation)


def test_an_arrays_variables(tmp_path):
    allocation = allocate(parse(["--array=4-15:4,20%2"], "sbatch").options, "sbatch", PartitionNode())
    variables = job_variables(allocation, tmp_path)
    assert [variables[f"SLURM_ARRAY_TASK_{name}"] for name in ("ID", "MAX", "COUNT")] == ["4", "20", "4"]


def test_the_tasks_process_id_is_nobodys(tmp_path):
    variables = job_variables(share(""), tmp_path)
    assert int(variables["SLURM_TASK_PID"]) >= 2**22  # Linux's PID_MAX_LIMIT
