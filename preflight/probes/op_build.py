"""The ops that DeepSpeed will compile for this job, and the tools that it will find [torch/utils/cpp_extension.py]."""

import os
import re
import shutil
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.facts.cuda import OpBuild
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Deadline, Environ
from preflight.facts.training import Training
from preflight.knowledge import versions
from preflight.probes._programs import is_installed
from preflight.system.child import run_child
from preflight.system.files import BadFile, read_text

# By the config's optimizer type: its op on the GPU, and with offload [runtime/engine.py _configure_basic_optimizer].
OPTIMIZER_OPS = {
    "adam": ("fused_adam", "cpu_adam"),
    "adamw": ("fused_adam", "cpu_adam"),
    "lion": ("fused_lion", "cpu_lion"),
    "lamb": ("fused_lamb", "fused_lamb"),
    "adagrad": (None, "cpu_adagrad"),
}


@probe
def op_build(
    job: Job, gpus: Gpus, training: Training, python: PythonEnv, torch: Torch, environ: Environ, deadline: Deadline
) -> OpBuild:
    version = python.installed("deepspeed")
    if not training.deepspeed or not version or not torch.cuda or not gpus.used_by(job):
        raise NotApplicable("DeepSpeed compiles nothing for this job")
    op = _optimizer_op(training.deepspeed.config, offload=training.offload != "none")
    ops = []
    if op and op not in _prebuilt(python):
        ops.append(op)

    home = _cuda_home(job.env, environ)
    toolkit = Path(f"/usr/local/cuda-{versions.spell(torch.cuda)}")
    compiler = job.env.get("CXX", "").split() or ["c++"]
    search = job.env.get("PATH", os.defpath)
    locks = []
    if not versions.BUILD_LOCKS_ARE_ADVISORY.holds_for(torch.version):
        locks = _locks(_build_root(job.env, environ, python, torch.cuda), ops)
    return OpBuild(
        deepspeed=version.release,
        ops=tuple(ops),
        cuda_home=home,
        nvcc=_nvcc(home / "bin/nvcc", environ, deadline) if home else None,
        toolkit=toolkit if os.path.isfile(toolkit / "bin/nvcc") else None,
        missing=tuple(tool for tool in ("ninja", compiler[0]) if not shutil.which(tool, path=search)),
        locks=tuple(locks),
    )


def _optimizer_op(config: Mapping[str, Any], offload: bool) -> str | None:
    """Return the op that the job's optimizer needs."""
    optimizer = config.get("optimizer")
    if not isinstance(optimizer, Mapping):
        if offload and config.get("zero_force_ds_cpu_optimizer", True):
            return "cpu_adam"  # accelerate swaps it in for the Trainer's optimizer
        return None
    parameters = optimizer.get("params")
    if isinstance(parameters, Mapping) and parameters.get("torch_adam"):
        return None
    on_gpu, on_cpu = OPTIMIZER_OPS.get(str(optimizer.get("type")).lower(), (None, None))
    return on_cpu if offload else on_gpu


def _prebuilt(python: PythonEnv) -> list[str]:
    """Return the ops that were compiled when DeepSpeed was installed."""
    for folder in python.paths:
        try:
            text = read_text(folder / "deepspeed/git_version_info_installed.py")
        except BadFile:
            continue
        line = re.search(r"(?m)^installed_ops.*", text)
        if line is None:
            return []
        return re.findall(r"'(\w+)': (?:True|1)", line[0])
    return []


def _cuda_home(env: Mapping[str, str], environ: Environ) -> Path | None:
    named = env.get("CUDA_HOME") or env.get("CUDA_PATH")
    if named:
        return environ.path(named)
    nvcc = shutil.which("nvcc", path=env.get("PATH", os.defpath))
    if nvcc:
        return Path(nvcc).parent.parent
    if os.path.exists("/usr/local/cuda"):
        return Path("/usr/local/cuda")
    return None


def _nvcc(program: Path, environ: Environ, deadline: Deadline) -> tuple[int, int] | None:
    """Ask nvcc for its release, with the caller's variables, since a project's .deepspeed_env adds to the job's."""
    if not shutil.which(program):
        return None
    callers_own = program.parent.parent == _cuda_home(environ.variables, environ)
    if not callers_own and not is_installed(program, environ):
        raise Unavailable(f"{program} is a program of the project's, so it is not run", "export CUDA_HOME")
    output = run_child([program, "-V"], timeout=deadline.remaining() / 2, env=environ.variables).stdout
    found = re.search(r"release (\d{1,3})\.(\d{1,3})", output)
    if found is None:
        raise Unavailable(f"{program} -V names no release")
    return int(found[1]), int(found[2])


def _build_root(env: Mapping[str, str], environ: Environ, python: PythonEnv, cuda: tuple[int, int]) -> Path:
    if "TORCH_EXTENSIONS_DIR" in env:
        return environ.path(env["TORCH_EXTENSIONS_DIR"])
    cache = replace(environ, variables=env).cache_home
    return cache / "torch_extensions" / "py{}{}_cu{}{}".format(*python.python, *cuda)


def _locks(root: Path, ops: list[str]) -> list[tuple[Path, float]]:
    """Return the build locks that exist, with their ages."""
    locks = []
    for op in ops:
        lock = root / op / "lock"
        try:
            locks.append((lock, time.time() - lock.stat().st_mtime))
        except OSError:
            continue
    return locks
