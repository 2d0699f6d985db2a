"""Reads a line of sbatch or srun: its script, its request, and what Slurm says to it. None of the user's code runs."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from preflight.core.edits import Edit
from preflight.core.text import GiB, count, quote, shorten, size
from preflight.facts.batch import Allocation, Submission
from preflight.facts.command import Problem
from preflight.facts.request import Environ
from preflight.job import shell
from preflight.job.schedulers.records import PartitionNode
from preflight.job.schedulers.slurm import asking
from preflight.job.schedulers.slurm.allocation import allocate, allocate_step
from preflight.job.schedulers.slurm.directives import read_directives, unexpanded
from preflight.job.schedulers.slurm.options import (
    CONTAINER_OPTIONS,
    GPU_OPTIONS,
    MEMORY_OPTIONS,
    Options,
    for_step,
    from_variables,
    parse,
)

CREATES_LOG_FOLDERS = (23, 2)  # [Slurm's NEWS for 23.02]
# What of an srun line means the same to sbatch, which is the one that we ask.
SHARED_OPTIONS = (
    "partition", "account", "qos", "constraint", "reservation", "clusters", "time", "nodelist", "exclude", "nodes",
    "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-task", "cpus-per-gpu", *MEMORY_OPTIONS, *GPU_OPTIONS,
)  # fmt: skip


@dataclass
class SlurmRequest:
    """A line of sbatch or srun, read."""

    command: str  # "sbatch" or "srun"
    options: Options
    argv: list[str]  # the script or the command, with its arguments
    script: str | None = None  # the text that sbatch would queue
    path: Path | None = None  # its file, unless --wrap gave it
    problems: list[Problem] = field(default_factory=list)
    missing_folders: list[Problem] = field(default_factory=list)  # of the logs
    unseen: list[Problem] = field(default_factory=list)
    understood: bool = True  # it is one job, and we know where its options end
    answer: asking.Answer = field(default_factory=asking.Answer)
    node: PartitionNode = field(default_factory=PartitionNode)

    @property
    def name(self) -> str:
        """The script, as a report calls it."""
        return self.argv[0] if self.path else "the --wrap text"

    @property
    def submits(self) -> bool:
        return self.command == "sbatch"

    @property
    def allocation(self) -> Allocation:
        return allocate(self.options, self.command, self.node)

    @property
    def in_container(self) -> bool:
        return any(name in self.options for name in CONTAINER_OPTIONS)

    def folder(self, environ: Environ) -> Path:
        """Give the folder in which the job starts."""
        if "chdir" in self.options:
            return environ.path(self.options["chdir"].value)
        return environ.cwd


def read_request(
    argv: Sequence[str], environ: Environ, *, snapshot: PartitionNode | None, offline: bool, seconds: float
) -> SlurmRequest:
    """Read a line that begins with sbatch or srun. The `snapshot`'s node goes before what Slurm says of one."""
    if os.path.basename(argv[0]) == "sbatch":
        request = _read_sbatch(argv[1:], environ)
        sbatch, test = argv[0], list(argv[1:])
    else:
        request = read_srun(argv[1:], environ)
        sbatch = os.path.join(os.path.dirname(argv[0]), "sbatch")
        test = [f"--{name}={asked.value}" for name, asked in request.options.items() if name in SHARED_OPTIONS]
        test.append("--wrap=true")

    is_a_step = request.command == "srun" and ("SLURM_JOB_ID" in environ.variables or "jobid" in request.options)
    has_nothing_to_queue = request.command == "sbatch" and request.script is None
    if offline and request.options.keys() & {"output", "error"}:
        request.answer = asking.ask_version(sbatch, environ, seconds)
    elif not (offline or is_a_step or has_nothing_to_queue):
        request.answer = asking.ask(sbatch, test, request.options, environ, seconds)
    request.node = request.answer.node
    if snapshot:
        request.node = request.node._replace(
            name=snapshot.name, gpus=snapshot.gpus, cpus=snapshot.cpus, memory=snapshot.memory
        )

    if request.script is not None:
        _check_log_folders(request, environ)
    if request.script is not None and not (request.answer.accepts or request.answer.refusal):
        fix = "drop --offline" if offline else "run this where sbatch works"
        request.unseen.append(Problem(summary="Slurm did not say whether it accepts the request", fix=fix))
    return request


