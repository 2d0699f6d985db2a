"""launch: the command itself can start, and outlive its terminal."""

from collections.abc import Iterator

from preflight.core.findings import Finding, failed, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import listing, quote
from preflight.facts.command import Command, Executable, Problem
from preflight.facts.host import Login
from preflight.facts.job import Job, Launch, ScriptFile
from preflight.facts.python import PythonEnv
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job.command import is_launcher

PACKAGES = {"torchrun": "torch", "llamafactory-cli": "llamafactory", "tune": "torchtune", "swift": "ms-swift"}
SHELL_BUILTINS = ("source", ".", "eval", "command", "builtin")


@check("launch")
def launcher_accepts(command: Command, launch: Launch, script: Script | None) -> Iterator[Finding]:
    """The launcher, its script and its config files exist, and it accepts its own flags."""
    faults = list(_findings(launch.problems, script))
    yield from faults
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
        if not faults:
            yield passed(_what_was_read(launch.job))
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


def _what_was_read(job: Job) -> str:
    if job.framework:
        return f"no fault was seen in {job.framework}'s launch; not all of its settings were checked"
    if job.launcher.name == "python":
        return "plain python has no launcher's flags to get wrong"
    return f"no fault was seen in {job.launcher.name}'s own flags"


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
    if _uv_runs_it_with_python(command):
        return
    if not executable.path and (doubt := _may_be_no_program(command)):
        yield unknown(f"{name} was not found, but {doubt}")
    elif executable.exists and not executable.path:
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


def _uv_runs_it_with_python(command: Command) -> bool:
    """Whether the word after `uv run` is a script or a module, which needs no PATH and no permission to execute."""
    if not command.runner or command.runner.tool != "uv":
        return False
    flagged_as_code = command.runner.options.keys() & {"-m", "--module", "-s", "--script"}
    return bool(flagged_as_code) or command.inner[0].endswith(".py")


def _may_be_no_program(command: Command) -> str:
    """Why the word that we took for the program may not have to be on PATH; empty if it has to."""
    word, *arguments = command.inner
    if word in SHELL_BUILTINS:
        return "a shell has it built in"
    if is_launcher(word) or "/" in word:
        return ""
    if command.runner and command.runner.tool in ("poetry", "pixi"):
        return f"it may be a script or task of the {command.runner.tool} project"
    wrapper_has_flags = any(earlier.startswith("-") for earlier in command.words[: command.start])
    if wrapper_has_flags and any(map(is_launcher, arguments)):
        return "it may be the value of a wrapper's flag"
    return ""


@check("launch")
def script_exists(file: ScriptFile, launch: Launch, command: Command) -> Iterator[Finding]:
    job = launch.job
    if file.usable or not job or job.launcher.name == "unknown" or job.framework == job.launcher.name:
        return
    if file.name == command.inner[0]:
        uv_needs_the_file = _uv_runs_it_with_python(command) and "://" not in file.name
        if not uv_needs_the_file:
            return  # it is run by its own name, which launcher_exists judges
    similar = f"A script with a similar name is there:\n  {quote(file.similar)}" if file.similar else ""
    yield flagged(
        f"the script {file.name} " + ("can't be read as one" if file.exists else "does not exist"),
        certain=not job.doubt,  # the ranks may run on other hosts only, with files of their own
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
    if job.dies_of_hangup:
        yield warned(
            f"nohup doesn't protect {job.launcher.name} from a logout",
            cause="It runs torch's elastic agent, which sets its own SIGHUP handler, so closing the terminal ends "
            "the job.",
            fix=f"Run it inside tmux, or in a session of its own:\n  setsid nohup {quote(command.inner[0])} ...",
        )
