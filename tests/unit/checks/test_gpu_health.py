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
        (("0000:01:00", 149, 600.0), "warn"),
        (("0000:01:00", 154, 600.0), "warn"),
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
    script = SCRIPT._replace(uses_accelerate=uses_accelerate)
    assert status(healthy_gpus, driver, replace(JOB, nproc_per_node=1), script) == expected


@pytest.mark.parametrize(
    ("name", "links", "expected"),
    [
        ("NVIDIA GB200", [18, 18, 18, 0], "warn"),
        ("NVIDIA H200", [14] * 8, "warn"),
        ("NVIDIA H800", [0] * 2, "warn"),
        ("NVIDIA H800", [8] * 8, "pass"),
        ("NVIDIA GH200 144G HBM3e", [0], "pass"),
        ("NVIDIA A100 80GB PCIe", [0] * 4, "pass"),
        ("NVIDIA H100 PCIe", [0] * 4, "pass"),
        ("NVIDIA H200 NVL", [18, 18, 0, 0], "pass"),
        ("NVIDIA RTX A6000", [4, 4, 0], "pass"),
    ],
)
def test_a_board_needs_its_nvlinks_and_a_card_does_not(name, links, expected):
    devices = tuple(replace(gpu, name=name, nvlinks=up) for gpu, up in zip(cards(len(links)), links, strict=True))
    assert status(healthy_gpus, Driver(gpus=machine(devices))) == expected


@pytest.mark.parametrize(("action", "spot", "for_job"), [(0, "pass", "pass"), (1, "fail", "warn"), (4, "warn", "warn")])
def test_the_drivers_call_for_a_reset_overrules_the_log(action, spot, for_job):
    driver = Driver(gpus=machine(tuple(replace(gpu, recovery_action=action) for gpu in cards(4))))
    log = Xids((("0000:01:00", 154, 60.0),))
    assert (status(healthy_gpus, driver, log, spot=True), status(healthy_gpus, driver, log)) == (spot, for_job)


def test_a_warning_hides_no_failure_of_the_same_gpu():
    devices = (replace(cards(4)[0], ecc_errors=1, compute_mode=2), *cards(4)[1:])
    assert status(healthy_gpus, Driver(gpus=machine(devices)), JOB) == "fail"
