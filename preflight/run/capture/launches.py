"""Inspects one captured launch: on this machine, or on the share of a node that its request would get."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from preflight.allocation import facts_of_allocation, request_of
from preflight.cluster.snapshots.replay import PYTHON_FACTS, prepare_replay
from preflight.cluster.snapshots.storage import Snapshot
from preflight.core.findings import Finding
from preflight.core.plugins import Unavailable
from preflight.facts.batch import Allocation, Submission
from preflight.facts.command import Executable, Problem
from preflight.facts.cuda import CudaDriver
from preflight.facts.job import Launch, ScriptFile
from preflight.facts.nccl import NcclConf
from preflight.facts.python import Torch
from preflight.facts.request import TIMEOUT, Environ
from preflight.facts.training import Training
from preflight.inspection import Inspection, prepare
from preflight.job.launchers.python import PYTHON, python_program
from preflight.job.schedulers import BY_COMMAND
from preflight.job.schedulers.records import Request
from preflight.report import Report
from preflight.run.capture import files
from preflight.run.capture.running import CapturedLaunch, Failure, Outcome
from preflight.verdict import UnseenWork

# The probes of these modules read only files, which a cluster's nodes share with this machine.
READ_FILES = ("cuda", "data", "declarations", "inputs", "job", "libraries", "model", "nccl", "packages", "python")
NODE_FILES = (CudaDriver, NcclConf)  # of those modules, but each node has its own
NOT_ASKED = Unavailable("no scheduler is asked")
CHECKS_OF_FILES = ("deepspeed-config", "model-files", "data", "tokenizer", "resume", "disk", "hub", "packages", "smoke")
CHECKS_OF_PYTHON = ("cuda-stack", "nccl", "precision")
CHECKS_OF_SETTINGS = ("launch", "gpu-memory", "host-memory", "checkpoint-save", "precision", "shm")


def distinct(launches: Iterable[CapturedLaunch]) -> list[CapturedLaunch]:
    """Keep of each srun the launches of its last task that made any, and of equal launches the first."""
    launches = list(launches)
    launches = [launch for launch in launches if not _is_of_a_missing_script(launch)] or launches
    last_task = {launch.step: _task(launch) for launch in launches}
    kept: dict[object, CapturedLaunch] = {}
    for launch in launches:
        if launch.step is None or _task(launch) == last_task[launch.step]:
            key = (*launch.argv, launch.cwd, *launch.srun, launch.env.get("CUDA_VISIBLE_DEVICES"))
            kept.setdefault((key, tuple(launch.copies.values())), launch)
    return list(kept.values())


def _is_of_a_missing_script(launch: CapturedLaunch) -> bool:
    """Whether this is plain Python on a file that isn't there, and so may never have been meant to train."""
    program = python_program(launch.argv[1:])
    is_python = bool(PYTHON.match(os.path.basename(launch.argv[0])))
    return is_python and program.kind == "file" and launch.states.get(program.script or "") == files.ABSENT


def _task(launch: CapturedLaunch) -> tuple[str | None, str | None]:
    return launch.env.get("SLURM_NODEID"), launch.env.get("SLURM_LOCALID")


