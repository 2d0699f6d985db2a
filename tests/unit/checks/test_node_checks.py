"""The rules of the GPU and node checks that a simulated machine can't show."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.findings import worst
from preflight.core.text import MiB
from preflight.facts.cuda import CudaDriver, OpBuild
from preflight.facts.gpus import Driver, Gpu, Gpus, GpuUser, Xids
from preflight.facts.host import Cgroups, Host
from preflight.facts.job import Job, Launcher
from preflight.facts.nccl import NcclLibrary, NcclSearch, NcclSettings
from preflight.facts.node import Cpus, Limits, Rdma, RdmaPort, SharedMemory
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.rehearsal import Attempt, Rank, Rehearsal
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.probes import node
from preflight_checks._shm import Layout
from preflight_checks.cpu import enough_cpus
from preflight_checks.cuda_stack.build import accepts, ops_can_compile
from preflight_checks.gpu_health import healthy_gpus
from preflight_checks.infiniband import ports_are_up
from preflight_checks.limits import roomy_limits
from preflight_checks.nccl import suits_the_node
from preflight_checks.shm import room_in_shm

JOB = Job(launcher=Launcher(name="torchrun"), nproc_per_node=4)
TWO_NODES = replace(JOB, nnodes=2, min_nodes=2)
SCRIPT = Script(path=Path("train.py"))


def cards(number, nvlink=False):
    everyone = tuple(range(number))
    links = {"nvlink_peers": everyone} if nvlink else {"no_p2p": everyone}
    return tuple(Gpu(index=index, name="A100", bus=f"0000:0{index}:00", **links) for index in everyone)


def machine(devices=None, cuda=(12, 4)):
    return Gpus(devices=devices or cards(4), driver="550.90.07", cuda=cuda)


def rehearsal(backend="nccl", nodes=1, stage="done"):
    attempt = Attempt(ranks=(Rank(rank=0, host="a", stage=stage),), seconds=1)
    return Rehearsal(backend=backend, world_size=4, nodes=nodes, whole_job=True, attempts=(attempt,))


def judge(check, *changes, spot=False):
    """Run a check on a healthy four-rank job, with these facts changed."""
    python = PythonEnv(executable=Path("python"), prefix=Path("/env"), python=(3, 11))
    usual = [
        JOB,
        Host(name="a"),
        machine(),
        NcclSettings(),
        NcclLibrary(version=(2, 21, 5)),
        Training(uses_trainer=True),
    ]
    usual += [python, Torch(version="2.5.1", folder=Path("torch"), cuda=(12, 4)), CudaDriver(version=(12, 4), error=0)]
    facts = {type(fact): fact for fact in (*usual, *changes)} | ({Job: None, Training: None} if spot else {})
    return check(**{need.name: facts.get(need.fact) for need in check.needs})


def status(check, *changes, spot=False):
    return worst(finding.status for finding in judge(check, *changes, spot=spot)).value


@pytest.mark.parametrize(
    ("version", "ranks", "nodes", "nvlink", "least", "most"),
    [
        ((2, 14, 3), 8, 1, True, 32, 32),
        ((2, 14, 3), 2, 1, False, 45, 155),
        ((2, 14, 3), 4, 1, False, 145, 384),
        ((2, 14, 3), 8, 1, False, 308, 841),
        ((2, 27, 5), 8, 1, True, 0, 0),
        ((2, 27, 5), 8, 1, False, 147, 809),
        ((2, 27, 5), 8, 2, True, 32, 252),
        ((2, 31, 0), 8, 1, False, 0, 809),
    ],
)
def test_shm_bounds(version, ranks, nodes, nvlink, least, most):
    layout = Layout(NcclLibrary(version=version), NcclSettings(), cards(ranks, nvlink), (12, 4), ranks, nodes)
    assert (round(layout.least() / MiB), round(layout.most() / MiB)) == (least, most)


NAMES = "P2P_DISABLE P2P_LEVEL SHM_DISABLE CUMEM_ENABLE CUMEM_HOST_ENABLE RUNTIME_CONNECT"
NAMES += " BUFFSIZE MIN_NCHANNELS MAX_NCHANNELS"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    minor=st.integers(7, 33),
    ranks=st.integers(1, 8),
    nodes=st.integers(1, 2),
    values=st.dictionaries(st.sampled_from(NAMES.split()), st.sampled_from(["0", "1", "-1", "8", "x", "", "0x100000"])),
)
def test_the_lower_bound_is_never_above_the_safe_one(minor, ranks, nodes, values):
    chosen = NcclSettings(values={f"NCCL_{name}": value for name, value in values.items()})
    layout = Layout(NcclLibrary(version=(2, minor, 3)), chosen, cards(ranks), (12, 8), ranks, nodes)
    assert 0 <= layout.least() <= layout.most()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (SCRIPT, "fail"),
        (replace(SCRIPT, environment={"NCCL_SHM_DISABLE": "1"}), "warn"),
        (replace(SCRIPT, backend="gloo"), "pass"),
        (replace(JOB, on_cpu=True), "pass"),
        (replace(JOB, per_task=True), "warn"),
        (replace(JOB, nproc_per_node=None), "unknown"),
        (rehearsal(), "pass"),
        (rehearsal("gloo"), "fail"),
        (rehearsal(stage="init"), "fail"),
    ],
)
def test_small_shm_stops_only_what_is_certain(change, expected):
    assert status(room_in_shm, SharedMemory(total=64 * MiB, free=64 * MiB), change) == expected


@pytest.mark.parametrize(
    ("container", "words"),
    [("kubernetes", "emptyDir"), ("docker", "docker run --shm-size"), ("apptainer", "remount"), (None, "remount")],
)
def test_the_shm_fix_leads_with_what_works_from_inside(container, words):
    (finding,) = judge(room_in_shm, SharedMemory(total=128 * MiB, free=128 * MiB), Host(name="a", container=container))
    assert finding.fix.index("NCCL_SHM_DISABLE=1") < finding.fix.index(words)


def test_rocm_is_never_stopped():
    rocm = Torch(version="2.5.1+rocm6.2", folder=Path("torch"), hip="6.2")
    job = replace(JOB, accelerator="AMD GPUs")
    assert status(healthy_gpus, job, rocm, Driver(problem="NVML can't start", code=18)) == "unknown"
    assert status(room_in_shm, job, Gpus(), SharedMemory(total=64 * MiB, free=64 * MiB)) == "unknown"


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (("0000:01:00", 79, 600.0), "warn"),
        (("0000:01:00", 119, None), "warn"),
        (("0000:01:00", 31, 600.0), "pass"),
        (("0000:01:00", 79, 3 * 86400.0), "pass"),
        (("0000:99:00", 79, 600.0), "pass"),
    ],
)
def test_only_recent_fatal_xids_of_these_gpus_count(event, expected):
    assert status(healthy_gpus, Driver(gpus=machine()), Xids((event,))) == expected


@pytest.mark.parametrize(
    ("first", "job", "expected"),
    [
        ({"compute_mode": 3, "users": (GpuUser(7, 1),)}, JOB, "fail"),
        ({"compute_mode": 3, "users": (GpuUser(7, 1),), "mps": True}, JOB, "pass"),
        ({"compute_mode": 3, "users": (GpuUser(7, 1),)}, replace(JOB, per_task=True), "warn"),
        ({"compute_mode": 2, "name": "H100", "capability": (9, 0)}, replace(JOB, nproc_per_node=2), "warn"),
        ({"compute_mode": 2}, replace(JOB, env={"CUDA_VISIBLE_DEVICES": ""}), "skip"),
        ({"error": "Insufficient Permissions"}, JOB, "unknown"),
    ],
    ids=["held", "mps", "sibling", "order-in-doubt", "hidden", "no-permission"],
)
def test_only_a_gpu_that_is_surely_the_jobs_stops_it(first, job, expected):
    devices = (replace(cards(4)[0], **first), *cards(4)[1:])
    assert status(healthy_gpus, Driver(gpus=machine(devices)), job) == expected


def test_cuda_failing_on_another_gpu_does_not_stop_the_job():
    elsewhere = replace(JOB, nproc_per_node=2, env={"CUDA_VISIBLE_DEVICES": "2,3"})
    assert status(healthy_gpus, Driver(gpus=machine()), CudaDriver(version=(12, 4), error=999), elsewhere) == "warn"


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
    assert status(suits_the_node, *changes, Limits(numa_filtered=True)) == expected


def test_only_a_rehearsal_between_nodes_overrules_memlock():
    facts = TWO_NODES, Rdma(ports=(RdmaPort(device="mlx5_0"),))
    assert status(roomy_limits, *facts, Limits(memlock=65536), rehearsal()) == "warn"
    assert status(roomy_limits, *facts, Limits(memlock=65536), rehearsal(nodes=2)) == "pass"
    assert status(roomy_limits, *facts, Limits(memlock=65536, may_lock=True)) == "pass"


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


@pytest.mark.parametrize(("used", "expected"), [(0, "pass"), (2000, "warn"), (2046, "fail")])
def test_pids_max(used, expected):
    assert status(roomy_limits, Limits(pids_max=2048, pids_used=used)) == expected


def cgroup(folder, **files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name.replace("_", ".", 1)).write_text(f"{text}\n")
    return folder


def test_the_tightest_cgroup_binds(tmp_path):
    leaf = cgroup(tmp_path / "leaf", pids_max="max", cpu_max="max 100000")
    pod = cgroup(tmp_path / "pod", pids_max=500, pids_current=10, cpu_max="250000 100000")
    top = cgroup(tmp_path / "top", pids_max=4000, pids_current=3900, cpu_cfs_quota_us=-1, cpu_cfs_period_us=100000)
    old = cgroup(tmp_path / "old", cpu_cfs_quota_us=150000, cpu_cfs_period_us=100000)
    assert node.limits(Cgroups(pids=(leaf, pod, top))).pids_max == 4000
    assert [node.cpus(Cgroups(cpu=folders)).quota for folders in [(leaf, top), (leaf, pod), (pod, old)]] == [
        None,
        2.5,
        1.5,
    ]


def test_the_open_files_fix_works_in_a_real_shell():
    read = f"{sys.executable} -c 'from preflight.probes.node import limits; print(limits(None).open_files)'"
    (finding,) = judge(roomy_limits, Limits(open_files=100, open_files_hard=900))
    output = subprocess.check_output(["bash", "-c", f"ulimit -n 900; ulimit -Sn 100; {read}\n{finding.fix}\n{read}"])
    assert output.split() == [b"100", b"900"]


@pytest.mark.parametrize(
    ("cpus", "workers", "threads", "summary"),
    [
        (Cpus(total=64, allowed=64), 8, "1", "64 CPUs"),
        (Cpus(total=64, allowed=64, quota=2.5), 0, "1", "4 ranks share 2.5 CPUs"),
        (Cpus(total=64, allowed=1), 0, "1", "4 ranks share 1 CPU"),
        (Cpus(total=8, allowed=8), 16, "1", "64 loader workers share 8 CPUs"),
        (Cpus(total=8, allowed=8), 0, "8", "32 OpenMP threads share 8 CPUs"),
    ],
)
def test_cpus(cpus, workers, threads, summary):
    (finding,) = judge(
        enough_cpus, cpus, Training(loader_workers=workers), replace(JOB, env={"OMP_NUM_THREADS": threads})
    )
    assert (finding.summary, finding.status) == (summary, "warn" if "share" in summary else "pass")
