"""Finds the interpreter that the job will run under."""

import glob
import os
import re
import shutil
from pathlib import Path

from preflight.child import run_child
from preflight.facts.command import Command, Runner
from preflight.facts.request import Environ, Options
from preflight.files import read_kernel
from preflight.job.command import PYTHON
from preflight.plugins import NotApplicable, Unavailable

FIX = "pass --python"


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
    return _behind_shim(found, environ, patience) if _head(found).startswith("#!") else found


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
    return (
        _which(str(launcher.parent / "python"), search, environ)
        if not launcher.suffix and launcher.name in _BESIDE
        else None
    )


_BESIDE = ("torchrun", "deepspeed", "accelerate")  # as shims or relocatable scripts, they stand beside their python


def _behind_shim(shim: Path, environ: Environ, patience: float) -> Path:
    """pyenv and asdf put a shell script in the interpreter's place."""
    ask = [shim, "-I", "-S", "-c", "import sys; print(sys.executable)"]
    answer = run_child(ask, timeout=patience, env=environ.variables, cwd=environ.cwd).stdout.strip()
    if not os.path.isfile(answer):
        raise Unavailable(f"{shim} does not start a Python", FIX)
    return Path(answer)


def _runner_prefix(runner: Runner, environ: Environ) -> Path:
    def option(*names: str) -> str | None:
        return next((runner.options[name] for name in names if name in runner.options), None)

    env, home = environ.variables, environ.home
    start = environ.path(option("--project", *(("-P", "-C", "--directory") if runner.tool == "poetry" else ())) or "")
    marks = ("pyproject.toml", "pixi.toml")
    project = next(
        (each for each in (start, *start.parents) if any(os.path.exists(each / mark) for mark in marks)), None
    )
    candidates: list[Path | str | None]
    if runner.tool == "uv":
        active = env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")
        if runner.options.keys() & {"--isolated", "--script", "--python", "-p"}:
            candidates = []
        elif project and not runner.options.keys() & {"--no-project", "--active"}:
            candidates = [each / env.get("UV_PROJECT_ENVIRONMENT", ".venv") for each in (project, *project.parents)]
        else:
            candidates = [active, *(each / ".venv" for each in (start, *start.parents))]
    elif runner.tool == "poetry":
        candidates = [
            env.get("VIRTUAL_ENV"),
            *([project / ".venv", *_poetry_environments(project, environ)] if project else []),
        ]
    elif runner.tool == "pixi":
        candidates = [project and project / ".pixi/envs" / (option("-e", "--environment") or "default")]
    elif prefix := option("-p", "--prefix"):
        candidates = [environ.path(prefix)]
    elif name := option("-n", "--name"):
        tool = env.get("CONDA_EXE") or shutil.which(runner.tool, path=env.get("PATH"))
        roots = [Path(root) for root in (option("-r", "--root-prefix"), env.get("MAMBA_ROOT_PREFIX")) if root]
        roots += [*([Path(os.path.realpath(tool)).parent.parent] if tool else []), home / ".conda", home / "micromamba"]
        folders = [*filter(None, env.get("CONDA_ENVS_PATH", "").split(":")), *(root / "envs" for root in roots)]
        listed = (read_kernel(home / ".conda/environments.txt") or "").splitlines()
        named = [
            *(Path(folder, name) for folder in folders),
            *(line for line in listed if os.path.basename(line) == name),
        ]
        candidates = [*(roots if name == "base" else named)]
    else:
        candidates = [env.get("CONDA_PREFIX")]
    for candidate in filter(None, candidates):
        if os.path.exists(Path(candidate, "bin/python")):
            return Path(candidate)
    raise Unavailable(f"the environment of `{runner.tool} run` was not found", FIX)


def _poetry_environments(project: Path, environ: Environ) -> list[str]:
    """Their names hold a hash of the project's path [poetry utils/env/env_manager.py generate_env_name]."""
    import base64
    import hashlib

    env = environ.variables
    mark = base64.urlsafe_b64encode(hashlib.sha256(os.fsencode(os.path.realpath(project))).digest()).decode()[:8]
    cache = env.get("POETRY_CACHE_DIR") or Path(env.get("XDG_CACHE_HOME") or environ.home / ".cache", "pypoetry")
    folder = env.get("POETRY_VIRTUALENVS_PATH") or f"{cache}/virtualenvs"
    return sorted(glob.glob(f"{glob.escape(folder)}/*-{mark}-py*"), key=os.path.getmtime, reverse=True)
