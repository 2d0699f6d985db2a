"""nccl: the NCCL that torch will load, against torch, the driver and the GPUs."""

import re
from collections.abc import Iterator

from preflight.core.edits import AnyEdit, Fix, Variable
from preflight.core.findings import Finding, flagged, passed, skipped, unknown, unless_rehearsed, warned
from preflight.core.plugins import check
from preflight.core.text import listing, quote
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.nccl import NcclConf, NcclSearch, NcclSettings, NetLibraries
from preflight.facts.node import Limits
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.knowledge import versions

from ._features import nccl_on_a_working_driver
from ._gpus import judged_gpus, may_set, served_cuda, surely_uses_nccl, uses_nccl
from ._install import nccl_install, nccl_wheel
from ._issues import reporter
from ._shm import Layout

MEANT_AS_ONE = r"(?i)\W*(true|yes|on)\W*|['\"]1\W*"


@check("nccl")
def right_library(
    search: NcclSearch, torch: Torch, python: PythonEnv, job: Job | None, script: Script | None
) -> Iterator[Finding]:
    """The NCCL that will be loaded suits torch, the driver and the GPUs."""
    requirement = nccl_wheel(torch)
    pinned = None
    if search.pin:
        wheel, pinned = search.pin
        requirement = f"{wheel}=={pinned}"
    fix: Fix = "  " + nccl_install(python, search, requirement)

    library = search.library
    if library is None:
        yield flagged(
            "libnccl.so.2 is missing",
            certain=not python.may_change,
            cause="`import torch` would stop: it is linked against that library.",
            fix=fix,
            fault="environment",
        )
        return

    version = versions.spell(library.version)
    data = {"version": version, "pinned": pinned, "path": str(library.path) if library.path else None}
    if search.older_than_pin and (search.lacking or uses_nccl(job, script)):
        effect = "torch may ask it for what it can't do."
        if search.lacking:
            effect = f'`import torch` would stop with "undefined symbol: {search.lacking[0]}".'
        if library.preloaded:
            fix = ["LD_PRELOAD names it, so:", Variable("LD_PRELOAD", None)]
        finding = flagged(
            f"NCCL {version} is older than torch's {pinned}",
            certain=bool(search.lacking) and not python.may_change,
            cause=f"The job will load {library.path}. {effect}",
            fix=fix,
            fault="environment",
            data=data,
        )
        yield unless_rehearsed(finding)
    elif uses_nccl(job, script):
        yield passed(f"NCCL {version}", data=data, notes=(f"From {library.path or 'torch itself'}",))
    else:
        yield skipped("no ranks talk through NCCL")


@check("nccl")
def driver_serves_it(
    search: NcclSearch,
    gpus: Gpus,
    torch: Torch,
    python: PythonEnv,
    cuda: CudaDriver | None,
    job: Job | None,
    script: Script | None,
) -> Iterator[Finding]:
    """Report an NCCL that is built for a newer CUDA than torch and the driver."""
    library = search.library
    served = served_cuda(gpus, cuda)
    own, _ = judged_gpus(gpus, job, script)
    if not own or not nccl_on_a_working_driver(search, gpus, torch, cuda, job, script):
        return
    if not library or not library.cuda or not served or library.cuda[0] <= served[0]:
        return
    wheel = nccl_wheel(torch)
    version = python.installed(wheel) or versions.spell(library.version)
    finding = flagged(
        f"NCCL is built for CUDA {library.cuda[0]}, but the driver serves {versions.spell(served)}",
        certain=surely_uses_nccl(job, script) and not python.may_change,
        cause='The first collective would stop with "CUDA driver version is insufficient". The NCCL wheels '
        "of different CUDA versions install the same file, and the last one wins.",
        fix="  " + nccl_install(python, search, f"{wheel}=={version}"),
        fault="environment",
    )
    yield unless_rehearsed(finding)


known_issues = reporter("nccl")


