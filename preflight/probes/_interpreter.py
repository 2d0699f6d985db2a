"""Finds the interpreter that the job will run under."""

import glob
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from preflight.core.plugins import NotApplicable, Unavailable
from preflight.facts.command import Command, Runner
from preflight.facts.request import Environ, Options
from preflight.job.command import LAUNCHERS, PYTHON
from preflight.probes._programs import is_installed
from preflight.system.child import run_child
from preflight.system.files import read_if_possible, read_kernel

FIX = "pass --python"
# The shims of pyenv and asdf obey these files, where a path may stand in place of a version.
VERSION_FILES = {".python-version": r"(?m)^[^#\n]*\.\.", ".tool-versions": r"(?m)^\s*python\s[^#\n]*(path:|\.\.)"}
Candidates = Sequence[Path | str | None]  # where a runner may keep its environment


def find_interpreter(command: Command, environ: Environ, options: Options, patience: float) -> Path:
    search = environ.variables.get("PATH", os.defpath)
    if options.python:
        found = _which(options.python, search, environ) or _which(f"{options.python}/bin/python", search, environ)
        if not found:
            raise Unavailable(f"--python {options.python} is not an interpreter", "correct --python")
    else:
        if command.runner:
            search = f"{_runner_prefix(command.runner, environ)}/bin:{search}"
        found = (
            _of_launcher(command, search, environ)
            or _which("python", search, environ)
            or _which("python3", search, environ)
        )
        if not found:
            raise (Unavailable if command.words else NotApplicable)("no python is on PATH", FIX)
    if not _head(found).startswith("#!"):
        return found
    if not options.python:
        _refuse_the_projects_code(found, environ)
    return _behind_shim(found, environ, patience)


def _refuse_the_projects_code(shim: Path, environ: Environ) -> None:
    """Raise `Unavailable` if asking this script for its Python could run a program that came with the project."""
    if not is_installed(shim, environ):
        raise Unavailable(f"{shim} is a script of the project's, so it is not run", FIX)
    for folder in (environ.cwd, *environ.cwd.parents):
        for name, path_in_it in VERSION_FILES.items():
            if re.search(path_in_it, read_if_possible(folder / name)):
                raise Unavailable(f"{folder / name} names a Python by its path, so that is not run", FIX)


def _which(name: str, search: str, environ: Environ) -> Path | None:
    found = shutil.which(str(environ.path(name)) if "/" in name else name, path=search)
    return Path(os.path.abspath(environ.path(found))) if found and os.path.isfile(found) else None


def _head(path: Path) -> str:
    return read_kernel(path, 1024) or ""


def _of_launcher(command: Command, search: str, environ: Environ) -> Path | None:
    if not command.inner or not (launcher := _which(command.inner[0], search, environ)):
        return None
    if launcher.name == "torchrun" and (named := environ.variables.get("PYTHON_EXEC")):
        return _which(named, search, environ)
    if PYTHON.match(launcher.name):
        return launcher
    # pip writes "#!/venv/bin/python", or for a long path a shell line "'''exec' /venv/bin/python".
    found = re.match(
        r"""#!/bin/sh\n'''exec' ["']?(/.*?)["']? "\$0"|#! *(?:\S*/env +(?:-S +)?)?(\S+)""", _head(launcher)
    )
    named = (found[1] or found[2]) if found else ""
    if PYTHON.match(os.path.basename(named)):
        return _which(named, search, environ)
    return _which(str(launcher.parent / "python"), search, environ) if launcher.name in LAUNCHERS else None


def _behind_shim(shim: Path, environ: Environ, patience: float) -> Path:
    """pyenv and asdf put a shell script in the interpreter's place."""
    ask = [str(shim), "-I", "-S", "-B", "-c", "import sys; print(sys.executable)"]
    answer = run_child(ask, timeout=patience, env=environ.variables, cwd=environ.cwd).stdout.strip()
    if not os.path.isfile(answer):
        raise Unavailable(f"{shim} does not start a Python", FIX)
    return Path(answer)


