"""The data files that the job's arguments name."""

import glob
import os
from pathlib import Path

from preflight.core.plugins import probe
from preflight.facts.disk import DataFiles
from preflight.facts.job import Job
from preflight.facts.model import Damage
from preflight.facts.request import Environ
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job.vocabulary import DATA_SUFFIXES
from preflight.model.headers import LFS_POINTER, absence

OPTIONAL = ("eval", "valid", "test")  # such files may be opened only when asked for
# A script that imports one of these may fetch or unpack its data before it reads it.
FETCHERS = {"boto3", "s3fs", "gcsfs", "gdown", "wget", "kagglehub", "requests", "urllib", "tarfile", "zipfile"}
PARQUET_END = (b"PAR1", b"PARE")


@probe
def data_files(training: Training, job: Job, environ: Environ, script: Script | None) -> DataFiles:
    """Look at each data file. A fault is `damage` only where the job surely opens that file."""
    changes_folder = bool(script and script.changes_folder)
    opened = training.certain("data_files") and not changes_folder
    optional = [value for name, value in training.arguments.items() if name.startswith(OPTIONAL)]
    may_fetch = bool(script and script.imports & FETCHERS)
    found, damage, doubtful, elsewhere = [], [], [], []
    made = script.inputs.data.made if script else ()
    for name in training.data_files:
        if name in made or (script and os.path.basename(name) in script.written_files):
            continue
        path = environ.path(name)
        if os.path.exists(path):
            fault = _fault_of(path)
        elif "://" in name or _matches(name, environ) or _lies_nearby(name, training, job, environ):
            continue
        elif name.endswith(DATA_SUFFIXES) or name.startswith(("/", "./", "../")):
            fault = absence(path)
        else:
            continue  # a dataset's name
        if not fault:
            found.append(name)
        elif changes_folder and fault.kind == "absent" and not os.path.isabs(name):
            elsewhere.append(name)
        elif may_fetch and fault.kind == "absent":
            doubtful.append(fault)
        elif opened and name.endswith(DATA_SUFFIXES) and name not in optional:
            damage.append(fault)
        else:
            doubtful.append(fault)
    return DataFiles(tuple(found), tuple(damage), tuple(doubtful), tuple(elsewhere))


def _matches(name: str, environ: Environ) -> bool:
    """Whether the script could take it for a pattern, a prefix, a list or a path under ~."""
    first = environ.expand_user(name.split(",")[0])
    pattern = first if first.endswith(DATA_SUFFIXES) else f"{first}*"
    return "{" in name or any(glob.iglob(pattern, root_dir=environ.cwd, recursive=True))


def _lies_nearby(name: str, training: Training, job: Job, environ: Environ) -> bool:
    """Whether the script could put a folder before it: its own, data/, or that of another argument."""
    script = environ.path(job.program.script or "").parent
    named = (environ.path(value) for value in training.arguments.values() if isinstance(value, str))
    return any(os.path.exists(folder / name) for folder in (script, script / "data", environ.path("data"), *named))


def _fault_of(path: Path) -> Damage | None:
    """What a file's first and last bytes show to be wrong with it."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            start = file.read(len(LFS_POINTER))
            file.seek(max(file.seek(0, os.SEEK_END) - 4, 0))
            end = file.read(4)
    except PermissionError:
        return Damage("forbidden", path, "can't be read: permission denied")
    if start == LFS_POINTER:
        return Damage("lfs", path, "is a Git LFS pointer")
    if not start:
        return Damage("truncated", path, "is empty")
    if start.startswith(b"PAR1") and end not in PARQUET_END:
        return Damage("truncated", path, "is cut short")
    return None
