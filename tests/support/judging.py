"""A healthy four-rank job on a healthy machine, for tests that change one fact and run one check."""

from dataclasses import replace
from pathlib import Path

from preflight.core.findings import worst
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import Host
from preflight.facts.job import Job, Launcher
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.rehearsal import Attempt, Rank, Rehearsal
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job.edits import write_fix
from preflight.verdict import Circumstances, settle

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
    findings = check(**{need.name: facts.get(need.fact) for need in check.needs})
    findings = [write_fix(finding, facts[Job], facts[Training]) for finding in findings]
    return settle(findings, Circumstances(rehearsal=facts.get(Rehearsal)))


def status(check, *changes, spot=False):
    return worst(finding.status for finding in judge(check, *changes, spot=spot)).value


SLURM, POD = {"SLURM_JOB_ID": "1"}, {"KUBERNETES_SERVICE_HOST": "k"}
