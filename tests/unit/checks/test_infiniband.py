import pytest

from preflight.facts.host import Host
from preflight.facts.nccl import NcclSettings, NetLibraries
from preflight.facts.node import Rdma, RdmaPort
from preflight.facts.request import Options
from preflight_checks.infiniband import expected_ports, ports_are_up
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


def test_only_a_job_is_held_to_libibverbs():
    bare = Rdma(ports=(RdmaPort(device="mlx5_0"),), verbs=False)
    assert status(ports_are_up, bare, spot=True) == "pass"
    assert status(ports_are_up, TWO_NODES, bare) == "warn"
    assert status(ports_are_up, TWO_NODES, bare, NetLibraries(own_verbs=True)) == "pass"
    assert status(ports_are_up, TWO_NODES, bare, NcclSettings(values={"NCCL_NET": "IB"})) == "fail"


@pytest.mark.parametrize(
    ("ports", "container", "expected"), [(1, None, "skip"), (2, None, "fail"), (2, "docker", "unknown")]
)
def test_a_container_may_see_only_some_of_the_expected_ports(ports, container, expected):
    facts = Rdma(ports=(RdmaPort(device="mlx5_0"),)), Host(name="a", container=container)
    assert status(expected_ports, Options(expect_ib_ports=ports), *facts) == expected
