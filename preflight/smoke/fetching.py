"""Fetches a model's config and tokenizer before a smoke run, into a folder of ours. Never its weights."""

import os
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.core.text import closest, quote
from preflight.facts.smoke import Repository
from preflight.knowledge import versions
from preflight.model.settings import is_hub_id
from preflight.smoke.launch import SmokeSubject
from preflight.system.child import run_child

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "*.py")
LEFT_OUT = ("*/*/*", "*.index.json", "onnx/*", "original/*")
BUILDERS = ("json", "csv", "parquet", "text", "arrow", "imagefolder", "audiofolder", "webdataset")
PROGRAM = f"""
import sys
from huggingface_hub import snapshot_download
name, revision, cache = sys.argv[1:]
snapshot_download(name, revision=revision, cache_dir=cache, allow_patterns={SMALL_FILES}, ignore_patterns={LEFT_OUT})
"""


def fetch(model: Repository, subject: SmokeSubject, cache: Path, timeout: float) -> bool:
    """Have the job's own huggingface_hub fetch them, with the user's token and proxy. Returns whether it did."""
    if subject.python is None:
        return False
    cache.mkdir(exist_ok=True)
    keep_to_our_folder = {"HF_XET_CACHE": str(cache.with_name("xet")), "PYTHONDONTWRITEBYTECODE": "1"}
    env = {**subject.environ.variables, **keep_to_our_folder}
    env.pop("PYTHONPATH", None)  # none of the user's code runs outside the sandbox
    argv = [str(subject.python.executable), "-c", PROGRAM, model.name, model.revision or "main", str(cache)]
    try:
        return run_child(argv, timeout=timeout, env=env, cwd=cache).returncode == 0
    except Unavailable:
        return False


def is_on_the_hub(wanted: Repository, folder: Path) -> bool:
    """Whether a name that was not found may be a repository's, and is no mistyped path."""
    if not is_hub_id(wanted.name) or wanted.name in BUILDERS or wanted.in_a_folder:
        return False
    if "/" in wanted.name:
        return True
    folders = [entry.name for entry in os.scandir(folder) if entry.is_dir()]
    return closest(wanted.name, folders, cutoff=0.75) is None


def command_that_fetches(wanted: Repository, subject: SmokeSubject) -> str:
    """Write the line with which a user puts it in the cache."""
    python = subject.python
    if wanted.kind == "data":
        arguments = ", ".join(f'"{each}"' for each in (wanted.name, wanted.subset) if each)
        program = f"import datasets; datasets.load_dataset({arguments})"
        return f"{quote(python.executable if python else 'python')} -c {quote(program)}"
    tool = "hf" if versions.HUB_COMMAND_IS_HF.holds_for(python) else "huggingface-cli"
    return f"{tool} download {quote(wanted.name)}"
