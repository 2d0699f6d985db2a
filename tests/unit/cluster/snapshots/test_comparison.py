import pytest

from preflight.cluster.snapshots.comparison import compare
from preflight.cluster.snapshots.profile import profile_of
from preflight.cluster.snapshots.storage import restore
from preflight.core.findings import Status
from preflight.core.text import GiB, MiB
from tests.support.snapshots import node

GPUS = node()["facts"]["driver"]["gpus"]["devices"]
INTERFACES = node()["facts"]["interfaces"]["all"]


def told(*snapshots, status=Status.WARN):
    nodes = {data["facts"]["host"]["name"]: profile_of(restore(data)) for data in snapshots}
    return [(finding.check, finding.summary) for finding in compare(nodes) if finding.status is status]


@pytest.mark.parametrize(
    ("changes", "check", "difference"),
    [
        ({"driver__gpus__driver": "535.104.05"}, "cuda-stack", "driver 535.104.05, not 550.90.07"),
        ({"driver__gpus__devices": GPUS[:7]}, "gpu-health", "GPU count 7, not 8"),
        ({"driver__gpus__devices__0": {"index": 0, "error": "lost"}}, "gpu-health", "GPU count 7, not 8"),
        ({"driver__gpus__devices__3__pcie_width": 8}, "gpu-health", "PCIe width 16/8, not 16"),
        ({"driver": {"problem": "NVML can't start"}}, "gpu-health", "the GPUs were not seen"),
        ({"memory__total": 936 * GiB}, "host-memory", "RAM 936 GiB, not 1000 GiB"),
        ({"shm__total": 64 * MiB}, "shm", "/dev/shm 64 MiB, not 64 GiB"),
        ({"limits__memlock": 8 * MiB}, "limits", "memlock 8 MiB, not unlimited"),
        ({"interfaces__all__1__mtu": 9000}, "network", "eth0 up with MTU 9000, not up with MTU 1500"),
        ({"rdma__ports__1__state": "DOWN"}, "infiniband", "mlx5_1 DOWN, not InfiniBand at 200 Gb/sec (4X HDR)"),
        ({"nccl__library__version": [2, 20, 5]}, "nccl", "NCCL 2.20.5, not 2.21.5"),
        ({"nccl_conf__entries": [["NCCL_IB_DISABLE", "1", "f"]]}, "nccl", "NCCL_IB_DISABLE 1, not unset"),
        ({"python__packages__peft": {"version": "0.1"}}, "packages", "peft 0.1, not 0.13.2"),
    ],
)
def test_the_odd_node_is_named_with_both_values(changes, check, difference):
    assert told(node("n1", **changes), node("n2"), node("n3")) == [(check, f"n1: {difference}")]


def test_in_a_tie_the_node_with_less_is_the_odd_one():
    assert told(node("n1", shm__total=64 * MiB), node("n2")) == [("shm", "n1: /dev/shm 64 MiB, not 64 GiB")]


def test_what_always_differs_is_left_aside():
    busy = node(
        "n3",
        memory__total=1000 * GiB - 30 * MiB,
        memory__available=GiB,
        shm__free=0,
        cpus__allowed=4,
        driver__gpus__devices=[gpu | {"uuid": "GPU-1", "free": 0, "temperature": 80, "slowdowns": 4} for gpu in GPUS],
        interfaces__all=[INTERFACES[1] | {"addresses": ["10.0.0.3/24"]}, INTERFACES[1] | {"name": "veth12ab"}],
    )
    busy["variables"]["CUDA_VISIBLE_DEVICES"] = "3"
    assert told(node("n1"), node("n2"), busy) == []


def test_each_kind_of_gpu_is_a_group_of_its_own():
    hopper = {"driver__gpus__devices": [gpu | {"name": "H100"} for gpu in GPUS], "driver__gpus__driver": "580.95"}
    nodes = [node("a1"), node("a2"), node("h1", **hopper), node("h2", **hopper), node("c1", driver={})]
    assert told(*nodes) == []
    assert told(*nodes, status=Status.PASS)[1] == ("compare", "2 nodes with H100 agree: h[1-2]")
    assert told(*nodes, status=Status.UNKNOWN) == [("compare", "c1: the only node with no GPU")]


def test_a_fact_that_was_not_seen_is_no_difference():
    blind = node("n3")
    del blind["facts"]["shm"]
    assert told(node("n1"), node("n2"), blind) == []
    assert told(node("n1"), node("n2"), blind, status=Status.UNKNOWN) == [("shm", "n3: no /dev/shm in the snapshot")]
