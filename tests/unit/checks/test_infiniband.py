import pytest

from preflight.facts.nccl import NcclSettings
from preflight.facts.node import Rdma, RdmaPort
from preflight_checks.infiniband import ports_are_up
from tests.support.judging import TWO_NODES, rehearsal, status


def test_a_rehearsal_over_tcp_hides_no_dead_port():
    dead = Rdma(ports=(RdmaPort(device="mlx5_0", state="DOWN", physical="Polling"),))
    assert status(ports_are_up, TWO_NODES, dead, rehearsal(nodes=2)) == "warn"
    assert status(ports_are_up, dead, NcclSettings(values={"NCCL_NET": "IB"}), rehearsal()) == "pass"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("mlx5", "pass"),
        ("mlx5_1", "pass"),
        ("=mlx5_1", "warn"),
        ("^=mlx5_1", "pass"),
        ("^mlx5", "warn"),
        ("mlx5_0:2", "warn"),
    ],
)
def test_hca_lists(value, expected):
    ports = (RdmaPort(device="mlx5_0"), RdmaPort(device="mlx5_1", state="DOWN"), RdmaPort(device="mlx5_10"))
    assert status(ports_are_up, TWO_NODES, Rdma(ports=ports), NcclSettings(values={"NCCL_IB_HCA": value})) == expected
