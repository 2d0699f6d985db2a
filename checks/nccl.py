"""The NCCL that torch will load, against torch, the driver and the GPUs."""

import re
from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, passed, skipped, unless_rehearsed, warned
from preflight.core.plugins import check
from preflight.core.text import dotted, listing, quote, version_of
from preflight.facts import rtx40
from preflight.facts.cuda import CudaDriver, TorchKernels
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.nccl import NcclConf, NcclLibrary, NcclSearch, NcclSettings
from preflight.facts.node import Limits
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.facts.training import Training

from ._gpus import judged_gpus, may_set, served_cuda, surely_uses_nccl, uses_gpus, uses_nccl
from ._shm import Layout

FIRST_WITH_CODE = {8: (2, 7, 8), 9: (2, 15, 1), 10: (2, 25, 1), 12: (2, 25, 1)}  # by GPU major [makefiles/common.mk]
OLDEST_OF_CUDA_13 = (7, 5)
BAD_ON_SM_120 = (2, 26, 2)  # pytorch#152780


@check("nccl")
def right_library(
    search: NcclSearch,
    torch: Torch,
    python: PythonEnv,
    job: Job | None,
    script: Script | None,
) -> Iterator[Finding]:
    """The NCCL that will be loaded suits torch, the driver and the GPUs."""
    library, (wheel, pinned) = search.library, search.pin or ("", "")
    fix = _install(python, search, f"{wheel}=={pinned}" if wheel else f"nvidia-nccl-cu{(torch.cuda or (12,))[0]}")
    if library is None:
        cause = "`import torch` would stop: it is linked against that library."
        yield flagged(
            "libnccl.so.2 is missing", certain=not python.may_change, cause=cause, fix=fix, fault="environment"
        )
        return
    version = dotted(library.version)
    data = {"version": version, "pinned": pinned or None, "path": library.path and str(library.path)}
    if library.version < version_of(pinned) and (search.lacking or uses_nccl(job, script)):
        effect = (
            f'`import torch` would stop with "undefined symbol: {search.lacking[0]}".'
            if search.lacking
            else "torch may ask it for what it can't do."
        )
        finding = flagged(
            f"NCCL {version} is older than torch's {pinned}",
            certain=bool(search.lacking) and not python.may_change,
            cause=f"The job will load {library.path}. {effect}",
            fix="LD_PRELOAD names it, so:\n  unset LD_PRELOAD" if library.preloaded else fix,
            fault="environment",
            data=data,
        )
        yield unless_rehearsed(finding)
    elif uses_nccl(job, script):
        yield passed(f"NCCL {version}", data=data, notes=(f"From {library.path or 'torch itself'}",))
    else:
        yield skipped("no ranks talk through NCCL")


@check("nccl")
def suits_the_node(
    search: NcclSearch,
    gpus: Gpus,
    torch: Torch,
    python: PythonEnv,
    settings: NcclSettings,
    kernels: TorchKernels | None,
    cuda: CudaDriver | None,
    limits: Limits | None,
    job: Job | None,
    script: Script | None,
) -> Iterator[Finding]:
    """Combinations of NCCL, driver and GPU that are known to fail."""
    own, _ = judged_gpus(gpus, job, script)
    library, served = search.library, served_cuda(gpus, cuda)
    if not (library and own and uses_nccl(job, script) and served and torch.cuda and served[0] >= torch.cuda[0]):
        return
    wheel = f"nvidia-nccl-cu{torch.cuda[0]}"
    problems = []
    if library.cuda and library.cuda[0] > served[0]:
        problems.append(
            flagged(
                f"NCCL is built for CUDA {library.cuda[0]}, but the driver serves {dotted(served)}",
                certain=surely_uses_nccl(job, script) and not python.may_change,
                cause='The first collective would stop with "CUDA driver version is insufficient". The NCCL wheels '
                "of different CUDA versions install the same file, and the last one wins.",
                fix=_install(python, search, f"{wheel}=={dotted(python.version(wheel) or library.version)}"),
                fault="environment",
            )
        )
    # Where torch has no code for a GPU either, cuda-stack says so, and the next torch brings its own NCCL.
    served_by_torch = (gpu for gpu in own if gpu.capability and (not kernels or kernels.native(gpu.capability)))
    problems += [*filter(None, (_unsuited(library, gpu, python, search, wheel) for gpu in served_by_torch))][:1]
    layout = Layout(library, settings, own, served, ranks=len(own))
    if limits and limits.numa_filtered and layout.host_memory == "only" and layout.may_use_shm:
        problems.append(
            warned(
                f"NCCL {dotted(library.version)} needs NUMA calls that Docker blocks",
                cause="It allocates host memory through cuMem and has no fallback, so its start can fail.",
                fix="  export NCCL_CUMEM_HOST_ENABLE=0\nOr start the container with --cap-add SYS_NICE.",
                fault="environment",
            )
        )
    yield from (unless_rehearsed(finding) for finding in problems)