@check("nccl")
def host_memory_is_allowed(
    search: NcclSearch,
    gpus: Gpus,
    torch: Torch,
    settings: NcclSettings,
    limits: Limits | None,
    cuda: CudaDriver | None,
    job: Job | None,
    script: Script | None,
) -> Iterator[Finding]:
    """Report an NCCL that has no way round the NUMA calls which a container blocks."""
    if not limits or not limits.numa_filtered or not search.library:
        return
    if not nccl_on_a_working_driver(search, gpus, torch, cuda, job, script):
        return
    own, _ = judged_gpus(gpus, job, script)
    layout = Layout(search.library, settings, own, served_cuda(gpus, cuda), ranks=len(own))
    if layout.host_memory == "only" and layout.may_use_shm:
        finding = warned(
            f"NCCL {versions.spell(search.library.version)} needs NUMA calls that Docker blocks",
            cause="It allocates host memory through cuMem and has no fallback, so its start can fail.",
            fix=[Variable("NCCL_CUMEM_HOST_ENABLE", 0), "Or start the container with --cap-add SYS_NICE."],
            fault="environment",
        )
        yield unless_rehearsed(finding)


@check("nccl")
def network_has_its_plugin(
    settings: NcclSettings,
    search: NcclSearch | None,
    libraries: NetLibraries | None,
    python: PythonEnv | None,
    job: Job | None,
    script: Script | None,
) -> Iterator[Finding]:
    """Report an NCCL_NET that only a plugin could serve, where there is none."""
    name = settings.plugin_network
    if not name or not search or not uses_nccl(job, script):
        return
    if not libraries or not python:
        yield unknown(f"the plugin for NCCL_NET={name} was not looked for", fix="run preflight on that node")
        return
    if not libraries.lacks_plugin:
        return
    fix: list[str | AnyEdit] = ["Let NCCL choose the network:", Variable("NCCL_NET", None)]
    if file := settings.files.get("NCCL_NET"):
        fix = [f"Let NCCL choose the network:\n  sed -i '/^NCCL_NET=/d' {quote(file)}"]
    fix.append("Or add the folder of its libnccl-net.so to LD_LIBRARY_PATH.")
    finding = flagged(
        f"NCCL_NET={name}, but NCCL finds no network plugin",
        certain=surely_uses_nccl(job, script) and not may_set(script, "NCCL_") and not python.may_change,
        cause=f'Only IB and Socket are built in. The first collective would stop with "network {name} not found", '
        "on one node too.",
        fix=fix,
        fault="environment",
    )
    yield unless_rehearsed(finding)


@check("nccl")
def settings_take_effect(settings: NcclSettings, job: Job | None, script: Script | None) -> Iterator[Finding]:
    """Report the settings that NCCL passes over in silence."""
    if not uses_nccl(job, script):
        return
    switches = [name for name in settings.values if name.endswith(("_DISABLE", "_ENABLE"))]
    misread = [name for name in switches if re.fullmatch(MEANT_AS_ONE, settings.values[name])]
    if misread:
        yield warned(
            f"NCCL reads {misread[0]}={settings.values[misread[0]]} as 0",
            cause="It takes only a bare number, so the setting does the opposite of what it says.",
            fix=[Variable(name, 1) for name in misread],
            fault="environment",
        )
    ignored_by_file: dict[str, list[str]] = {}
    for name, file in settings.ignored:
        ignored_by_file.setdefault(file, []).append(name)
    for file, names in ignored_by_file.items():
        yield warned(
            f"NCCL ignores {listing(names, 2)} in {file}",
            cause="It reads only lines of the form NAME=value: no `export`, no spaces and no byte-order mark.",
            fix=f"  sed -i -E 's/^[^#N]*(NCCL_\\w+) *= */\\1=/' {quote(file)}",
            fault="environment",
        )


@check("nccl")
def conf_is_found(conf: NcclConf, job: Job | None, script: Script | None) -> Iterator[Finding]:
    if conf.unread and uses_nccl(job, script):
        yield warned(
            f"NCCL won't read {conf.unread}",
            cause=f"Before {versions.NCCL_READS_HOME_VARIABLE.since} it takes the home folder from /etc/passwd, not "
            "from $HOME, so those settings are lost.",
            fix=f"Put them in the environment:\n  set -a; . {quote(conf.unread)}; set +a",
            fault="environment",
        )
