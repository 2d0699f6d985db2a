from dataclasses import replace
from pathlib import Path

import pytest

from preflight.core.text import MiB
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Driver, Gpus, GpuUser, Xids
from preflight.facts.host import Host
from preflight.facts.node import SharedMemory
from preflight.facts.python import Torch
from preflight.facts.request import Options
from preflight_checks.gpu_health import expected_driver, healthy_gpus
from preflight_checks.shm import room_in_shm
from tests.support.judging import JOB, POD, SCRIPT, cards, machine, status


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


def test_a_driver_is_expected_only_where_there_would_be_one(host_with):
    wanted = Options(expect_driver="550")
    assert status(expected_driver, wanted, Driver(), Host(name="a")) == "fail"
    assert status(expected_driver, wanted, Driver(), host_with(POD)) == "skip"
    assert status(expected_driver, wanted, Driver(gpus=Gpus(other="AMD GPUs"))) == "skip"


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
