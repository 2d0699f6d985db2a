"""snapshot and --machine, as commands."""

import json
import os
import subprocess

import jsonschema
import pytest

from preflight.cluster.snapshots.storage import restore
from preflight.facts.host import Host
from tests.support import rig
from tests.support.running import ROOT
from tests.support.snapshots import STORED

SCHEMA = json.loads((ROOT / "docs/schemas/snapshot.json").read_text())


def test_a_new_snapshot_fits_the_schema_opens_and_holds_no_secret():
    secrets = {"HF_TOKEN": "notARealToken", "NCCL_AUTH_TOKEN": "notARealOne", "NCCL_TOPO_FILE": "x://me:notAReal@host"}
    done = subprocess.run([rig.PROGRAM, "snapshot", "--timeout=60"], env=os.environ | secrets, capture_output=True)
    data = json.loads(done.stdout)
    jsonschema.validate(data, SCHEMA)
    assert data["facts"].keys() | data["gaps"].keys() == SCHEMA["properties"]["facts"]["properties"].keys()
    assert restore(data).known(Host).name == os.uname().nodename
    assert "NCCL_TOPO_FILE" in data["variables"]
    assert b"notAReal" not in done.stdout


def test_fit_takes_the_nodes_gpus():
    words = [rig.PROGRAM, "fit", f"--machine={STORED}", "--model=7B", "--strategy=fsdp", "--timeout=60"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, "8 ranks on 8 x A100 80 GiB" in done.stdout) == (0, True)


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
