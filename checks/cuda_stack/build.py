"""DeepSpeed compiles its ops at first use, after the model has loaded."""

from collections.abc import Iterator

from preflight.core.findings import Finding, flagged, passed
from preflight.core.plugins import check
from preflight.core.text import age, dotted, listing, quote
from preflight.facts.cuda import OpBuild
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.facts.training import Training

from .._gpus import may_set

# From each release, the CUDA 12 minors that may differ from torch's [op_builder/builder.py cuda_minor_mismatch_ok].
MINORS_OF_12 = {
    (0, 0, 0): (),
    (0, 9, 3): range(2),
    (0, 12, 1): range(4),
    (0, 14, 3): range(6),
    (0, 15, 3): range(7),
    (0, 16, 4): (*range(7), 8),
    (0, 17, 2): (*range(7), 8, 9),
}
LAST_STRICT = (0, 19, 5)  # 0.20 takes any minor, and builds its CPU ops without CUDA
WAIVER_SINCE = (0, 9, 3)
FALLS_BACK = (0, 9, 1), (0, 12, 4)  # from, and before: a mismatch gives a build without CUDA
IMPORT_RUNS_NVCC = (0, 14, 1), (0, 19, 5)  # [git_version_info.py]
STALE = 3600  # no op takes this many seconds to build


@check("cuda-stack")
def ops_can_compile(
    build: OpBuild, torch: Torch, python: PythonEnv, job: Job, training: Training, script: Script | None
) -> Iterator[Finding]:
    """DeepSpeed finds a matching nvcc, ninja and a compiler."""
    # A script of its own may hand DeepSpeed another optimizer, or mend the environment first.
    sure = (
        training.uses_trainer and not python.may_change and not may_set(script, "CUDA_", "PATH", "DS_", "CXX", "TORCH_")
    )
    problems = [*_toolkit(build, torch.cuda or (0, 0), job, sure), *_tools(build, python, sure), *_locks(build, sure)]
    yield from problems or ([passed(f"DeepSpeed has the tools to compile {listing(build.ops)}")] if build.ops else [])


def _toolkit(build: OpBuild, wanted: tuple[int, int], job: Job, sure: bool) -> Iterator[Finding]:
    version = build.deepspeed
    ops = [op for op in build.ops if version <= LAST_STRICT or not op.startswith("cpu_")]
    at_import = IMPORT_RUNS_NVCC[0] <= version < IMPORT_RUNS_NVCC[1] and not job.env.get("DS_IGNORE_CUDA_DETECTION")
    certain = sure and not FALLS_BACK[0] <= version < FALLS_BACK[1]
    fix = (
        f"Use the toolkit that is installed:\n  export CUDA_HOME={quote(build.toolkit)}"
        if build.toolkit
        else f"Point CUDA_HOME at a CUDA {dotted(wanted)} toolkit. Without root, conda has one:\n"
        f"  conda install -c nvidia cuda-toolkit={dotted(wanted)}\n  export CUDA_HOME=$CONDA_PREFIX"
    )
    if build.nvcc is None and (ops or at_import):
        where = f"There is no {build.cuda_home}/bin/nvcc" if build.cuda_home else "CUDA_HOME is not set"
        when = "as soon as it is imported" if at_import else f"when it compiles {listing(ops)}"
        yield flagged(
            f"DeepSpeed {dotted(version)} needs nvcc, and finds none",
            certain=certain,
            cause=f"{where}, so DeepSpeed would stop {when}.",
            fix=fix,
            fault="environment",
        )
    elif build.nvcc and ops and not accepts(version, build.nvcc, wanted):
        if version >= WAIVER_SINCE and job.env.get("DS_SKIP_CUDA_CHECK") == "1":
            return
        waiver = "\nOr, since the major versions agree:\n  export DS_SKIP_CUDA_CHECK=1"
        yield flagged(
            f"nvcc is {dotted(build.nvcc)}, but torch is built with CUDA {dotted(wanted)}",
            certain=certain,
            cause=f"DeepSpeed {dotted(version)} would refuse to compile {listing(ops)} after the model has loaded: "
            '"Installed CUDA version does not match the version torch was compiled with".',
            fix=fix + (waiver if build.nvcc[0] == wanted[0] and version >= WAIVER_SINCE else ""),
            fault="environment",
            data={"nvcc": dotted(build.nvcc), "torch_cuda": dotted(wanted), "ops": ops},
        )


def accepts(deepspeed: tuple[int, ...], nvcc: tuple[int, int], torch: tuple[int, int]) -> bool:
    if nvcc[0] != torch[0]:
        return False
    minors = MINORS_OF_12[max(since for since in MINORS_OF_12 if since <= deepspeed)]
    listed = nvcc[0] < 12 or (nvcc[0] == 12 and nvcc[1] in minors and torch[1] in minors)
    return nvcc == torch or listed or deepspeed > LAST_STRICT


def _tools(build: OpBuild, python: PythonEnv, sure: bool) -> Iterator[Finding]:
    for tool in build.missing if build.ops else ():
        if tool != "ninja":
            fix = "Install one, or name it in CXX:\n  sudo apt-get install g++"
        elif "ninja" in python.packages:
            fix = f"Its environment is not active:\n  export PATH={quote(python.prefix / 'bin')}:$PATH"
        else:
            fix = f"  {python.pip()} ninja"
        cause = f"DeepSpeed would fail to compile {listing(build.ops)} after the model has loaded."
        yield flagged(f"{tool} is not on PATH", certain=sure, cause=cause, fix=fix, fault="environment")


def _locks(build: OpBuild, sure: bool) -> Iterator[Finding]:
    for lock, seconds in build.locks:
        yield flagged(
            f"the build lock of {lock.parent.name} is {age(seconds)} old",
            certain=sure and seconds > STALE,
            cause='A build that is killed leaves its lock, and every rank then waits for good after "Using ... as '
            'PyTorch extensions root".',
            fix=f"Unless another job is compiling just now:\n  rm {quote(lock)}",
            fault="environment",
            transient=seconds <= STALE,
        )