def read_srun(arguments: Sequence[str], environ: Environ) -> SlurmRequest:
    """Read srun's options, over those that it takes from the job around it."""
    line = parse(arguments, "srun")
    inherited = from_variables(environ.variables, "srun")
    options = inherited | line.options
    if "SLURM_JOB_ID" in environ.variables:
        options = for_step(inherited, line.options)
    is_one_program = ":" not in line.rest and not options.keys() & {"multi-prog", "het-group"}
    return SlurmRequest("srun", options, line.rest, understood=line.sure and is_one_program)


def read_step(
    arguments: Sequence[str], environ: Environ, job: Allocation | None, node: PartitionNode
) -> tuple[SlurmRequest, Allocation]:
    """Read an srun that a script calls, and give its share of the script's job, if there is one."""
    request = read_srun(arguments, environ)
    if job is None:
        return request, allocate(request.options, "srun", node)
    return request, allocate_step(job, parse(arguments, "srun").options, node)


def exported(request: SlurmRequest) -> dict[str, str]:
    """Give the variables that --export sets."""
    entries = request.options["export"].value.split(",") if "export" in request.options else []
    pairs = [entry.partition("=") for entry in entries]
    return {name: value for name, equals, value in pairs if name and equals}


def _read_sbatch(arguments: Sequence[str], environ: Environ) -> SlurmRequest:
    line = parse(arguments, "sbatch")
    overrides = from_variables(environ.variables, "sbatch") | line.options
    request = SlurmRequest("sbatch", overrides, line.rest, understood=line.sure and ":" not in line.rest)
    if "wrap" in overrides:
        request.script = f"#!/bin/sh\n{overrides['wrap'].value}\n"
        errors = shell.syntax_errors(request.name, overrides["wrap"].value)
        request.problems += [error._replace(fix="Mend its quotes and brackets.") for error in errors]
    elif not line.rest:
        request.unseen.append(Problem(summary="sbatch would read the script from its input", fix="name the script"))
    else:
        _read_script(request, environ)
    return request


def _read_script(request: SlurmRequest, environ: Environ) -> None:
    name = request.argv[0]
    request.path = environ.path(name)
    if not os.path.exists(request.path):  # sbatch also looks along PATH
        request.path = Path(shutil.which(name, os.R_OK, environ.variables.get("PATH")) or request.path)
    try:
        text = shell.read_script(name, request.path)
    except shell.Unreadable as error:
        if error.problem.certain and request.understood:
            request.problems.append(error.problem)
        else:
            request.unseen.append(error.problem._replace(fix=""))
        return

    if "\r\n" in text:
        request.problems.append(shell.windows_line_ends(name, 'sbatch refuses it: "contains DOS line breaks".'))
    elif not text.startswith("#!"):
        request.problems.append(_no_shebang(name, text))
    text = text.replace("\r\n", "\n")
    directives = read_directives(name, text)
    request.script = text
    request.options = directives.options | request.options
    request.understood = request.understood and not directives.several_jobs
    request.problems += [*directives.problems, *unexpanded(request.options)]
    if shell.is_for_bash(text):
        request.problems += [*shell.syntax_errors(name, text), *shell.spaces_after_backslash(name, text)]


def _no_shebang(name: str, text: str) -> Problem:
    fix = f"Add it:\n  sed -i '1i #!/bin/bash' {quote(name)}"
    if text.startswith("\ufeff"):
        fix = f"Remove the byte order mark before it:\n  sed -i '1s/^\\xef\\xbb\\xbf//' {quote(name)}"
    return Problem(
        summary=f"{name} doesn't begin with a #! line",
        cause='sbatch refuses it: "This does not look like a batch script".',
        fix=fix,
    )


