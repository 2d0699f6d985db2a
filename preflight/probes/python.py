"""The job's Python environment, read from its files as the site module would."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.facts.command import Command, Runner
from preflight.facts.python import Package, PythonEnv, Torch
from preflight.facts.request import Deadline, Environ, Options
from preflight.job.launchers.python import PYTHON
from preflight.knowledge.versions import release
from preflight.probes._interpreter import find_interpreter
from preflight.probes._runners import FIX
from preflight.system.files import names_in, read_kernel

IGNORED_BY_E = ("PYTHONPATH", "PYTHONHOME", "PYTHONNOUSERSITE")


@probe
def python_env(command: Command, environ: Environ, options: Options, deadline: Deadline) -> PythonEnv:
    executable = find_interpreter(command, environ, options, deadline.remaining() / 2)
    env = _as_python_sees(environ, command)
    venv = _venv_settings(executable.parent.parent)
    base = _base_prefix(executable, venv, env, environ)
    prefix = executable.parent.parent if venv else base
    major, minor, folder = _library_folder(executable, prefix)

    sites = []
    if venv:
        sites += _site_folders(prefix, folder, system=False)
    if venv.get("include-system-site-packages", "true").lower() == "true":
        if not env.get("PYTHONNOUSERSITE"):
            user_base = Path(env.get("PYTHONUSERBASE") or environ.home / ".local")
            sites += _site_folders(user_base, folder, system=False)
        sites += _site_folders(base, folder, system=True)
    paths = _search_path(base, folder, sites, env, environ)

    packages: dict[str, Package] = {}
    for path in reversed(paths):  # the first on the path wins
        packages.update(_packages(path))
    has_pip = any(os.path.isdir(site / "pip") for site in sites)
    return PythonEnv(
        executable=executable,
        prefix=prefix,
        python=(major, minor),
        paths=tuple(paths),
        site_packages=tuple(sites),
        packages=packages,
        active_prefix=_other_active_prefix(command, env, prefix),
        may_change=command.runner is not None and _may_change(command.runner, prefix),
        uses_uv="uv" in venv and not has_pip,
    )


@probe
def torch(python: PythonEnv, command: Command) -> Torch:
    for path in python.paths:
        text = read_kernel(path / "torch/version.py")
        if not text:
            continue
        values = dict(re.findall(r"""(?m)^(__version__|cuda|hip)\b[^=\n]*= *['"]([^'"]+)""", text))
        cuda = release(values.get("cuda"))
        return Torch(
            version=values.get("__version__", ""),
            folder=path / "torch",
            cuda=(cuda.major, cuda.minor) if cuda else None,
            hip=values.get("hip"),
        )
    reason = f"no torch is installed for {python.executable}"
    if command.words:
        raise Unavailable(reason, FIX)
    raise NotApplicable(reason, FIX)


def _base_prefix(executable: Path, venv: Mapping[str, str], env: Mapping[str, str], environ: Environ) -> Path:
    """Return the installation that holds the standard library."""
    if env.get("PYTHONHOME"):
        return environ.path(env["PYTHONHOME"].partition(":")[0])
    base = Path(os.path.realpath(executable)).parent.parent
    copied_not_linked = base == Path(os.path.realpath(executable.parent.parent))
    if copied_not_linked and "home" in venv:
        return Path(venv["home"]).parent
    return base


def _other_active_prefix(command: Command, env: Mapping[str, str], prefix: Path) -> Path | None:
    """Return the activated environment, if the job runs in another one and no runner chose that."""
    active = env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")
    if not active or command.runner or os.path.realpath(active) == os.path.realpath(prefix):
        return None
    return Path(active)


def _search_path(base: Path, folder: str, sites: list[Path], env: Mapping[str, str], environ: Environ) -> list[Path]:
    """Return what sys.path would be."""
    paths = []
    if env.get("PYTHONPATH"):
        paths += [environ.path(entry) for entry in env["PYTHONPATH"].split(":")]
    for library in (base / "lib" / folder, base / "lib64" / folder):
        if os.path.exists(library / "os.py"):
            paths += [library, library / "lib-dynload"]
    for site in sites:
        paths += [site, *_path_files(site)]
    return list(dict.fromkeys(paths))


