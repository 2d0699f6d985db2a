"""--machine: judges a job against a snapshot. Only the job's own files and variables are taken from this machine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from preflight.cluster.snapshot import Snapshot
from preflight.facts.command import Command
from preflight.facts.cuda import TorchKernels
from preflight.facts.job import ScriptFile
from preflight.facts.nccl import NcclSearch
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Options
from preflight.findings import Finding, Status
from preflight.inspection import Inspection, prepare
from preflight.plugins import Unavailable
from preflight.report import Report

PYTHON_FACTS = (PythonEnv, Torch, TorchKernels, NcclSearch)
ABOUT_FILES = ("launch", "deepspeed-config")


@dataclass
class Replay(Inspection):
    taken: str = ""

    def summary(self, findings: Iterable[Finding]) -> Report:
        report = super().summary(map(self._allowing_for_distance, findings))
        return replace(report, title=f"{report.title} (snapshot of {report.host}, {self.taken or 'undated'})".strip())

    def _allowing_for_distance(self, finding: Finding) -> Finding:
        """What was busy then may be free now, and a job whose script isn't here may have its files there."""
        script = self.engine.known(ScriptFile)
        if finding.status is not Status.FAIL:
            return finding
        if finding.transient:
            doubt = "it may have passed since the snapshot"
        elif finding.check in ABOUT_FILES and script and not script.exists:
            doubt = "the job's files may be on that node only"
        else:
            return finding
        return replace(finding, status=Status.WARN, notes=(*finding.notes, f"only a warning, since {doubt}"))


def prepare_replay(
    snapshot: Snapshot, words: Sequence[str], options: Options, given: Mapping[type, object] | None = None
) -> Replay:
    # Exported variables go along to a job, but this machine's choice of GPUs means nothing there.
    env = {**snapshot.variables, **{name: text for name, text in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}}
    inspection = prepare(words, options, env=env, given=given, machine=snapshot.facts)
    if options.python:
        here = prepare((), options).engine
        here.gather(*PYTHON_FACTS)
        for fact in PYTHON_FACTS:
            try:
                inspection.engine.give(fact, here.get(fact))
            except Unavailable as gap:
                inspection.engine.give(fact, gap)
    elif (words or options.job) and (reason := _other_python(snapshot, inspection.command)):
        for fact in PYTHON_FACTS:
            inspection.engine.give(fact, Unavailable(reason, "pass --python"))
    return Replay(**vars(inspection), taken=snapshot.taken)


def _other_python(snapshot: Snapshot, command: Command) -> str:
    """Why the Python that the snapshot saw can't be taken for the job's."""
    python, program = snapshot.known(PythonEnv), Path(*command.inner[:1])
    if not python or not snapshot.known(Torch):
        return "the snapshot saw no Python with torch"
    if command.runner or (program.parent.name == "bin" and program.absolute().parent != python.executable.parent):
        return f"the job names another Python than the snapshot's {python.executable}"
    return ""