def _unsuited(library: NcclLibrary, gpu: Gpu, python: PythonEnv, search: NcclSearch, wheel: str) -> Finding | None:
    version, capability = dotted(library.version), gpu.capability or (0, 0)
    target = "sm_{}{}".format(*capability)
    no_code = 'The first collective may stop with "invalid device function" or "no kernel image".'
    if library.version < (first := FIRST_WITH_CODE.get(capability[0], ())):
        summary, cause, wanted = f"NCCL {version} has no code for {target}", no_code, f">={dotted(first)}"
    elif library.cuda and library.cuda[0] >= 13 and capability < OLDEST_OF_CUDA_13:
        summary, cause, wanted = f"NCCL for CUDA 13 has no code for {target}", no_code, f"=={version}"
    elif library.version == BAD_ON_SM_120 and capability[0] == 12:
        summary, wanted = f"NCCL {version} is known to crash on {target}", f">{version}"
        cause = 'Collectives stop with "an illegal memory access was encountered".'
    else:
        return None
    return warned(
        summary,
        cause=f"That is the {gpu.name}. {cause}",
        fix=_install(python, search, wheel + wanted),
        fault="environment",
    )


@check("nccl")
def rtx_40(
    gpus: Gpus,
    job: Job,
    settings: NcclSettings,
    python: PythonEnv | None,
    training: Training | None,
    script: Script | None,
) -> Iterator[Finding]:
    """Older drivers claim peer-to-peer access on RTX 40 cards, where it doesn't work."""
    accelerate = (python and python.version("accelerate")) or ()
    knows = accelerate >= rtx40.ACCELERATE_KNOWS
    if not rtx40.among_several(gpus) or not uses_gpus(job, script):
        return
    if knows and job.launcher.sets_rtx40_switches:
        return
    if set(rtx40.SWITCHES) & set(settings.scripted):
        return
    through_accelerate = (training and training.uses_trainer) or (script and script.uses_accelerate)
    objects = rtx40.accelerate_objects(gpus, accelerate)
    refuses = bool(through_accelerate and objects and not all(name in job.env for name in rtx40.SWITCHES))
    hangs = rtx40.old_driver(gpus) and uses_nccl(job, script) and settings.number("NCCL_P2P_DISABLE") != 1
    if refuses or hangs:
        finding = flagged(
            f"RTX 40 cards on driver {gpus.driver} need P2P turned off",
            certain=refuses and not may_set(script, *rtx40.SWITCHES),
            cause="The Trainer and accelerate would stop with NotImplementedError unless both variables are set."
            if refuses
            else "Before driver 550.40.07 the first collective can hang with every GPU at 100%.",
            fix="  export NCCL_P2P_DISABLE=1 NCCL_IB_DISABLE=1",
            fault="environment",
        )
        yield finding if refuses else unless_rehearsed(finding)


@check("nccl")
def settings_take_effect(settings: NcclSettings, job: Job | None, script: Script | None) -> Iterator[Finding]:
    """NCCL passes over what it can't read, in silence."""
    if not uses_nccl(job, script):
        return
    switches = (name for name in settings.values if name.endswith(("_DISABLE", "_ENABLE")))
    if misread := [
        name for name in switches if re.fullmatch(r"(?i)\W*(true|yes|on)\W*|['\"]1\W*", settings.values[name])
    ]:
        yield warned(
            f"NCCL reads {misread[0]}={settings.values[misread[0]]} as 0",
            cause="It takes only a bare number, so the setting does the opposite of what it says.",
            fix="  export " + " ".join(f"{quote(name)}=1" for name in misread),
            fault="environment",
        )
    for file in dict.fromkeys(file for _, file in settings.ignored):
        names = [name for name, where in settings.ignored if where == file]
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
            cause="Before 2.30 it takes the home folder from /etc/passwd, not from $HOME, so those settings are lost.",
            fix=f"Put them in the environment:\n  set -a; . {quote(conf.unread)}; set +a",
            fault="environment",
        )


def _install(python: PythonEnv, search: NcclSearch, requirement: str) -> str:
    """The command that gives torch this NCCL wheel, or conda's package in its place."""
    if search.from_conda:
        return f"  conda install -p {quote(python.prefix)} -c conda-forge --force-reinstall nccl"
    return f"  {python.pip()} --force-reinstall --no-deps \\\n    {quote(requirement)}"