def _as_python_sees(environ: Environ, command: Command) -> Mapping[str, str]:
    """Return the variables that count after `python -E`, `-I` or `-s`."""
    flags = _interpreter_flags(command)
    env = dict(environ.variables)
    if "m" in flags:  # a launcher under -m doesn't hand those flags to its ranks
        return env
    if flags & {"E", "I"}:
        env = {name: value for name, value in env.items() if name not in IGNORED_BY_E}
    if flags & {"s", "I"}:
        env["PYTHONNOUSERSITE"] = "1"
    return env


def _interpreter_flags(command: Command) -> set[str]:
    """Return the letters of the flags that directly follow `python`."""
    flags: set[str] = set()
    if not command.inner or not PYTHON.match(os.path.basename(command.inner[0])):
        return flags
    for argument in command.inner[1:]:
        if not re.fullmatch(r"-[BEIOPmsu]+", argument):
            break
        flags.update(argument[1:])
    return flags


def _may_change(runner: Runner, prefix: Path) -> bool:
    """Say whether the runner may give the job other packages than those that we see."""
    if runner.tool in ("uv", "pixi"):
        return "--no-sync" not in runner.options or "--with" in runner.options
    scripts = prefix / "etc/conda/activate.d"  # `conda run` activates the environment
    settings = [prefix / "conda-meta/state"]
    settings += [scripts / name for name in names_in(scripts)]
    return any("PYTHONPATH" in _text(path) for path in settings)


def _venv_settings(prefix: Path) -> dict[str, str]:
    settings = {}
    for line in _text(prefix / "pyvenv.cfg").splitlines():
        key, equals, value = line.partition("=")
        if equals:
            settings[key.strip().lower()] = value.strip()
    return settings


def _library_folder(executable: Path, prefix: Path) -> tuple[int, int, str]:
    """Return Python's version and the name of its folder in lib, as in (3, 11, "python3.11")."""
    real = Path(os.path.realpath(executable))
    for name in (real.name, *names_in(prefix / "lib")):
        found = re.fullmatch(r"python(\d)\.(\d+)t?", name)
        if found and not os.path.islink(prefix / "lib" / name):
            return int(found[1]), int(found[2]), name
    raise Unavailable(f"the version of {real} was not found", FIX)


def _site_folders(prefix: Path, folder: str, system: bool) -> list[Path]:
    """Return a prefix's site-packages, each once however many links lead to it."""
    names = [f"lib/{folder}/site-packages", f"lib64/{folder}/site-packages"]
    if system:  # Debian and Red Hat
        local = [f"local/{name}" for name in names]
        names = [f"local/lib/{folder}/dist-packages", *local, "lib/python3/dist-packages", *names]
    found: dict[str, Path] = {}
    for name in names:
        if os.path.isdir(prefix / name):
            found.setdefault(os.path.realpath(prefix / name), prefix / name)
    return list(found.values())


def _path_files(site: Path) -> Iterator[Path]:
    """Yield the folders that a site's .pth files name."""
    for name in names_in(site):
        if not name.endswith(".pth"):
            continue
        for line in _text(site / name).splitlines():
            names_a_folder = line.strip() and not line.startswith(("#", "import ", "import\t"))
            if names_a_folder and os.path.exists(site / line.rstrip()):
                yield Path(os.path.normpath(site / line.rstrip()))


def _packages(folder: Path) -> Iterator[tuple[str, Package]]:
    if folder.suffix == ".egg":  # as `setup.py install` leaves it: its own name gives the version
        yield _package(folder.name, folder / "EGG-INFO")
        return
    for entry in names_in(folder):
        if entry.endswith((".dist-info", ".egg-info")) and not entry.startswith("~"):
            yield _package(entry, folder / entry)


def _package(entry: str, metadata: Path) -> tuple[str, Package]:
    """Read a distribution's name and version from a name such as "flash_attn-2.8.3.dist-info"."""
    stem = entry.rpartition(".")[0]
    name, _, rest = stem.partition("-")
    version = rest.partition("-")[0]
    if not version:  # a development install
        found = re.search(r"(?m)^Version: *(\S+)", read_kernel(metadata / "PKG-INFO", 4096) or "")
        if found:
            version = found[1]
    return name.lower().replace("_", "-").replace(".", "-"), Package(version, metadata)


def _text(path: Path) -> str:
    """Return a plain file's text, or nothing."""
    if not os.path.isfile(path):
        return ""
    return read_kernel(path) or ""
