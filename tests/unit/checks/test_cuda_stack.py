import pytest

from preflight.facts.cuda import OpBuild
from preflight_checks.cuda_stack.build import accepts, ops_can_compile
from tests.support.judging import status


@pytest.mark.parametrize(
    ("deepspeed", "nvcc", "torch", "expected"),
    [
        ((0, 9, 0), (11, 3), (11, 7), True),
        ((0, 14, 2), (12, 4), (12, 1), False),
        ((0, 14, 3), (12, 4), (12, 1), True),
        ((0, 19, 5), (13, 1), (13, 0), False),
        ((0, 20, 3), (13, 1), (13, 0), True),
        ((0, 20, 3), (12, 9), (13, 0), False),
    ],
)
def test_nvcc_versions_that_deepspeed_accepts(deepspeed, nvcc, torch, expected):
    assert accepts(deepspeed, nvcc, torch) is expected


@pytest.mark.parametrize(
    ("deepspeed", "op", "expected"),
    [
        ((0, 15, 4), "cpu_adam", "fail"),
        ((0, 10, 0), "cpu_adam", "warn"),
        ((0, 20, 3), "cpu_adam", "pass"),
        ((0, 20, 3), "fused_adam", "fail"),
    ],
)
def test_which_ops_need_a_matching_nvcc(deepspeed, op, expected):
    assert status(ops_can_compile, OpBuild(deepspeed=deepspeed, ops=(op,), nvcc=(11, 8))) == expected
