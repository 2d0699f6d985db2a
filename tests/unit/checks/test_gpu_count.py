from dataclasses import replace

import pytest

from preflight.facts.request import Options
from preflight_checks.gpu_count import enough_gpus
from tests.support.judging import JOB, POD, SCRIPT, SLURM, status


@pytest.mark.parametrize(
    ("variables", "job", "spot"),
    [
        ({}, "fail", "fail"),
        (SLURM, "pass", "unknown"),
        (SLURM | {"SLURM_GPUS_ON_NODE": "4"}, "pass", "unknown"),
        (SLURM | {"SLURM_GPUS_ON_NODE": "5"}, "fail", "fail"),
        (SLURM | {"SLURM_GPUS_ON_NODE": "8", "SLURM_GPUS_PER_TASK": "4"}, "pass", "unknown"),
        (SLURM | {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}, "fail", "fail"),
        ({"PBS_JOBID": "1"}, "pass", "unknown"),
        (POD, "pass", "unknown"),
        (POD | {"NVIDIA_VISIBLE_DEVICES": "all"}, "pass", "fail"),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, "fail", "fail"),
        ({"NVIDIA_VISIBLE_DEVICES": "void"}, "pass", "unknown"),
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c,GPU-d"}, "pass", "unknown"),
        ({"NVIDIA_VISIBLE_DEVICES": "0,1,2,3,4"}, "fail", "fail"),
    ],
)
def test_four_gpus_where_the_node_should_have_eight(host_with, variables, job, spot):
    facts = host_with(variables), Options(expect_gpus=8)
    assert (status(enough_gpus, *facts), status(enough_gpus, *facts, spot=True)) == (job, spot)


@pytest.mark.parametrize(
    ("changes", "ranks", "expected"),
    [
        ({}, 4, "fail"),
        ({"environment": {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}}, 4, "pass"),
        ({"environment": {"CUDA_VISIBLE_DEVICES": None}}, 4, "unknown"),
        ({"environment": {"CUDA_VISIBLE_DEVICES": "2,3"}}, 4, "warn"),
        ({"environment": {"CUDA_VISIBLE_DEVICES": None}}, 5, "fail"),
        ({"sets_any_variable": True}, 4, "warn"),
    ],
)
def test_a_script_may_widen_the_visible_gpus(changes, ranks, expected):
    job = replace(JOB, nproc_per_node=ranks, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert status(enough_gpus, job, Options(), SCRIPT._replace(**changes)) == expected
