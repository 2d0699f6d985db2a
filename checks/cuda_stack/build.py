"""cuda-stack: DeepSpeed compiles its ops at first use, after the model has loaded."""

from collections.abc import Iterator

from preflight.core.edits import AnyEdit, Variable
from preflight.core.findings import Finding, flagged, passed
from preflight.core.plugins import check
from preflight.core.text import age, listing, quote
from preflight.facts.cuda import OpBuild
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.knowledge import versions
from preflight.knowledge.versions import spell

from .._gpus import may_set

STALE = 3600  # no op takes this many seconds to build


@check("cuda-stack")
def ops_can_compile(
    build: OpBuild, torch: Torch, python: PythonEnv, job: Job, training: Training, script: Script | None
) -> Iterator[Finding]:
    """DeepSpeed finds a matching nvcc, ninja and a compiler."""
    # A script of its own may hand DeepSpeed another optimizer, or mend the environment first.
    may_mend = may_set(script, "CUDA_", "PATH", "DS_", "CXX", "TORCH_")
    sure = training.uses_trainer and not python.may_change and not may_mend
    problems: list[Finding] = []
    if torch.cuda:
        problems += _toolkit(build, torch.cuda, job, sure)
    if build.ops:
        problems += _tools(build, python, sure)
    problems += _locks(build, sure)
    yield from problems
    if build.ops and not problems:
        yield passed(f"DeepSpeed has the tools to compile {listing(build.ops)}")


def _toolkit(build: OpBuild, wanted: tuple[int, int], job: Job, sure: bool) -> Iterator[Finding]:
    version = build.deepspeed
    ops = list(build.ops)
    if versions.DEEPSPEED_TAKES_ANY_CUDA_MINOR.holds_for(version):
        ops = [op for op in ops if not op.startswith("cpu_")]
    certain = sure and not _builds_without_cuda(version)
    fix = _use_toolkit(build, wanted)

    if build.nvcc is None:
        at_import = _import_runs_nvcc(version) and not job.env.get("DS_IGNORE_CUDA_DETECTION")
        if not ops and not at_import:
            return
        where = f"There is no {build.cuda_home}/bin/nvcc" if build.cuda_home else "CUDA_HOME is not set"
        when = "as soon as it is imported" if at_import else f"when it compiles {listing(ops)}"
        yield flagged(
            f"DeepSpeed {spell(version)} needs nvcc, and finds none",
            certain=certain,
            cause=f"{where}, so DeepSpeed would stop {when}.",
            fix=fix,
            fault="environment",
        )
    elif ops and not accepts(version, build.nvcc, wanted):
        can_skip = versions.DEEPSPEED_CAN_SKIP_CUDA_CHECK.holds_for(version)
        if can_skip and job.env.get("DS_SKIP_CUDA_CHECK") == "1":
            return
        if can_skip and build.nvcc[0] == wanted[0]:
            fix += ["Or, since the major versions agree:", Variable("DS_SKIP_CUDA_CHECK", 1)]
        yield flagged(
            f"nvcc is {spell(build.nvcc)}, but torch is built with CUDA {spell(wanted)}",
            certain=certain,
            cause=f"DeepSpeed {spell(version)} would refuse to compile {listing(ops)} after the model has loaded: "
            '"Installed CUDA version does not match the version torch was compiled with".',
            fix=fix,
            fault="environment",
            data={"nvcc": spell(build.nvcc), "torch_cuda": spell(wanted), "ops": ops},
        )


def accepts(deepspeed: versions.Stored, nvcc: tuple[int, int], torch: tuple[int, int]) -> bool:
    """Say whether this DeepSpeed compiles with an nvcc of one CUDA for a torch of another."""
    major = nvcc[0]
    if major != torch[0]:
        return False
    if nvcc == torch or major < 12 or versions.DEEPSPEED_TAKES_ANY_CUDA_MINOR.holds_for(deepspeed):
        return True
    minors = versions.latest_value(versions.DEEPSPEED_CUDA_12_MINORS, deepspeed, default=())
    return major == 12 and nvcc[1] in minors and torch[1] in minors


def _builds_without_cuda(deepspeed: versions.Stored) -> bool:
    """Say whether a toolkit that doesn't match only leaves CUDA out of the build."""
    if versions.DEEPSPEED_INSISTS_ON_CUDA.holds_for(deepspeed):
        return False
    return versions.DEEPSPEED_BUILDS_WITHOUT_CUDA.holds_for(deepspeed)


def _import_runs_nvcc(deepspeed: versions.Stored) -> bool:
    if versions.DEEPSPEED_IMPORT_NEEDS_NO_NVCC.holds_for(deepspeed):
        return False
    return versions.DEEPSPEED_IMPORT_RUNS_NVCC.holds_for(deepspeed)


def _use_toolkit(build: OpBuild, wanted: tuple[int, int]) -> list[str | AnyEdit]:
    if build.toolkit:
        return ["Use the toolkit that is installed:", Variable("CUDA_HOME", str(build.toolkit))]
    return [
        f"Point CUDA_HOME at a CUDA {spell(wanted)} toolkit. Without root, conda has one:",
        f"  conda install -c nvidia cuda-toolkit={spell(wanted)}",
        "  export CUDA_HOME=$CONDA_PREFIX",
    ]


def _tools(build: OpBuild, python: PythonEnv, sure: bool) -> Iterator[Finding]:
    for tool in build.missing:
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
