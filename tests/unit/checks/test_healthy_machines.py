"""Healthy machines and scripts that differ from the plain case, each beside the real fault that it resembles."""

import time
from dataclasses import replace
from pathlib import Path

import pytest

from preflight.core.text import GiB
from preflight.facts.accelerators import other_accelerator
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Driver, Gpus
from preflight.facts.host import Host
from preflight.facts.nccl import NcclSettings
from preflight.facts.node import Limits, SharedMemory
from preflight.facts.python import Package, PythonEnv, Torch
from preflight.facts.request import Deadline, Environ, Options
from preflight.inspection import prepare
from preflight.probes import host
from preflight_checks.gpu_count import enough_gpus
from preflight_checks.gpu_health import expected_driver, healthy_gpus
from preflight_checks.limits import roomy_limits
from preflight_checks.shm import room_in_shm
from tests.unit.checks.test_node_checks import JOB, SCRIPT, cards, machine, status

SLURM, POD = {"SLURM_JOB_ID": "1"}, {"KUBERNETES_SERVICE_HOST": "k"}


@pytest.fixture
def host_with(monkeypatch):
    """Read the host under these variables, whatever container the tests themselves run in."""

    def read(variables):
        with monkeypatch.context() as patch:
            patch.setattr(host.os.path, "exists", lambda _: False)
            return host.host(Environ(variables=variables))

    return read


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


def test_a_driver_is_expected_only_where_there_would_be_one(host_with):
    wanted = Options(expect_driver="550")
    assert status(expected_driver, wanted, Driver(), Host(name="a")) == "fail"
    assert status(expected_driver, wanted, Driver(), host_with(POD)) == "skip"
    assert status(expected_driver, wanted, Driver(gpus=Gpus(other="AMD GPUs"))) == "skip"


@pytest.mark.parametrize(
    ("build", "package", "gpus", "expected"),
    [
        ({}, "numpy", Gpus(other="AMD GPUs"), None),  # a laptop's graphics, under a CPU job
        ({}, "torch-npu", Gpus(), "Ascend NPUs"),
        ({"cuda": (12, 4)}, "torch-xla", Gpus(), "XLA devices"),
        ({"cuda": (12, 4)}, "torch-xla", machine(), None),
        ({"cuda": (12, 4)}, "numpy", Gpus(other="AMD GPUs"), None),
        ({"cuda": (12, 4)}, "numpy", Gpus(other="Jetson GPUs"), "Jetson GPUs"),
        ({"hip": "6.2"}, "numpy", Gpus(), "AMD GPUs"),
    ],
)
def test_what_the_job_would_train_on(build, package, gpus, expected):
    python = PythonEnv(executable=Path("python"), prefix=Path(), python=(3, 11), packages={package: Package("1")})
    assert other_accelerator(python, Torch(version="2.5.1", folder=Path(), **build), gpus) == expected


@pytest.mark.parametrize(
    ("fabric", "error", "expected"),
    [((3, 3), 0, "pass"), ((3, 3), None, "unknown"), ((3, 3), 802, "fail"), ((1, 0), None, "warn")],
)
def test_only_cuinit_s_error_proves_a_broken_fabric(fabric, error, expected):
    devices = tuple(replace(gpu, fabric_state=fabric[0], fabric_status=fabric[1]) for gpu in cards(4))
    assert status(healthy_gpus, Driver(gpus=machine(devices)), CudaDriver(version=(12, 4), error=error)) == expected


@pytest.mark.parametrize(("uses_accelerate", "expected"), [(True, "fail"), (False, "warn")])
def test_a_lone_loop_may_take_another_gpu_than_the_first(uses_accelerate, expected):
    driver = Driver(gpus=machine((replace(cards(4)[0], compute_mode=2), *cards(4)[1:])))
    script = replace(SCRIPT, uses_accelerate=uses_accelerate)
    assert status(healthy_gpus, driver, replace(JOB, nproc_per_node=1), script) == expected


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
    assert status(enough_gpus, job, Options(), replace(SCRIPT, **changes)) == expected


@pytest.mark.parametrize("total", [None, GiB])
def test_a_read_only_shm_is_no_pass_even_where_nccl_needs_none(total):
    alone = replace(JOB, nproc_per_node=1)
    assert status(room_in_shm, SharedMemory(total=total, free=total, writable=False), alone, NcclSettings()) == "warn"


def test_a_running_task_needs_no_room_to_start():
    assert status(roomy_limits, Limits(pids_max=2048, pids_used=2046), replace(JOB, per_task=True)) == "warn"


@pytest.mark.parametrize(("left", "expected"), [(2, 1), (9, 2), (90, 20)])
def test_a_wait_grows_with_the_timeout(left, expected):
    assert Deadline(time.monotonic() + left).allowance(2.0) == pytest.approx(expected, abs=0.5)


def test_a_long_timeout_reaches_the_ordinary_checks_under_live():
    engine = prepare([], Options(live=True, timeout=300), given={Gpus: Gpus()}).engine
    assert engine.get(Deadline).remaining() > 60
