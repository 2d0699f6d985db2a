"""launch: the launcher's program and the script are there."""

from collections.abc import Iterator

from preflight.core.findings import Finding, failed, flagged, unknown
from preflight.core.plugins import check
from preflight.core.text import listing, quote
from preflight.facts.command import Command, Executable
from preflight.facts.job import Launch, ScriptFile
from preflight.facts.python import PythonEnv
from preflight.job.command import is_launcher, package_of
from preflight.knowledge import versions

SHELL_BUILTINS = ("source", ".", "eval", "command", "builtin")


@check("launch")
def launcher_exists(executable: Executable, command: Command, python: PythonEnv | None) -> Iterator[Finding]:
    if _uv_runs_it_with_python(command):
        return
    if not executable.path:
        yield _not_found(executable, command, python)
    elif executable.lacks:
        yield failed(
            f"deepspeed needs {listing(executable.lacks)} for its hostfile",
            cause="It reaches the hosts through that, finds none on PATH, and exits before any rank starts.",
            fix="Install it, or start the job on each node yourself "
            f"(from DeepSpeed {versions.DEEPSPEED_HAS_NO_SSH.since}):\n"
            "  deepspeed --no_ssh --node_rank N --master_addr FIRST_NODE ...",
            fault="environment",
            data={"missing": list(executable.lacks)},
        )


@check("launch")
def script_exists(file: ScriptFile, launch: Launch, command: Command) -> Iterator[Finding]:
    job = launch.job
    if file.usable or not job or not job.launcher.known or job.launcher.is_framework:
        return
    if file.name == command.inner[0]:
        uv_needs_the_file = _uv_runs_it_with_python(command) and "://" not in file.name
        if not uv_needs_the_file:
            return  # it is run by its own name, which launcher_exists judges
    if file.similar:
        fix = f"A script with a similar name is there:\n  {quote(file.similar)}"
    else:
        fix = f"Change to its folder, or give its whole path:\n  find . -name {quote(file.name.rpartition('/')[2])}"
    flaw = "can't be read as one" if file.exists else "does not exist"
    yield flagged(
        f"the script {file.name} {flaw}",
        certain=not job.doubt,  # the ranks may run on other hosts only, with files of their own
        cause=f"Every rank would exit at once. The job starts in {file.folder}.",
        fix=fix,
    )


def _not_found(executable: Executable, command: Command, python: PythonEnv | None) -> Finding:
    name = executable.name
    doubt = _may_be_no_program(command)
    if doubt:
        return unknown(f"{name} was not found, but {doubt}")
    if executable.exists:
        return failed(f"{name} is not executable", fix=f"Allow it:\n  chmod +x {quote(name)}")
    if command.runner and (python is None or python.may_change):
        return unknown(f"{name} was not found, but `{command.runner.tool} run` may provide it", fix="pass --python")
    if " " in name:
        fix = "Remove the quotes around it:\n  preflight check -- COMMAND"
        return failed("the command is quoted as one word", fix=fix)

    fix = "Check its spelling, and activate the job's environment"
    package = package_of(name)
    if package:
        fix += f", or install it:\n  pip install {package}"
    else:
        fix += "."
    return failed(
        f"{name} does not exist" if "/" in name else f"{name} is not on PATH",
        cause='The shell would answer "command not found".',
        fix=fix,
        fault="environment",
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
