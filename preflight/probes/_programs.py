"""Tells the machine's programs, which a probe may run, from those that came with the project."""

import os
from pathlib import Path

from preflight.facts.request import Environ

PROJECT_MARKS = (".git", "pyproject.toml", "pixi.toml", ".venv")


def is_installed(program: Path, environ: Environ) -> bool:
    """Whether the program lies outside the project, or in a folder that the user put on PATH by its full name."""
    on_path = [Path(folder) for folder in environ.variables.get("PATH", os.defpath).split(":")]
    if program.is_absolute() and program.parent in on_path:
        return True
    real = Path(os.path.realpath(program))
    return not any(real.is_relative_to(folder) for folder in _project_folders(environ))


def _project_folders(environ: Environ) -> list[Path]:
    """List the working folder, and each project that it is a part of. The root and the home folder are no projects."""
    cwd = Path(os.path.realpath(environ.cwd))
    above = [folder for folder in cwd.parents if _is_project(folder)]
    too_wide = (Path("/"), Path(os.path.realpath(environ.home)))
    return [folder for folder in (cwd, *above) if folder not in too_wide]


def _is_project(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in PROJECT_MARKS)
