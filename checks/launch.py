"""launch: the command itself can start, and outlive its terminal."""

from collections.abc import Iterator

from preflight.facts.command import Command, Executable, Problem
from preflight.facts.host import Login
from preflight.facts.job import Launch, ScriptFile
from preflight.facts.python import PythonEnv
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.findings import Finding, failed, flagged, passed, unknown, warned
from preflight.plugins import check
from preflight.text import listing, quote

PACKAGES = {"torchrun": "torch", "llamafactory-cli": "llamafactory", "tune": "torchtune", "swift": "ms-swift"}


@check("launch")
def launcher_accepts(command: Command, launch: Launch, script: Script | None) -> Iterator[Finding]:
    """The launcher, its script and its config files exist, and it accepts its arguments."""
    yield from _findings(launch.problems, script)
    if command.elsewhere:
        before = " ".join(map(quote, command.words[: command.start])) + " " if command.inner else ""
        inside = "" if command.inner else ", in the script that it starts"
        yield unknown(
            f"behind {command.elsewhere}, this machine says nothing of the job",
            cause=f"Put preflight where the job runs, just before the launcher{inside}:",
            fix=f"  {before}preflight run -- {quote(command.inner[0]) if command.inner else 'torchrun'} ...",
            data={"elsewhere": command.elsewhere},
        )
    elif launch.job and launch.job.launcher.name != "unknown":
        yield passed(f"{launch.job.launcher.name} accepts its arguments")
    elif launch.job and launch.job.doubt:
        yield unknown(
            "the launcher inside the shell script was not seen",
            cause="To check each launcher as the script calls it:",
            fix=f"  preflight run --intercept -- {' '.join(map(quote, command.inner[:2]))}"
            + " ..." * bool(command.inner[2:]),
        )
    elif launch.job and command.inner:
        yield unknown(
            f"{command.inner[0].rpartition('/')[2]} is not a launcher that we know", fix="pass --nproc-per-node"
        )


@check("launch")
def settings_are_read(training: Training, script: Script | None) -> Iterator[Finding]:
    # Apart from the launcher's own problems, since a launcher that refuses to start leaves no `Training`.
    yield from _findings(training.problems, script)


def _findings(problems: tuple[Problem, ...], script: Script | None) -> Iterator[Finding]:
    declared = script.declared if script else frozenset()
    for problem in problems:
        if problem.flag[2:].replace("-", "_") not in declared:
            yield flagged(problem.summary, certain=problem.certain, cause=problem.cause, fix=problem.fix)


@check("launch")
def launcher_exists(executable: Executable, command: Command, python: PythonEnv | None) -> Iterator[Finding]:
    name = executable.name
    if executable.exists and not executable.path:
        yield failed(f"{name} is not executable", fix=f"Allow it:\n  chmod +x {quote(name)}")
    elif not executable.path and command.runner and (python is None or python.may_change):
        yield unknown(f"{name} was not found, but `{command.runner.tool} run` may provide it", fix="pass --python")
    elif not executable.path and " " in name:
        yield failed(
            "the command is quoted as one word", fix="Remove the quotes around it:\n  preflight check -- COMMAND"
        )
    elif not executable.path:
        installable = name in (*PACKAGES, "deepspeed", "accelerate", "axolotl", "trl", "litgpt")
        install = f", or install it:\n  pip install {PACKAGES.get(name, name)}" if installable else "."
        yield failed(
            f"{name} is not on PATH" if "/" not in name else f"{name} does not exist",
            cause='The shell would answer "command not found".',
            fix=f"Check its spelling, and activate the job's environment{install}",
            fault="environment",
        )
    elif executable.lacks:
        yield failed(
            f"deepspeed needs {listing(executable.lacks)} for its hostfile",
            cause="It reaches the hosts through that, finds none on PATH, and exits before any rank starts.",
            fix="Install it, or start the job on each node yourself (from DeepSpeed 0.14.5):\n"
            "  deepspeed --no_ssh --node_rank N --master_addr FIRST_NODE ...",
            fault="environment",
            data={"missing": list(executable.lacks)},
        )


@check("launch")
def script_exists(file: ScriptFile, launch: Launch, command: Command) -> Iterator[Finding]:
    job = launch.job
    if file.usable or not job or job.launcher.name == "unknown" or job.framework == job.launcher.name:
        return
    if file.name == command.inner[0]:  # it is run by its own name, which launcher_exists judges
        return
    similar = f"A script with a similar name is there:\n  {quote(file.similar)}" if file.similar else ""
    yield failed(
        f"the script {file.name} " + ("can't be read as one" if file.exists else "does not exist"),
        cause=f"Every rank would exit at once. The job starts in {file.folder}.",
        fix=similar
        or f"Change to its folder, or give its whole path:\n  find . -name {quote(file.name.rpartition('/')[2])}",
    )


@check("launch")
def survives_logout(command: Command, launch: Launch, login: Login) -> Iterator[Finding]:
    job = launch.job
    under_nohup = "nohup" in command.wrappers or login.ignores_hangup
    if not job or not under_nohup or not login.terminal or "setsid" in command.wrappers:
        return
    has_agent = job.launcher.name == "torchrun" or (job.launcher.name == "accelerate" and job.distributed)
    if has_agent and "signals_to_handle" not in job.sources:
        yield warned(
            f"nohup doesn't protect {job.launcher.name} from a logout",
            cause="Its agent sets its own SIGHUP handler, so closing the terminal ends the job.",
            fix=f"Run it inside tmux, or in a session of its own:\n  setsid nohup {quote(command.inner[0])} ...",
        )
