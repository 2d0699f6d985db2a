"""snapshot, and --machine."""

import json
import os
import subprocess

import jsonschema
import pytest

from preflight.cluster.codec import encode
from preflight.cluster.snapshots.replay import prepare_replay
from preflight.cluster.snapshots.storage import FACTS, load, restore
from preflight.core.plugins import Unavailable
from preflight.facts.gpus import Driver
from preflight.facts.host import Host
from preflight.facts.node import SharedMemory
from preflight.facts.request import Options
from preflight.system.files import BadFile
from tests.support import rig
from tests.support.running import ROOT
from tests.support.snapshots import STORED, node

SCHEMA = json.loads((ROOT / "docs/schemas/snapshot.json").read_text())
SCRIPT = "import torch, transformers, yaml, sklearn\ntorch.distributed.init_process_group('nccl')\n"
JOB = ("torchrun", "--nproc-per-node=8", "train.py")


def holds(whole, part):
    if isinstance(part, dict):
        return all(name in whole and holds(whole[name], value) for name, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_the_first_format_opens_with_nothing_lost():
    stored, snapshot = node(), load(STORED)
    jsonschema.validate(stored, SCHEMA)
    for name, data in stored["facts"].items():
        assert holds(encode(snapshot.known(FACTS[name])), data), f"a field of {name} was renamed or removed"


def test_a_new_snapshot_fits_the_schema_opens_and_holds_no_secret():
    secrets = {"HF_TOKEN": "notARealToken", "NCCL_AUTH_TOKEN": "notARealOne", "NCCL_TOPO_FILE": "x://me:notAReal@host"}
    done = subprocess.run([rig.PROGRAM, "snapshot", "--timeout=60"], env=os.environ | secrets, capture_output=True)
    data = json.loads(done.stdout)
    jsonschema.validate(data, SCHEMA)
    assert data["facts"].keys() | data["gaps"].keys() == SCHEMA["properties"]["facts"]["properties"].keys()
    assert restore(data).known(Host).name == os.uname().nodename
    assert "NCCL_TOPO_FILE" in data["variables"]
    assert b"notAReal" not in done.stdout


def test_what_another_release_wrote_is_ignored_or_unknown():
    data = node(later={"a": 1}, driver__later=1, host__container="jail")
    del data["facts"]["shm"]
    snapshot = restore(data)
    assert len(snapshot.known(Driver).gpus.devices) == 8
    assert isinstance(snapshot.facts[SharedMemory], Unavailable)
    assert "host.container is 'jail'" in snapshot.facts[Host].reason


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_snapshot_that_came_through_windows_opens(tmp_path, encoding):
    (tmp_path / "n.json").write_text(STORED.read_text(), encoding=encoding, newline="\r\n")
    assert load(tmp_path / "n.json").known(Driver) == load(STORED).known(Driver)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (STORED.read_text()[:500], "is not valid JSON"),
        ('{"schema": 1, "findings": []}', "is not a snapshot"),
        ("[" * 100_000, "is not a snapshot"),
        (json.dumps(node() | {"schema": 2}), "has schema 2.*upgrade"),
        (json.dumps(node(memory__total="1 TB")), "memory.total should be a whole number, not '1 TB'"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, text, message):
    (tmp_path / "n.json").write_text(text)
    with pytest.raises(BadFile, match=message):
        load(tmp_path / "n.json")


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


def test_fit_takes_the_nodes_gpus():
    words = [rig.PROGRAM, "fit", f"--machine={STORED}", "--model=7B", "--strategy=fsdp", "--timeout=60"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, "8 ranks on 8 x A100 80 GiB" in done.stdout) == (0, True)


def test_a_job_whose_files_are_not_here_is_not_stopped(judge):
    assert loud(judge(node(), ("torchrun", "--nproc-per-node=8", "theirs.py"))) == {"launch": "warn"}


def test_another_python_than_the_jobs_judges_nothing(judge):
    old = node(torch__cuda=[13, 0])
    assert judge(old, ("/home/me/venv/bin/torchrun", *JOB[1:]))["cuda-stack"] == "unknown"
    old["gaps"]["torch"] = {"reason": "no torch is installed", "applies": False}
    assert judge(old)["cuda-stack"] == "unknown"


def test_with_python_the_jobs_own_environment_meets_the_nodes_driver(tmp_path):
    if reason := rig.obstacle():
        pytest.skip(reason)
    check = f"preflight check --machine {STORED} --only cuda-stack --timeout 60"
    job = "-- torchrun --nproc-per-node=8 train.py $JOB"
    line = f"{check} {job}; echo theirs=$?; {check} --python $(command -v python) {job}; echo ours=$?"
    said = rig.enter(rig.resolve({"like": "h100-node"}), line, capture_output=True).stdout
    assert "theirs=0" in said
    assert "ours=1" in said


def test_a_sick_nodes_snapshot_is_written_and_gives_the_same_verdict():
    if reason := rig.obstacle():
        pytest.skip(reason)
    machine = rig.resolve({"like": "a100-node", "gpu_faults": {"5": {"lost": True}}})
    line = "preflight snapshot --timeout 60 --output n.json; echo $?; preflight check --machine n.json --format nagios"
    done = rig.enter(machine, line, capture_output=True)
    assert done.stdout.startswith("1\nPREFLIGHT CRITICAL - gpu-health: GPU 5")
    assert "GPU 5" in done.stderr