@dataclass
class LaunchJudge:
    """Judges the launches of one run of a script."""

    script: Inspection
    snapshot: Snapshot | None
    outcome: Outcome
    explained: set[Failure]  # these are reported as the script's own
    run_submitted: Callable[[Inspection], Inspection]
    earlier: list[CapturedLaunch] = field(default_factory=list)

    def report(self, launch: CapturedLaunch) -> Report:
        self.script.engine.announce(self.script.options.timeout or TIMEOUT)
        inspection = self._prepare(launch)
        inspection.engine.announce = self.script.engine.announce
        inspection.engine.gather(Launch, ScriptFile, Training, Executable)
        inspection.unseen_work = self._unseen_work(launch, inspection)
        self.earlier.append(launch)
        if inspection.request:
            inspection = self._of_submission(inspection, inspection.request)
        report = inspection.report()
        return replace(report, findings=tuple(_naming_originals(each, launch.copies) for each in report.findings))

    def _of_submission(self, inspection: Inspection, request: Request) -> Inspection:
        """Go on into a batch script that the script submits, unless that rests on what we did not see."""
        submission = BY_COMMAND[request.command].load_submission().judge_request(request, may_make_folders=True)
        if inspection.unseen_work:
            gap = Problem(summary=f"a job is submitted, but {inspection.unseen_work.reason}", fix="")
            inspection.engine.give(Submission, Submission(unseen=(gap,)))
            return inspection
        inspection.engine.give(Submission, submission)
        return self.run_submitted(inspection)

    def _prepare(self, launch: CapturedLaunch) -> Inspection:
        argv, options = files.with_copies(launch.argv, launch.copies), self.script.options
        env = dict(launch.env)
        if launch.step is not None and env.get("SLURM_LOCALID") == "0":  # the script lets no other task launch
            env["SLURM_STEP_TASKS_PER_NODE"] = "1"
        given, in_container = self._request_facts(launch)
        if self.snapshot is None:
            inspection = prepare(argv, options, env=env, cwd=launch.cwd, given=given)
            if Allocation in given and not inspection.command.elsewhere and not in_container:
                inspection.engine.read_here(_facts_of_files(inspection))
        else:
            inspection = self._prepare_replay(self.snapshot, argv, env, launch, given, in_container)
        if in_container:
            inspection.command = replace(inspection.command, elsewhere="a container")
        return inspection

    def _prepare_replay(
        self,
        snapshot: Snapshot,
        argv: list[str],
        env: dict[str, str],
        launch: CapturedLaunch,
        given: dict[type, object],
        in_container: bool,
    ) -> Inspection:
        """The Python that the script has activated goes before the snapshot's, where it is on this machine."""
        here = prepare(argv, self.script.options, env=env, cwd=launch.cwd, given={Allocation: NOT_ASKED} | given)
        has_own_python = False
        if not in_container and not here.command.elsewhere:
            here.engine.read_here(_facts_of_files(here))
            here.engine.gather(*PYTHON_FACTS)
            has_own_python = here.engine.known(Torch) is not None
        if has_own_python:
            given = given | {fact: _result(here, fact) for fact in PYTHON_FACTS}
        inspection = prepare_replay(snapshot, argv, self.script.options, given, env=env, cwd=launch.cwd)
        if has_own_python:
            inspection.engine.read_here(_facts_of_files(inspection))
        inspection.command = replace(inspection.command, elsewhere=here.command.elsewhere)
        return inspection

    def _request_facts(self, launch: CapturedLaunch) -> tuple[dict[type, object], bool]:
        """Give the facts of the launch's share, if a scheduler would give it one, and whether it is in a container."""
        batch = self.script.request
        if batch and not batch.submits:
            batch = None
        machine = self.snapshot.facts if self.snapshot else None
        facts: dict[type, object] = {}
        if batch and launch.step is None:
            request, node, allocation = batch, batch.node, batch.allocation
        elif batch:
            node = batch.node
            read_step = BY_COMMAND[batch.command].load_submission().read_step
            request, allocation = read_step(launch.srun, Environ(), batch.allocation, node)
        elif launch.step is not None:
            request = request_of(("srun", *launch.srun), self.script.environ, self.script.options, machine)
            node, allocation = request.node, request.allocation
            facts[Submission] = BY_COMMAND[request.command].load_submission().judge_request(request)
        else:
            return {}, False

        srun_has_launched = any(each.step is not None for each in self.outcome.launches)
        others_may_run = self.outcome.reaches_other_nodes or (launch.step is None and srun_has_launched)
        allocation = allocation._replace(alone=bool(batch and allocation.nodes) and not others_may_run)
        in_container = request.in_container or bool(batch and batch.in_container)
        return facts | facts_of_allocation(allocation, node, machine), in_container

    def _unseen_work(self, launch: CapturedLaunch, inspection: Inspection) -> UnseenWork | None:
        """Say what the real script would have done before this launch, and which checks that could sway."""
        states = {path: state for path, state in launch.states.items() if path not in launch.copies}
        changed = list(files.differing(states, str(launch.cwd)))
        stale = [path for path in changed if path.endswith((".py", *files.CONFIGS)) and (launch.cwd / path).exists()]
        if not launch.cwd.is_dir():
            changed.append(str(launch.cwd))
        failures = [failure for failure in launch.failures if failure not in self.explained]
        allocation = inspection.engine.known(Allocation)

        checks = [*CHECKS_OF_FILES]
        if stale:
            checks += CHECKS_OF_SETTINGS
        if _lacks_something(inspection):
            checks.append("launch")
        if launch.guesses or failures:  # a package may have been installed
            checks += CHECKS_OF_PYTHON
        if changed:
            return UnseenWork(f"the script changes {changed[0]}, which the sandbox does not keep", tuple(checks))
        if launch.guesses:
            return UnseenWork(f"before the launch, {launch.guesses[0]}", tuple(checks))
        if failures:
            where = f"line {failures[0].line} of the script"
            return UnseenWork(f"{where} failed, perhaps only in the sandbox", tuple(checks))
        if self.earlier:
            return UnseenWork("an earlier launch may make the files that this one needs", tuple(checks))
        if allocation and (path := next(files.may_be_on_the_node(states), None)):
            return UnseenWork(f"{path} may be on the job's node only", tuple(checks))
        if launch.failures:
            lacking = ("launch",) if _lacks_its_program(inspection) else ()
            return UnseenWork("the environment did not activate", ("packages", *CHECKS_OF_PYTHON, *lacking))
        if allocation and not (allocation.nodes and allocation.gpus) and _is_refused(inspection):
            return UnseenWork("the script may use a number that the request leaves open", ("launch",))
        return None


def _is_refused(inspection: Inspection) -> bool:
    launch = inspection.engine.known(Launch)
    return launch is not None and launch.job is None


def _lacks_something(inspection: Inspection) -> bool:
    """Whether the launch lacks a program, a file or a value, as opposed to having a wrong flag."""
    known = inspection.engine.known
    script, training = known(ScriptFile), known(Training)
    lacks_a_file = bool(script and not script.exists) or bool(training and training.problems)
    return lacks_a_file or _lacks_its_program(inspection) or _is_refused(inspection)


def _lacks_its_program(inspection: Inspection) -> bool:
    executable = inspection.engine.known(Executable)
    return executable is not None and not executable.path


def _facts_of_files(inspection: Inspection) -> list[type]:
    facts = []
    for fact, probe in inspection.catalog.probes.items():
        package, _, module = probe.function.__module__.rpartition(".")
        if package == "preflight.probes" and module in READ_FILES and fact not in NODE_FILES:
            facts.append(fact)
    return facts


def _result(inspection: Inspection, fact: type) -> object:
    try:
        return inspection.engine.get(fact)
    except Unavailable as gap:
        return gap


def _naming_originals(finding: Finding, copies: Mapping[str, str]) -> Finding:
    """Call each copied config by the name that the script gives it."""
    texts = {"summary": finding.summary, "cause": finding.cause, "fix": finding.fix}
    for original, copy in copies.items():
        texts = {name: text.replace(copy, original) for name, text in texts.items()}
    return replace(finding, summary=texts["summary"], cause=texts["cause"], fix=texts["fix"])