def _runner_prefix(runner: Runner, environ: Environ) -> Path:
    for candidate in filter(None, _CANDIDATES.get(runner.tool, _conda)(runner, environ)):
        if os.path.exists(Path(candidate, "bin/python")):
            return Path(candidate)
    raise Unavailable(f"the environment of `{runner.tool} run` was not found", FIX)


def _option(runner: Runner, *names: str) -> str:
    return next((runner.options[name] for name in names if name in runner.options), "")


def _project(start: Path) -> Path | None:
    marks = ("pyproject.toml", "pixi.toml")
    return next((each for each in (start, *start.parents) if any(os.path.exists(each / mark) for mark in marks)), None)


def _uv(runner: Runner, environ: Environ) -> Candidates:
    env, start = environ.variables, environ.path(_option(runner, "--project"))
    if runner.options.keys() & {"--isolated", "--script", "--python", "-p"}:
        return []
    if (project := _project(start)) and not runner.options.keys() & {"--no-project", "--active"}:
        return [each / env.get("UV_PROJECT_ENVIRONMENT", ".venv") for each in (project, *project.parents)]
    return [env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX"), *(each / ".venv" for each in (start, *start.parents))]


def _pixi(runner: Runner, environ: Environ) -> Candidates:
    project = _project(environ.path(_option(runner, "--manifest-path")))
    return [project and project / ".pixi/envs" / (_option(runner, "-e", "--environment") or "default")]


def _conda(runner: Runner, environ: Environ) -> Candidates:
    env, home = environ.variables, environ.home
    if prefix := _option(runner, "-p", "--prefix"):
        return [environ.path(prefix)]
    if not (name := _option(runner, "-n", "--name")):
        return [env.get("CONDA_PREFIX")]
    tool = env.get("CONDA_EXE") or shutil.which(runner.tool, path=env.get("PATH"))
    roots = [Path(root) for root in (_option(runner, "-r", "--root-prefix"), env.get("MAMBA_ROOT_PREFIX")) if root]
    roots += [*([Path(os.path.realpath(tool)).parent.parent] if tool else []), home / ".conda", home / "micromamba"]
    if name == "base":
        return roots
    folders = [*map(Path, filter(None, env.get("CONDA_ENVS_PATH", "").split(":"))), *(root / "envs" for root in roots)]
    listed = map(Path, (read_kernel(home / ".conda/environments.txt") or "").splitlines())
    return [*(folder / name for folder in folders), *(path for path in listed if path.name == name)]


def _poetry(runner: Runner, environ: Environ) -> Candidates:
    """Its environments' names hold a hash of the project's path [poetry utils/env/env_manager.py]."""
    import base64
    import hashlib

    env = environ.variables
    project = _project(environ.path(_option(runner, "-P", "--project", "-C", "--directory"))) or environ.cwd
    mark = base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(os.path.realpath(project))).digest()).decode()[:8]
    cache = env.get("POETRY_CACHE_DIR") or environ.cache_home / "pypoetry"
    folder = env.get("POETRY_VIRTUALENVS_PATH") or f"{cache}/virtualenvs"
    cached = sorted(glob.glob(f"{glob.escape(folder)}/*-{mark}-py*"), key=os.path.getmtime, reverse=True)
    # `poetry env use` notes its choice there, and that beats an active environment.
    chosen = re.search(rf'-{mark}"?\]\s+minor = "([\d.]+)"', read_kernel(Path(folder, "envs.toml")) or "")
    cached = [path for path in cached if not chosen or path.endswith(f"-py{chosen[1]}")]
    idle = chosen or env.get("CONDA_DEFAULT_ENV") == "base"
    active = None if idle else env.get("VIRTUAL_ENV", env.get("CONDA_PREFIX"))
    return [active, project / ".venv", *([] if env.get("POETRY_VIRTUALENVS_CREATE") in ("false", "0") else cached)]


_CANDIDATES = {"uv": _uv, "pixi": _pixi, "poetry": _poetry}
