"""The ops that DeepSpeed will compile for this job, and the tools that it will find [torch/utils/cpp_extension.py]."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.core.text import dotted
from preflight.facts.cuda import OpBuild
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Deadline, Environ
from preflight.facts.training import Training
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
ADVISORY_LOCKS_SINCE = (2, 14, 0)  # the kernel drops these with their holder


@probe
def op_build(
    job: Job, gpus: Gpus, training: Training, python: PythonEnv, torch: Torch, environ: Environ, deadline: Deadline
) -> OpBuild:
    version = python.version("deepspeed")
    if not training.deepspeed or not version or not torch.cuda or not gpus.used_by(job):
        raise NotApplicable("DeepSpeed compiles nothing for this job")
    ops = sorted(set(_ops(training.deepspeed.config, training.offload != "none")) - _prebuilt(python))
    path = job.env.get("PATH", os.defpath)
    home = _cuda_home(job.env, environ)
    toolkit = Path(f"/usr/local/cuda-{dotted(torch.cuda)}")
    compiler = [*job.env.get("CXX", "").split(), "c++"][0]
    builds = _build_root(job.env, environ, python, torch.cuda)
    return OpBuild(
        deepspeed=version,
        ops=tuple(ops),
        cuda_home=home,
        nvcc=_nvcc(home / "bin/nvcc", environ, deadline) if home else None,
        toolkit=toolkit if os.path.isfile(toolkit / "bin/nvcc") else None,
        missing=tuple(tool for tool in ("ninja", compiler) if not shutil.which(tool, path=path)),
        locks=tuple(_locks(builds, ops)) if torch.release < ADVISORY_LOCKS_SINCE else (),
    )


def _ops(config: Mapping[str, Any], offload: bool) -> Iterator[str]:
    optimizer = config.get("optimizer")
    if isinstance(optimizer, Mapping):
        parameters = optimizer.get("params")
        on_gpu, on_cpu = OPTIMIZER_OPS.get(str(optimizer.get("type")).lower(), (None, None))
        op = on_cpu if offload else on_gpu
        if op and not (isinstance(parameters, Mapping) and parameters.get("torch_adam")):
            yield op
    elif offload and config.get("zero_force_ds_cpu_optimizer", True):
        yield "cpu_adam"  # accelerate swaps it in for the Trainer's optimizer


def _prebuilt(python: PythonEnv) -> set[str]:
    for folder in python.paths:
        with contextlib.suppress(BadFile):
            found = re.search(r"(?m)^installed_ops.*", read_text(folder / "deepspeed/git_version_info_installed.py"))
            return set(re.findall(r"'(\w+)': (?:True|1)", found[0])) if found else set()
    return set()


def _cuda_home(env: Mapping[str, str], environ: Environ) -> Path | None:
    if named := env.get("CUDA_HOME") or env.get("CUDA_PATH"):
        return environ.path(named)
    if nvcc := shutil.which("nvcc", path=env.get("PATH", os.defpath)):
        return Path(nvcc).parent.parent
    return Path("/usr/local/cuda") if os.path.exists("/usr/local/cuda") else None


def _nvcc(program: Path, environ: Environ, deadline: Deadline) -> tuple[int, int] | None:
    """Its release. It runs with the caller's variables, since a project's .deepspeed_env adds to the job's."""
    if not shutil.which(program):
        return None
    callers_own = program.parent.parent == _cuda_home(environ.variables, environ)
    if not callers_own and not is_installed(program, environ):
        raise Unavailable(f"{program} is a program of the project's, so it is not run", "export CUDA_HOME")
    output = run_child([program, "-V"], timeout=deadline.remaining() / 2, env=environ.variables).stdout
    if not (found := re.search(r"release (\d{1,3})\.(\d{1,3})", output)):
        raise Unavailable(f"{program} -V names no release")
    return int(found[1]), int(found[2])


def _build_root(env: Mapping[str, str], environ: Environ, python: PythonEnv, cuda: tuple[int, int]) -> Path:
    if "TORCH_EXTENSIONS_DIR" in env:
        return environ.path(env["TORCH_EXTENSIONS_DIR"])
    cache = replace(environ, variables=env).cache_home
    return cache / "torch_extensions" / "py{}{}_cu{}{}".format(*python.python, *cuda)


def _locks(root: Path, ops: list[str]) -> Iterator[tuple[Path, float]]:
    for op in ops:
        with contextlib.suppress(OSError):
            yield root / op / "lock", time.time() - (root / op / "lock").stat().st_mtime
