"""The job's Python environment, read from its files as the site module would."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.core.text import version_of
from preflight.facts.command import Command, Runner
from preflight.facts.python import Package, PythonEnv, Torch
from preflight.facts.request import Deadline, Environ, Options
from preflight.job.command import PYTHON
from preflight.probes._interpreter import FIX, find_interpreter
from preflight.system.files import read_kernel

IGNORED_BY_E = ("PYTHONPATH", "PYTHONHOME", "PYTHONNOUSERSITE")


@probe
def python_env(command: Command, environ: Environ, options: Options, deadline: Deadline) -> PythonEnv:
    executable = find_interpreter(command, environ, options, deadline.remaining() / 2)
    env, real = _as_python_sees(environ, command), Path(os.path.realpath(executable))
    venv = _venv_settings(executable.parent.parent)
    base = real.parent.parent
    if venv and base == Path(os.path.realpath(executable.parent.parent)) and "home" in venv:
        base = Path(venv["home"]).parent  # the interpreter was copied, not linked
    if env.get("PYTHONHOME"):
        base = environ.path(env["PYTHONHOME"].partition(":")[0])
    prefix = executable.parent.parent if venv else base
    folder = _library_folder(real, prefix)
    sites = [*_site_folders(prefix, folder, system=not venv)] if venv else []
    if not venv or venv.get("include-system-site-packages", "true").lower() == "true":
        if not env.get("PYTHONNOUSERSITE"):
            sites += _site_folders(Path(env.get("PYTHONUSERBASE") or environ.home / ".local"), folder, system=False)
        sites += _site_folders(base, folder, system=True)
    paths = _search_path(base, folder, sites, env, environ)
    active = env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")
    runner, differs = command.runner, active and os.path.realpath(active) != os.path.realpath(prefix)
    major, minor, _ = version_of(folder.removeprefix("python"))
    return PythonEnv(
        executable=executable,
        prefix=prefix,
        python=(major, minor),
        paths=tuple(paths),
        site_packages=tuple(sites),
        packages=dict(package for path in reversed(paths) for package in _packages(path)),
        active_prefix=Path(active) if active and differs and not runner else None,
        may_change=bool(runner and _may_change(runner, prefix)),
        uses_uv="uv" in venv and not any(os.path.isdir(site / "pip") for site in sites),
    )


def _search_path(base: Path, folder: str, sites: list[Path], env: Mapping[str, str], environ: Environ) -> list[Path]:
    paths = [environ.path(entry) for entry in env["PYTHONPATH"].split(":")] if env.get("PYTHONPATH") else []
    for library in (base / "lib" / folder, base / "lib64" / folder):
        paths += [library, library / "lib-dynload"] if os.path.exists(library / "os.py") else []
    for site in sites:
        paths += [site, *_path_files(site)]
    return list(dict.fromkeys(paths))


def _as_python_sees(environ: Environ, command: Command) -> Mapping[str, str]:
    """The variables, after `python -E`, `-I` or `-s`. A launcher under `-m` doesn't hand those flags to its ranks."""
    words = command.inner[1:] if command.inner and PYTHON.match(os.path.basename(command.inner[0])) else ()
    flags = set("".join(takewhile(lambda word: re.fullmatch(r"-[BEIOPmsu]+", word), words)))
    env = dict(environ.variables)
    if "m" not in flags and flags & {"E", "I"}:
        env = {name: value for name, value in env.items() if name not in IGNORED_BY_E}
    if "m" not in flags and flags & {"s", "I"}:
        env["PYTHONNOUSERSITE"] = "1"
    return env


def _may_change(runner: Runner, prefix: Path) -> bool:
    if runner.tool in ("uv", "pixi"):
        return "--no-sync" not in runner.options or "--with" in runner.options
    scripts = prefix / "etc/conda/activate.d"  # `conda run` activates the environment
    settings = (prefix / "conda-meta/state", *(scripts / name for name in _listing(scripts)))
    return any("PYTHONPATH" in (read_kernel(path) or "") for path in settings if os.path.isfile(path))


def _venv_settings(prefix: Path) -> dict[str, str]:
    lines = (line.partition("=") for line in (read_kernel(prefix / "pyvenv.cfg") or "").splitlines())
    return {key.strip().lower(): value.strip() for key, equals, value in lines if equals}


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _library_folder(real: Path, prefix: Path) -> str:
    """Such as "python3.11"."""
    for name in (real.name, *_listing(prefix / "lib")):
        if re.fullmatch(r"python\d\.\d+t?", name) and not os.path.islink(prefix / "lib" / name):
            return name
    raise Unavailable(f"the version of {real} was not found", FIX)


def _site_folders(prefix: Path, folder: str, system: bool) -> list[Path]:
    names = [f"lib/{folder}/site-packages", f"lib64/{folder}/site-packages"]
    if system:  # Debian and Red Hat
        names = [
            f"local/lib/{folder}/dist-packages",
            *(f"local/{name}" for name in names),
            "lib/python3/dist-packages",
            *names,
        ]
    found = {os.path.realpath(prefix / name): prefix / name for name in reversed(names) if os.path.isdir(prefix / name)}
    return [prefix / name for name in names if prefix / name in found.values()]


def _path_files(site: Path) -> Iterator[Path]:
    for name in _listing(site):
        if name.endswith(".pth") and os.path.isfile(site / name):
            for line in (read_kernel(site / name) or "").splitlines():
                if (
                    line.strip()
                    and not line.startswith(("#", "import ", "import\t"))
                    and os.path.exists(site / line.rstrip())
                ):
                    yield Path(os.path.normpath(site / line.rstrip()))


def _packages(folder: Path) -> Iterator[tuple[str, Package]]:
    egg = folder.suffix == ".egg"  # as `setup.py install` leaves it: its own name gives the version
    for entry in [folder.name] if egg else _listing(folder):
        if egg or (entry.endswith((".dist-info", ".egg-info")) and not entry.startswith("~")):
            name, _, rest = entry.rpartition(".")[0].partition("-")
            version = rest.partition("-")[0]
            if not version:  # a development install
                found = re.search(r"(?m)^Version: *(\S+)", read_kernel(folder / entry / "PKG-INFO", 4096) or "")
                version = found[1] if found else ""
            package = Package(version, folder / ("EGG-INFO" if egg else entry))
            yield name.lower().replace("_", "-").replace(".", "-"), package


@probe
def torch(python: PythonEnv, command: Command) -> Torch:
    for path in python.paths:
        if text := read_kernel(path / "torch/version.py"):
            values = dict(re.findall(r"""(?m)^(__version__|cuda|hip)\b[^=\n]*= *['"]([^'"]+)""", text))
            cuda = version_of(values.get("cuda", ""))
            return Torch(
                version=values.get("__version__", ""),
                folder=path / "torch",
                cuda=(cuda[0], cuda[1]) if cuda else None,
                hip=values.get("hip"),
            )
    raise (Unavailable if command.words else NotApplicable)(f"no torch is installed for {python.executable}", FIX)
