import pytest

from preflight.facts.cuda import CudaDriver
from preflight.facts.nccl import NcclLibrary, NcclSearch
from preflight.facts.node import Limits
from preflight_checks.nccl import host_memory_is_allowed
from tests.support.judging import cards, machine, status


@pytest.mark.parametrize(
    ("version", "nvlink", "expected"),
    [((2, 26, 2), False, "warn"), ((2, 26, 5), False, "skip"), ((2, 26, 2), True, "skip")],
)
def test_cumem_without_a_fallback_in_docker(version, nvlink, expected):
    changes = (
        NcclSearch(library=NcclLibrary(version=version)),
        machine(cards(4, nvlink), (12, 8)),
        CudaDriver(version=(12, 8), error=0),
    )
    assert status(host_memory_is_allowed, *changes, Limits(numa_filtered=True)) == expected
