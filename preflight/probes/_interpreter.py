"""Finds the interpreter that the job will run under."""

import os
import re
import shutil
from pathlib import Path

from preflight.core.plugins import NotApplicable, Unavailable
from preflight.facts.command import Command
from preflight.facts.job import Launcher
from preflight.facts.request import Environ, Options
from preflight.job.launchers.descriptors import LAUNCHERS
from preflight.job.launchers.python import PYTHON
from preflight.probes._programs import is_installed
from preflight.probes._runners import FIX, runner_prefix
from preflight.system.child import run_child
from preflight.system.files import read_if_possible, read_kernel

# The shims of pyenv and asdf obey these files, where a path may stand in place of a version.
VERSION_FILES = {".python-version": r"(?m)^[^#\n]*\.\.", ".tool-versions": r"(?m)^\s*python\s[^#\n]*(path:|\.\.)"}
# pip writes "#!/venv/bin/python", or for a long path a shell line "'''exec' /venv/bin/python".
SHEBANGS = (r"""#!/bin/sh\n'''exec' ["']?(/.*?)["']? "\$0\"""", r"#! *(?:\S*/env +(?:-S +)?)?(\S+)")


def find_interpreter(command: Command, environ: Environ, options: Options, timeout: float) -> Path:
    """Return the job's Python. `timeout` is for asking a shim which one it stands for."""
    search = environ.variables.get("PATH", os.defpath)
    if options.python:
        found = _of_option(options.python, search, environ)
    else:
        found = _of_command(command, search, environ)
    if not _head(found).startswith("#!"):
        return found
    if not options.python:
        _refuse_the_projects_code(found, environ)
    return _behind_shim(found, environ, timeout)


def _of_option(named: str, search: str, environ: Environ) -> Path:
    found = _which(named, search, environ) or _which(f"{named}/bin/python", search, environ)
    if not found:
        raise Unavailable(f"--python {named} is not an interpreter", "correct --python")
    return found


def _of_command(command: Command, search: str, environ: Environ) -> Path:
    if command.runner:
        search = f"{runner_prefix(command.runner, environ)}/bin:{search}"
    found = _of_launcher(command, search, environ)
    found = found or _which("python", search, environ) or _which("python3", search, environ)
    if found:
        return found
    if command.words:
        raise Unavailable("no python is on PATH", FIX)
    raise NotApplicable("no python is on PATH", FIX)


def _of_launcher(command: Command, search: str, environ: Environ) -> Path | None:
    """Return the Python that the command's first program runs its ranks under."""
    if not command.inner:
        return None
    program = _which(command.inner[0], search, environ)
    if program is None:
        return None
    launcher = _launcher_of(program)
    if launcher and environ.variables.get(launcher.python_variable):
        return _which(environ.variables[launcher.python_variable], search, environ)
    if PYTHON.match(program.name):
        return program
    named = _named_interpreter(program)
    if PYTHON.match(os.path.basename(named)):
        return _which(named, search, environ)
    if launcher:
        return _which(str(program.parent / "python"), search, environ)
    return None


def _launcher_of(program: Path) -> Launcher | None:
    for launcher in LAUNCHERS.values():
        if program.name in launcher.commands:
            return launcher
    return None


def _named_interpreter(program: Path) -> str:
    """Return the interpreter that a script's first lines name, or nothing."""
    head = _head(program)
    for pattern in SHEBANGS:
        found = re.match(pattern, head)
        if found:
            return found[1]
    return ""


def _refuse_the_projects_code(shim: Path, environ: Environ) -> None:
    """Raise `Unavailable` if asking this script for its Python could run a program that came with the project."""
    if not is_installed(shim, environ):
        raise Unavailable(f"{shim} is a script of the project's, so it is not run", FIX)
    for folder in (environ.cwd, *environ.cwd.parents):
        for name, path_in_it in VERSION_FILES.items():
            if re.search(path_in_it, read_if_possible(folder / name)):
                raise Unavailable(f"{folder / name} names a Python by its path, so that is not run", FIX)


def _behind_shim(shim: Path, environ: Environ, timeout: float) -> Path:
    """Ask the shell script that pyenv and asdf put in the interpreter's place."""
    argv = [str(shim), "-I", "-S", "-B", "-c", "import sys; print(sys.executable)"]
    answer = run_child(argv, timeout=timeout, env=environ.variables, cwd=environ.cwd).stdout.strip()
    if not os.path.isfile(answer):
        raise Unavailable(f"{shim} does not start a Python", FIX)
    return Path(answer)


def _which(name: str, search: str, environ: Environ) -> Path | None:
    if "/" in name:
        name = str(environ.path(name))
    found = shutil.which(name, path=search)
    if not found or not os.path.isfile(found):
        return None
    return Path(os.path.abspath(environ.path(found)))


def _head(path: Path) -> str:
    return read_kernel(path, 1024) or ""
