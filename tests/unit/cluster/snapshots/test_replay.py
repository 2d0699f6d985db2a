import pytest

from preflight.cluster.snapshots.replay import prepare_replay
from preflight.cluster.snapshots.storage import restore
from preflight.facts.request import Options
from tests.support.snapshots import node

SCRIPT = "import torch, transformers, yaml, sklearn\ntorch.distributed.init_process_group('nccl')\n"
JOB = ("torchrun", "--nproc-per-node=8", "train.py")


@pytest.fixture
def judge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)

    def judge(data, words=JOB, **options):
        report = prepare_replay(restore(data), words, Options(timeout=60, **options)).report()
        return {check: str(status) for check, status in report.by_check().items()}

    return judge


def loud(statuses):
    return {check: status for check, status in statuses.items() if status in ("warn", "fail")}


def test_a_healthy_node_passes_and_this_machine_has_no_say(judge, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", "/nowhere")  # no Slurm to ask
    statuses = judge(node(), ("srun", *JOB))
    assert not loud(statuses)
    assert {statuses[id] for id in ("gpu-count", "shm", "cuda-stack", "nccl", "network", "cpu", "packages")} == {"pass"}
    assert statuses["port"] == "unknown"


def test_a_spot_check_leaves_only_the_port_unknown(judge):
    assert [check for check, status in judge(node(), ()).items() if status not in ("pass", "skip")] == ["port"]


@pytest.mark.parametrize(
    ("changes", "words", "check"),
    [
        ({}, ("CUDA_VISIBLE_DEVICES=0,1", *JOB), "gpu-count"),
        ({}, ("NCCL_SOCKET_IFNAME=ib7", *JOB), "network"),
        ({}, ("torchrun", "--no-such-flag", "train.py"), "launch"),
        ({"shm__total": 2**20, "shm__free": 2**20}, JOB, "shm"),
        ({"torch__cuda": [13, 0]}, JOB, "cuda-stack"),
        ({"nccl__library": None}, JOB, "nccl"),
        ({"nccl_conf__entries": [["NCCL_SOCKET_IFNAME", "ib7", "/etc/nccl.conf"]]}, JOB, "network"),
        ({"python__packages": {"torch": {"version": "2.5.1"}}}, JOB, "packages"),
    ],
)
def test_a_job_fails_on_the_nodes_facts(judge, changes, words, check):
    assert judge(node(**changes), words)[check] == "fail"


def test_the_nodes_variables_count(judge):
    assert judge(node() | {"variables": {"CUDA_VISIBLE_DEVICES": "0"}})["gpu-count"] == "fail"


def test_memory_is_judged_against_the_nodes_gpus(judge):
    job = {"model": "70B", "strategy": "ddp", "tuning": "full", "precision": "bf16", "optimizer": "adamw_torch"}
    assert judge(node(), job=job)["gpu-memory"] == "fail"
    assert judge(node(), job=job | {"model": "0.5B"})["gpu-memory"] == "pass"


def test_a_job_whose_files_are_not_here_is_not_stopped(judge):
    assert loud(judge(node(), ("torchrun", "--nproc-per-node=8", "theirs.py"))) == {"launch": "warn"}


def test_another_python_than_the_jobs_judges_nothing(judge):
    old = node(torch__cuda=[13, 0])
    assert judge(old, ("/home/me/venv/bin/torchrun", *JOB[1:]))["cuda-stack"] == "unknown"
    old["gaps"]["torch"] = {"reason": "no torch is installed", "applies": False}
    assert judge(old)["cuda-stack"] == "unknown"
