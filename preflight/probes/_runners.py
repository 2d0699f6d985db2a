"""Finds the environment that `uv run`, `conda run` and their like will choose."""

import glob
import os
import re
import shutil
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.facts.command import Runner
from preflight.facts.request import Environ
from preflight.system.files import read_kernel

FIX = "pass --python"


def runner_prefix(runner: Runner, environ: Environ) -> Path:
    """Return the first of the runner's usual places that holds a Python."""
    candidates = CANDIDATES.get(runner.tool, _conda)
    for candidate in candidates(runner, environ):
        if os.path.exists(candidate / "bin/python"):
            return candidate
    raise Unavailable(f"the environment of `{runner.tool} run` was not found", FIX)


def _uv(runner: Runner, environ: Environ) -> list[Path]:
    if runner.options.keys() & {"--isolated", "--script", "--python", "-p"}:
        return []
    env = environ.variables
    start = environ.path(_option(runner, "--project"))
    project = _project(start)
    ignores_project = runner.options.keys() & {"--no-project", "--active"}
    if project and not ignores_project:
        name = env.get("UV_PROJECT_ENVIRONMENT", ".venv")
        return [folder / name for folder in (project, *project.parents)]
    active = _paths(env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX"))
    return active + [folder / ".venv" for folder in (start, *start.parents)]


def _pixi(runner: Runner, environ: Environ) -> list[Path]:
    project = _project(environ.path(_option(runner, "--manifest-path")))
    if project is None:
        return []
    name = _option(runner, "-e", "--environment") or "default"
    return [project / ".pixi/envs" / name]


def _conda(runner: Runner, environ: Environ) -> list[Path]:
    env = environ.variables
    prefix = _option(runner, "-p", "--prefix")
    if prefix:
        return [environ.path(prefix)]
    name = _option(runner, "-n", "--name")
    if not name:
        return _paths(env.get("CONDA_PREFIX"))

    roots = _paths(_option(runner, "-r", "--root-prefix"), env.get("MAMBA_ROOT_PREFIX"))
    tool = env.get("CONDA_EXE") or shutil.which(runner.tool, path=env.get("PATH"))
    if tool:
        roots.append(Path(os.path.realpath(tool)).parent.parent)
    roots += [environ.home / ".conda", environ.home / "micromamba"]
    if name == "base":
        return roots

    folders = _paths(*env.get("CONDA_ENVS_PATH", "").split(":"))
    folders += [root / "envs" for root in roots]
    registry = read_kernel(environ.home / ".conda/environments.txt") or ""
    registered = [path for path in _paths(*registry.splitlines()) if path.name == name]
    return [folder / name for folder in folders] + registered


def _poetry(runner: Runner, environ: Environ) -> list[Path]:
    env = environ.variables
    start = environ.path(_option(runner, "-P", "--project", "-C", "--directory"))
    project = _project(start) or environ.cwd
    mark = _poetry_hash(project)
    cache = env.get("POETRY_CACHE_DIR") or environ.cache_home / "pypoetry"
    folder = env.get("POETRY_VIRTUALENVS_PATH") or f"{cache}/virtualenvs"
    cached = sorted(glob.glob(f"{glob.escape(folder)}/*-{mark}-py*"), key=os.path.getmtime, reverse=True)

    candidates = []
    # `poetry env use` notes its choice there, and that beats an active environment.
    chosen = re.search(rf'-{mark}"?\]\s+minor = "([\d.]+)"', read_kernel(Path(folder, "envs.toml")) or "")
    if chosen:
        cached = [path for path in cached if path.endswith(f"-py{chosen[1]}")]
    elif env.get("CONDA_DEFAULT_ENV") != "base":
        candidates += _paths(env.get("VIRTUAL_ENV", env.get("CONDA_PREFIX")))
    candidates.append(project / ".venv")
    if env.get("POETRY_VIRTUALENVS_CREATE") not in ("false", "0"):
        candidates += _paths(*cached)
    return candidates


def _poetry_hash(project: Path) -> str:
    """Return the hash of a project's path that its environments' names hold [poetry utils/env/env_manager.py]."""
    import base64
    import hashlib

    digest = hashlib.sha256(os.fsencode(os.path.realpath(project))).digest()
    return base64.urlsafe_b64encode(digest).decode()[:8]


def _option(runner: Runner, *names: str) -> str:
    for name in names:
        if name in runner.options:
            return runner.options[name]
    return ""


def _project(start: Path) -> Path | None:
    for folder in (start, *start.parents):
        if os.path.exists(folder / "pyproject.toml") or os.path.exists(folder / "pixi.toml"):
            return folder
    return None


def _paths(*names: str | None) -> list[Path]:
    """Return those of the names that are set, as paths."""
    return [Path(name) for name in names if name]


CANDIDATES = {"uv": _uv, "pixi": _pixi, "poetry": _poetry}  # every other runner is a kind of conda
