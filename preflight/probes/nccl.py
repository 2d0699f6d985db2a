"""The NCCL that the job's torch will load, and the settings that it will read."""

import contextlib
import os
import pwd
import re
from pathlib import Path

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.core.text import version_of
from preflight.facts.job import Job
from preflight.facts.nccl import NcclConf, NcclLibrary, NcclSearch, NcclSettings
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.system import elf
from preflight.system.files import read_if_possible

NAME = "libnccl.so.2"
CONF_FILE_SINCE = (2, 23, 0)  # [misc/param.cc initEnv]
HOME_VARIABLE_SINCE = CRLF_SINCE = (2, 30, 0)


@probe
def nccl_search(torch: Torch, python: PythonEnv, environ: Environ) -> NcclSearch:
    if not torch.cuda:
        raise NotApplicable("this torch is not built for CUDA, so it has no NCCL")
    user = torch.folder / "lib/libtorch_cuda.so"
    entries = elf.links(user)
    pin = _pin(python)
    if NAME not in entries[elf.NEEDED]:
        version, cuda = _banner(user)
        return NcclSearch(library=NcclLibrary(version=version, cuda=cuda))
    entries[elf.RPATH] += _inherited_rpath(python)
    preloaded = _preloaded(environ)
    found = preloaded or next(elf.locate(NAME, environ, entries), None)
    # Where the loader finds none, torch looks along sys.path [torch/__init__.py _preload_cuda_deps].
    wheels = (folder / "nvidia/nccl/lib" / NAME for folder in python.paths)
    found = found or next(filter(os.path.isfile, wheels), None)
    from_conda = not pin and any(python.prefix.glob("conda-meta/pytorch-[0-9]*.json"))
    if not found:
        return NcclSearch(library=None, pin=pin, from_conda=from_conda)
    version, cuda = _banner(found)
    library = NcclLibrary(version=version, path=Path(os.path.normpath(found)), cuda=cuda, preloaded=bool(preloaded))
    older = pin and version < version_of(pin[1])
    lacking = elf.symbols(user, "nccl", defined=False) - elf.symbols(found, "nccl", defined=True) if older else ()
    return NcclSearch(library=library, pin=pin, lacking=tuple(sorted(lacking)), from_conda=from_conda)


@probe(portable=True)
def nccl_library(search: NcclSearch) -> NcclLibrary:
    if search.library is None:
        raise Unavailable(f"{NAME} was not found")
    return search.library


@probe
def nccl_conf(environ: Environ, library: NcclLibrary | None) -> NcclConf:
    entries, ignored = [], []
    version = library.version if library else CONF_FILE_SINCE
    paths = _conf_files(environ, version)
    for path in paths:
        for line in read_if_possible(path).split("\n"):
            line = line.removesuffix("\r") if version >= CRLF_SINCE else line
            if setting := re.match(r"(NCCL_\w+)=(.*)", line):
                entries.append((setting[1], setting[2], str(path)))
            elif meant := re.match(r"\ufeff?\s*(?:export\s+)?(NCCL_\w+)\s*=", line):
                ignored.append((meant[1], str(path)))
    meant_file = environ.home / ".nccl.conf"
    missed = not environ.variables.get("NCCL_CONF_FILE") and os.path.realpath(meant_file) not in map(
        os.path.realpath, paths
    )
    unread = str(meant_file) if missed and re.search(r"(?m)^NCCL_", read_if_possible(meant_file)) else None
    return NcclConf(entries=tuple(entries), ignored=tuple(ignored), unread=unread)


@probe(portable=True)
def nccl_settings(environ: Environ, job: Job | None, conf: NcclConf | None, script: Script | None) -> NcclSettings:
    conf = conf or NcclConf()
    values = {
        name: value for name, value in (job.env if job else environ.variables).items() if name.startswith("NCCL_")
    }
    files = {}
    # NCCL reads its variables when the first communicator is made, so what the script sets counts.
    changes = script.environment if script else {}
    scripted = {name: value for name, value in changes.items() if name.startswith("NCCL_")}
    for name, value in scripted.items():
        if value is None:
            values.pop(name, None)
        else:
            values[name] = value
    for name, value, file in conf.entries:
        if name not in values and name not in scripted:  # the first definition wins, even an empty one
            values[name], files[name] = value, file
    ignored = tuple(each for each in conf.ignored if each[0] not in values)
    return NcclSettings(values=values, files=files, ignored=ignored, scripted=tuple(scripted))


def _inherited_rpath(python: PythonEnv) -> list[str]:
    """The interpreter's own RPATH, which serves every library that it loads. conda's names its environment's lib."""
    with contextlib.suppress(Unavailable):
        return elf.links(python.executable)[elf.RPATH]
    return []


def _banner(library: Path) -> tuple[tuple[int, ...], tuple[int, int]]:
    """From the line that NCCL_DEBUG=VERSION prints. Reading it runs none of the library's code."""
    for text in elf.constants(library, b"NCCL version "):
        if found := re.search(r"NCCL version (\d+\.\d+\.\d+)\S*\+cuda(\d{1,3})\.(\d{1,3})", text):
            return version_of(found[1]), (int(found[2]), int(found[3]))
    raise Unavailable(f"{library} names no NCCL version")


def _preloaded(environ: Environ) -> Path | None:
    for word in re.split("[ :]", environ.variables.get("LD_PRELOAD", "")):
        if os.path.basename(word).startswith("libnccl.so"):
            paths = [environ.path(word)] if "/" in word else elf.locate(word, environ)
            if found := next(filter(os.path.isfile, paths), None):
                return found
    return None


def _pin(python: PythonEnv) -> tuple[str, str] | None:
    package = python.packages.get("torch")
    text = read_if_possible(package.metadata / "METADATA") if package and package.metadata else ""
    found = re.search(r"(?m)^Requires-Dist: (nvidia.nccl.cu\d+) ?\(?== ?([\d.]+)", text)
    return (found[1].replace("_", "-"), found[2]) if found else None


def _conf_files(environ: Environ, version: tuple[int, ...]) -> list[Path]:
    system = Path("/etc/nccl.conf")
    if version >= CONF_FILE_SINCE and (named := environ.variables.get("NCCL_CONF_FILE")):
        return [environ.path(named), system]
    try:
        home = environ.home if version >= HOME_VARIABLE_SINCE else Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return [system]
    return [home / ".nccl.conf", system]
