"""The commands that install a package into the job's Python."""

from preflight.core.text import quote
from preflight.facts.nccl import NcclSearch
from preflight.facts.python import PythonEnv, Torch


def pip_install(python: PythonEnv, *requirements: str) -> str:
    argv = [quote(requirement) for requirement in requirements]
    if any(requirement.startswith("flash-attn") for requirement in requirements):
        argv.append("--no-build-isolation")  # its build imports torch
    return f"{python.pip()} {' '.join(argv)}"


def nccl_wheel(torch: Torch) -> str:
    """Return the name of the NCCL wheel for torch's CUDA."""
    major = torch.cuda[0] if torch.cuda else 12
    return f"nvidia-nccl-cu{major}"


def nccl_install(python: PythonEnv, search: NcclSearch, requirement: str) -> str:
    """Return the command that gives torch this NCCL wheel, or conda's package in its place."""
    if search.from_conda:
        return f"conda install -p {quote(python.prefix)} -c conda-forge --force-reinstall nccl"
    return f"{python.pip()} --force-reinstall --no-deps \\\n    {quote(requirement)}"
