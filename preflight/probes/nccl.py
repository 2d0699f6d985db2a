"""The NCCL that the job's torch will load, and the settings that it will read."""

import os
import pwd
import re
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.facts.job import Job
from preflight.facts.nccl import NcclConf, NcclLibrary, NcclSearch, NcclSettings, NetLibraries
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.knowledge import versions
from preflight.system import elf
from preflight.system.files import read_if_possible

NAME = "libnccl.so.2"
BANNER = r"NCCL version (\d{1,9}\.\d{1,9}\.\d{1,9})\S*\+cuda(\d{1,3})\.(\d{1,3})"


@probe
def nccl_search(torch: Torch, python: PythonEnv, environ: Environ) -> NcclSearch:
    if not torch.cuda:
        raise NotApplicable("this torch is not built for CUDA, so it has no NCCL")
    torch_cuda = torch.folder / "lib/libtorch_cuda.so"
    entries = elf.links(torch_cuda)
    if NAME not in entries[elf.NEEDED]:
        return NcclSearch(library=_read_banner(torch_cuda))

    entries[elf.RPATH] += _inherited_rpath(python)
    preloaded = _preloaded(environ)
    found = preloaded or next(elf.locate(NAME, environ, entries), None)
    if found is None:  # torch then looks along sys.path [torch/__init__.py _preload_cuda_deps]
        found = _first_file(folder / "nvidia/nccl/lib" / NAME for folder in python.paths)
    pin = _pin(python)
    from_conda = not pin and any(python.prefix.glob("conda-meta/pytorch-[0-9]*.json"))
    if found is None:
        return NcclSearch(library=None, pin=pin, from_conda=from_conda)

    library = _read_banner(found)._replace(path=Path(os.path.normpath(found)), preloaded=bool(preloaded))
    search = NcclSearch(library=library, pin=pin, from_conda=from_conda)
    if not search.older_than_pin:
        return search
    lacking = elf.symbols(torch_cuda, "nccl", defined=False) - elf.symbols(found, "nccl", defined=True)
    return search._replace(lacking=tuple(sorted(lacking)))


@probe(portable=True)
def nccl_library(search: NcclSearch) -> NcclLibrary:
    if search.library is None:
        raise Unavailable(f"{NAME} was not found")
    return search.library


@probe
def nccl_conf(environ: Environ, library: NcclLibrary | None) -> NcclConf:
    version = library.version if library else None
    paths = _conf_files(environ, version)
    entries = []
    ignored = []
    for path in paths:
        for line in read_if_possible(path).split("\n"):
            if versions.NCCL_READS_CRLF.holds_for(version):
                line = line.removesuffix("\r")
            setting = re.match(r"(NCCL_\w+)=(.*)", line)
            # NCCL takes a byte-order mark for a part of the name, so we must see it too.
            meant = re.match(r"\ufeff?\s*(?:export\s+)?(NCCL_\w+)\s*=", line)
            if setting:
                entries.append((setting[1], setting[2], str(path)))
            elif meant:
                ignored.append((meant[1], str(path)))
    return NcclConf(entries=tuple(entries), ignored=tuple(ignored), unread=_unread_conf(environ, paths))


@probe(portable=True)
def nccl_settings(environ: Environ, job: Job | None, conf: NcclConf | None, script: Script | None) -> NcclSettings:
    conf = conf or NcclConf()
    env = job.env if job else environ.variables
    values = {name: value for name, value in env.items() if name.startswith("NCCL_")}

    # NCCL reads its variables when the first communicator is made, so what the script sets counts.
    changes = script.environment if script else {}
    scripted = {name: value for name, value in changes.items() if name.startswith("NCCL_")}
    for name, value in scripted.items():
        if value is None:
            values.pop(name, None)
        else:
            values[name] = value

    files = {}
    for name, value, file in conf.entries:
        if name not in values and name not in scripted:  # the first definition wins, even an empty one
            values[name] = value
            files[name] = file
    ignored = tuple((name, file) for name, file in conf.ignored if name not in values)
    return NcclSettings(values=values, files=files, ignored=ignored, scripted=tuple(scripted))


