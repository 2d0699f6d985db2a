"""Batch scripts are judged beside a real Slurm, whose queue stays empty."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.daemons import SLURM, start_slurm
from tests.support.hosts import cluster

SETTINGS = """
GresTypes=gpu
SelectTypeParameters=CR_Core_Memory
PartitionName=small Nodes=ALL DefMemPerNode=500
"""
GOOD = """#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --mem=40G
#SBATCH --output=job.log
set -e
source venv/bin/activate
rm notes.txt
MASTER=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun torchrun --nnodes $SLURM_NNODES --nproc_per_node 4 \\
  --rdzv_backend c10d --rdzv_endpoint $MASTER:29500 \\
  train.py
"""
TRAIN = """
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
model = AutoModelForCausalLM.from_pretrained("model")
Trainer(model=model, args=TrainingArguments(output_dir="out", bf16=True)).train()
"""
STATIC = ("--rdzv_backend.*29500", "--node_rank $SLURM_NODEID --master_addr $MASTER")
NO_SRUN = ("srun ", "")
EACH_GPU = ("per-node=1(.*)per-task=16", r"per-node=4\1per-task=4")
# A change of the good script, the check that it fails, and what that says.
MISTAKES = {
    "fewer GPUs than ranks": (("gpu:4", "gpu:2"), "gpu-count", "#SBATCH --gres=gpu:4"),
    "the partition's default RAM": (("--mem=40G", "-p small"), "host-memory", r"default.*#SBATCH --mem=\d+G"),
    "a launcher for each GPU": (EACH_GPU, "launch", "#SBATCH --ntasks-per-node=1\n  #SBATCH --cpus-per-task=16"),
    "no srun": (NO_SRUN, "launch", "without srun"),
    "an early node rank": (STATIC, "launch", "SLURM_NODEID"),
    "a space after a backslash": (("29500 .", r"29500 \\ "), "launch", "backslash at line 13"),
    "no environment": (("source venv", "source env"), "launch", "doesn't activate"),
    "no log folder": (("job.log", "logs/job.log"), "launch", "22.05 doesn't create|mkdir"),
    "no such partition": (("--mem=40G", "--mem=40G -p gpu"), "launch", "invalid partition"),
    "too many CPUs": (("task=16", "task=17"), "cpu", "#SBATCH --cpus-per-task=16"),
}


class Site:
    """A login node, two nodes of four GPUs, and a user's folder."""

    def __init__(self, login, env, folder):
        self.login, self.env, self.folder = login, env, folder

    def run(self, *words):
        return self.login.run(*words, env=self.env, cwd=self.folder)

    def write(self, *changes):
        script = GOOD
        for pattern, replacement in changes:
            script, changed = re.subn(pattern, replacement, script, flags=re.DOTALL)
            assert changed
        (self.folder / "job.sbatch").write_text(script)
        (self.folder / "notes.txt").write_text("mine")

    def check(self):
        """Give the warnings and failures, having seen that nothing was queued or changed."""
        ids = "--only=launch,gpu-count,host-memory,cpu"
        done = self.run(
            "preflight", "check", "--intercept", "--format=json", "--timeout=60", ids, "sbatch", "job.sbatch"
        )
        assert self.run("squeue", "--noheader", "--states=all").stdout == ""
        assert (self.folder / "notes.txt").exists()
        return json.loads(done.stdout)["findings"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("job"), tmp_path_factory.mktemp("slurm")
    for index in range(4):
        (state / f"gpu{index}").touch()
    (state / "gres.conf").write_text(f"Name=gpu File={state}/gpu[0-3]\n")
    (folder / "train.py").write_text(TRAIN)
    (folder / "model").mkdir()
    shutil.copy(Path(__file__).parents[2] / "data/models/Qwen--Qwen2.5-0.5B.json", folder / "model/config.json")
    (folder / "venv/bin").mkdir(parents=True)
    (folder / "venv/bin/activate").write_text(f"export PATH={folder}/venv/bin:$PATH\n")
    (folder / "venv/bin/torchrun").write_text(f"#!{sys.executable}\nprint('LAUNCHED')\n")
    (folder / "venv/bin/torchrun").chmod(0o755)
    with cluster(3, needs=SLURM) as (login, *nodes):
        env = start_slurm(login, nodes, state, SETTINGS, hardware="CPUs=16 RealMemory=64000 Gres=gpu:4")
        yield Site(login, env | {"PATH": f"{os.path.dirname(sys.executable)}:{env['PATH']}"}, folder)


def test_the_usual_mistakes_are_caught_and_then_a_good_script_runs(site):
    for name, (change, check, says) in MISTAKES.items():
        site.write(change)
        failures = [finding for finding in site.check() if finding["status"] == "fail"]
        if name == "no log folder" and not site.run("sbatch", "--version").stdout.split()[1].startswith("22"):
            assert not failures
            continue
        assert [finding["check"] for finding in failures] == [check], name
        assert re.search(says, f"{failures[0]['summary']} {failures[0]['fix']}", re.DOTALL), name

    site.write()
    findings = site.check()
    assert not [finding for finding in findings if finding["status"] in ("warn", "fail")]
    passed = {finding["check"] for finding in findings if finding["status"] == "pass"}
    assert passed == {"launch", "gpu-count", "host-memory", "cpu"}
    assert site.run("sbatch", "--wait", "job.sbatch").returncode == 0
    assert (site.folder / "job.log").read_text().count("LAUNCHED") == 2

    for change, says in ((NO_SRUN, "without srun"), (EACH_GPU, "4 times on each node"), (STATIC, "node rank 0")):
        site.write(change, ("torchrun", "preflight run --only=launch --timeout=60 -- torchrun"))
        assert site.run("sbatch", "--wait", "job.sbatch").returncode != 0
        assert re.search(f"FAIL +launch .*{says}", (site.folder / "job.log").read_text())
