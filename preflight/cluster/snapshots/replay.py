"""--machine: judges a job against a snapshot. Only the job's own files and variables are taken from this machine."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from preflight.cluster.snapshots.storage import Snapshot
from preflight.core.findings import Finding
from preflight.core.plugins import NotApplicable, Unavailable
from preflight.engine import Engine
from preflight.facts.command import Command, Executable
from preflight.facts.cuda import OpBuild, TorchKernels
from preflight.facts.host import Login
from preflight.facts.job import Job, ScriptFile
from preflight.facts.model import ModelFiles
from preflight.facts.nccl import NcclSearch
from preflight.facts.network import Master
from preflight.facts.packages import Requirements
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Options
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.inspection import Inspection, prepare
from preflight.job.frameworks.descriptors import FRAMEWORK_COMMANDS
from preflight.report import Report
from preflight.verdict import Circumstances

PYTHON_FACTS: tuple[type, ...] = (PythonEnv, Torch, TorchKernels, NcclSearch, Requirements)
# The modules whose distributions have the same name.
NAMED_ALIKE = ("accelerate", "bitsandbytes", "datasets", "deepspeed", "flash_attn", "peft", "transformers", "trl")


@dataclass
class Replay(Inspection):
    """An inspection whose node is a snapshot."""

    taken: str = ""
    snapshot: Snapshot | None = None

    def summary(self, findings: Iterable[Finding]) -> Report:
        report = super().summary(findings)
        return replace(report, title=f"{report.title} (snapshot of {report.host}, {self.taken or 'undated'})".strip())

    def circumstances(self) -> Circumstances:
        return super().circumstances()._replace(from_snapshot=True, files_elsewhere=self._files_are_elsewhere())

    def _files_are_elsewhere(self) -> bool:
        """Whether the job's script, or the configs that its framework ships, may be on that node only."""
        script = self.engine.known(ScriptFile)
        if script and not script.exists:
            return True
        python = self.engine.known(PythonEnv)
        python_is_here = python is not None and os.path.isdir(python.prefix)
        ships_configs = Path(*self.command.inner[:1]).name in FRAMEWORK_COMMANDS
        return ships_configs and not python_is_here


def prepare_replay(
    snapshot: Snapshot,
    argv: Sequence[str],
    options: Options,
    given: Mapping[type, object] | None = None,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> Replay:
    """Set an inspection up, as `prepare` does, with the snapshot's facts in place of this machine's."""
    if env is None:  # exported variables go along to a job, but this machine's choice of GPUs means nothing there
        env = {name: text for name, text in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    env = {**snapshot.stored.variables, **env}
    python_is_given = PythonEnv in (given or {})
    inspection = prepare(argv, options, env=env, cwd=cwd, given=given, machine=snapshot.facts)
    engine = inspection.engine
    has_job = bool(argv or options.job)
    if options.python and not python_is_given:
        _take_python_from_here(engine, options)
    elif has_job and not python_is_given:
        _distrust_other_python(engine, snapshot, inspection.command)
    needless = _needless_for_job(engine) if has_job else _needless_without_job(inspection)
    for fact in needless:
        engine.give(fact, NotApplicable("it doesn't apply here"))
    if not options.python and not python_is_given:
        _trust_only_listed_packages(engine)
    return Replay(**vars(replace(inspection, is_replay=True)), taken=snapshot.stored.taken, snapshot=snapshot)


def _take_python_from_here(engine: Engine, options: Options) -> None:
    here = prepare((), options).engine
    here.gather(*PYTHON_FACTS)
    for fact in PYTHON_FACTS:
        try:
            engine.give(fact, here.get(fact))
        except Unavailable as gap:
            if fact is Torch:  # a job does need torch, so its lack is never `NotApplicable`
                engine.give(fact, Unavailable(gap.reason))
            else:
                engine.give(fact, gap)


def _trust_only_listed_packages(engine: Engine) -> None:
    """Call an import missing only if its distribution is: the snapshot lists those, and not the node's files."""
    if script := engine.known(Script):
        missing = tuple(each for each in script.missing if each.module in NAMED_ALIKE)
        engine.give(Script, script._replace(missing=missing))


def _needless_for_job(engine: Engine) -> Iterator[type]:
    """Yield the facts that this job has no use for. No snapshot holds them, so they would be unknown."""
    engine.gather(Job, Training)
    job = engine.known(Job)
    training = engine.known(Training)
    yield Login
    if training and not training.deepspeed:
        yield OpBuild
    if job and job.nnodes == 1 and job.master_addr in (None, "localhost", "127.0.0.1"):
        yield Master


def _needless_without_job(inspection: Inspection) -> Iterator[type]:
    yield from (Login, Executable)
    for fact, probe in inspection.catalog.probes.items():
        required = {need.fact for need in probe.needs if not need.optional}
        if not probe.portable and required & {Job, Training, ModelFiles}:
            yield fact


def _distrust_other_python(engine: Engine, snapshot: Snapshot, command: Command) -> None:
    """Make the snapshot's Python unknown if it can't be taken for the job's."""
    python = snapshot.known(PythonEnv)
    if not python or not snapshot.known(Torch):
        reason = "the snapshot saw no Python with torch"
    elif _names_other_python(command, python):
        reason = f"the job names another Python than the snapshot's {python.executable}"
    else:
        return
    for fact in PYTHON_FACTS:
        engine.give(fact, Unavailable(reason, "pass --python"))


def _names_other_python(command: Command, python: PythonEnv) -> bool:
    if command.runner:
        return True
    program = Path(*command.inner[:1])
    return program.parent.name == "bin" and program.absolute().parent != python.executable.parent