def _check_log_folders(request: SlurmRequest, environ: Environ) -> None:
    """Slurm opens the logs before the script runs, so a mkdir in the script comes too late."""
    version = request.answer.version
    if version and version >= CREATES_LOG_FOLDERS:
        return
    logs = [request.options[name].value for name in ("output", "error") if name in request.options]
    for folder in dict.fromkeys(os.path.dirname(log) for log in logs):
        path = request.folder(environ) / folder
        has_a_pattern = re.search("%[^%]", folder)
        is_new_for_each_job = re.search("%[0-9]*[jJA]", folder)
        if os.path.isdir(path) or (has_a_pattern and not is_new_for_each_job) or re.search("[$~]", folder):
            continue
        fix = f"Make it before you submit:\n  mkdir -p {quote(path)}"
        if is_new_for_each_job:
            fix = "Put the job's id in the file's name, not in its folder's."
        summary = f"the log's folder {shorten(folder, 40)} does not exist"
        if version is None:
            request.unseen.append(Problem(summary=f"{summary}, which only Slurm 23.02 and later create", fix=fix))
        else:
            cause = f"Slurm {version[0]}.{version[1]:02} doesn't create it, so the job would die at once, with no log."
            request.missing_folders.append(Problem(summary=summary, cause=cause, fix=fix))


def judge_request(request: SlurmRequest, *, may_make_folders: bool = False) -> Submission:
    """Collect what is wrong with a request. Slurm's refusal is added only where nothing that we saw explains it."""
    problems = [("launch", problem) for problem in request.problems]
    if not may_make_folders:  # as a script may, before it submits
        problems += [("launch", problem) for problem in request.missing_folders]
    if request.understood:
        problems += _beyond_the_node(request)
    answer = request.answer
    if answer.refusal and not any(problem.certain for _, problem in problems):
        problems.append(("launch", _refused(request)))
    accepted = ""
    if answer.accepts:
        accepted = "Slurm would accept the request"
    elif request.script is not None:
        accepted = f"no fault was seen in the text of {request.name}"
    return Submission(tuple(problems), accepted, tuple(request.unseen))


def _refused(request: SlurmRequest) -> Problem:
    answer = request.answer
    cause = f'sbatch --test-only says "{shorten(answer.refusal, 300)}".'
    may_be_passing = not answer.all_in_service and "not available" in answer.refusal
    if may_be_passing:
        cause += " Some nodes are out of service, so the job may wait for them."
    return Problem(
        summary=f"Slurm would refuse the request: {shorten(answer.refusal, 60)}",
        cause=cause,
        fix="Compare the request with what the partitions offer:\n  sinfo -o '%P %l %D %c %m %G %f'",
        certain=request.command == "sbatch" and not may_be_passing,
    )


def _beyond_the_node(request: SlurmRequest) -> Iterator[tuple[str, Problem]]:
    """Yield each thing of which the request wants more than a node holds, with the id of its check."""
    node = request.node
    asked = allocate(request.options, request.command, PartitionNode())
    if request.answer.accepts or asked.nodes is None:
        return

    def problem(wanted: str, held: str, edit: Edit) -> Problem:
        return Problem(
            summary=f"the request is for {wanted} a node; {node.name} has {held}",
            cause='Slurm would answer "Requested node configuration is not available".',
            fix=["Choose another partition, or ask for less:", edit],
        )

    if asked.gpus and node.gpus and asked.gpus > node.gpus:
        yield "gpu-count", problem(count(asked.gpus, "GPU"), str(node.gpus), Edit("gpus_per_node", node.gpus))
    if asked.cpus and node.cpus and asked.cpus > node.cpus and "overcommit" not in request.options:
        yield "cpu", problem(count(asked.cpus, "CPU"), str(node.cpus), Edit("cpus_per_node", node.cpus))
    if asked.memory and node.memory and asked.memory > node.memory:
        yield "host-memory", problem(size(asked.memory), size(node.memory), Edit("memory_per_node", node.memory // GiB))