@probe
def net_libraries(search: NcclSearch, settings: NcclSettings, python: PythonEnv, environ: Environ) -> NetLibraries:
    """Look where the loader would, and in the folders that the RPATH of NCCL or of the interpreter may name."""
    folders = [python.prefix / "lib"]
    if search.library and search.library.path:
        folders.append(search.library.path.parent)
    own_verbs = _first_file(folder / "libibverbs.so.1" for folder in folders) is not None
    lacks_plugin = settings.plugin_network is not None and not _may_load_plugin(settings, folders, environ)
    return NetLibraries(lacks_plugin=lacks_plugin, own_verbs=own_verbs)


def _may_load_plugin(settings: NcclSettings, folders: list[Path], environ: Environ) -> bool:
    """Whether a file has a name that some NCCL would open as its network plugin [plugin/plugin_open.cc]."""
    chosen = settings.values.get("NCCL_NET_PLUGIN", "")
    if chosen.lower() == "none":
        return False
    if chosen.upper() == "STATIC_PLUGIN" or "libnccl-net" in environ.variables.get("LD_PRELOAD", ""):
        return True
    names = ["libnccl-net.so", "libnccl-env.so"]  # the second can set NCCL_NET_PLUGIN
    for entry in filter(None, chosen.split(",")):
        names += [entry, f"libnccl-net-{entry}.so"]
    entries = {elf.RPATH: [str(folder) for folder in folders], elf.RUNPATH: []}
    return any(
        _first_file([environ.path(name)] if "/" in name else elf.locate(name, environ, entries)) for name in names
    )


def _inherited_rpath(python: PythonEnv) -> list[str]:
    """Return the interpreter's RPATH, which serves every library that it loads. conda's names its environment's lib."""
    try:
        return elf.links(python.executable)[elf.RPATH]
    except Unavailable:
        return []


def _read_banner(library: Path) -> NcclLibrary:
    """Read the versions in the line that NCCL_DEBUG=VERSION prints. That runs none of the library's code."""
    for text in elf.constants(library, b"NCCL version "):
        found = re.search(BANNER, text)
        if found:
            return NcclLibrary(version=Version(found[1]).release, cuda=(int(found[2]), int(found[3])))
    raise Unavailable(f"{library} names no NCCL version")


def _preloaded(environ: Environ) -> Path | None:
    for entry in re.split("[ :]", environ.variables.get("LD_PRELOAD", "")):
        if not os.path.basename(entry).startswith("libnccl.so"):
            continue
        found = _first_file([environ.path(entry)] if "/" in entry else elf.locate(entry, environ))
        if found:
            return found
    return None


def _first_file(paths: Iterable[Path]) -> Path | None:
    for path in paths:
        if os.path.isfile(path):
            return path
    return None


def _pin(python: PythonEnv) -> tuple[str, str] | None:
    """Return the NCCL wheel that torch requires, and its version."""
    package = python.packages.get("torch")
    if package is None or package.metadata is None:
        return None
    text = read_if_possible(package.metadata / "METADATA")
    found = re.search(r"(?m)^Requires-Dist: (nvidia.nccl.cu\d+) ?\(?== ?([\d.]+)", text)
    if found is None:
        return None
    return found[1].replace("_", "-"), found[2]


def _conf_files(environ: Environ, version: versions.Stored | None) -> list[Path]:
    """Return the files that this NCCL reads, in its order."""
    system = Path("/etc/nccl.conf")
    named = environ.variables.get("NCCL_CONF_FILE")
    if named and versions.NCCL_READS_CONF_FILE_VARIABLE.holds_for(version):
        return [environ.path(named), system]
    if versions.NCCL_READS_HOME_VARIABLE.holds_for(version):
        return [environ.home / ".nccl.conf", system]
    try:
        home = pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:
        return [system]
    return [Path(home, ".nccl.conf"), system]


def _unread_conf(environ: Environ, read: list[Path]) -> str | None:
    """Return the file in $HOME, if it holds settings and NCCL looks in another home."""
    if environ.variables.get("NCCL_CONF_FILE"):
        return None
    meant = environ.home / ".nccl.conf"
    if os.path.realpath(meant) in [os.path.realpath(path) for path in read]:
        return None
    if not re.search(r"(?m)^NCCL_", read_if_possible(meant)):
        return None
    return str(meant)
