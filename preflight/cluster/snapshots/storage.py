"""A node's facts as JSON. The schema is docs/schemas/snapshot.json."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from preflight.cluster.codec import OtherRelease, Undecodable, decode, encode
from preflight.core.plugins import NotApplicable, Unavailable
from preflight.core.redaction import is_secret, redact_all, secrets_in
from preflight.core.text import MiB
from preflight.engine import Engine
from preflight.facts.cuda import CudaDriver, TorchKernels
from preflight.facts.gpus import Driver, Xids
from preflight.facts.host import Host, HostMemory
from preflight.facts.nccl import NcclConf, NcclSearch
from preflight.facts.network import Interfaces, OwnName
from preflight.facts.node import Cpus, Limits, Rdma, SharedMemory
from preflight.facts.packages import Requirements
from preflight.facts.processes import GpuHolders, Processes
from preflight.facts.python import Package, PythonEnv, Torch
from preflight.system.files import BadFile, read_bytes
from preflight.version import VERSION

Fact = TypeVar("Fact")
KIND = "preflight-snapshot"
SCHEMA = 1  # the number rises only if a field changes its meaning
LIMIT = 16 * MiB
STEERING = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUDA_", "PYTORCH_", "OMP_NUM_THREADS")  # the only variables kept

# These names, and those of the facts' fields, are the stored format.
FACTS: dict[str, type] = {
    "host": Host,
    "memory": HostMemory,
    "shm": SharedMemory,
    "cpus": Cpus,
    "limits": Limits,
    "driver": Driver,
    "libcuda": CudaDriver,
    "xids": Xids,
    "gpu_holders": GpuHolders,
    "processes": Processes,
    "interfaces": Interfaces,
    "own_name": OwnName,
    "rdma": Rdma,
    "nccl_conf": NcclConf,
    "torch": Torch,
    "torch_kernels": TorchKernels,
    "nccl": NcclSearch,
    "python": PythonEnv,
    "requirements": Requirements,
}


@dataclass(frozen=True)
class Gap:
    """Why a fact is absent."""

    reason: str
    applies: bool = True  # else the fact has no meaning on that node


@dataclass(frozen=True, kw_only=True)
class SnapshotFile:
    """The file, with its facts still as JSON data."""

    kind: str = KIND
    schema: int
    version: str = ""  # of the preflight that wrote it
    taken: str = ""  # as in "2026-01-31T09:00:00Z"
    variables: Mapping[str, str] = field(default_factory=dict)
    facts: Mapping[str, Any]
    gaps: Mapping[str, Gap] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    stored: SnapshotFile
    facts: Mapping[type, object]  # each fact, or its `Unavailable`

    def known(self, fact: type[Fact]) -> Fact | None:
        value = self.facts.get(fact)
        if isinstance(value, fact):
            return value
        return None


def take(engine: Engine, env: Mapping[str, str]) -> Any:
    """Read this node, and return its snapshot as JSON data."""
    engine.gather(*FACTS.values())
    facts = {}
    gaps = {}
    for name, fact in FACTS.items():
        try:
            facts[name] = _without_paths(engine.get(fact))
        except Unavailable as gap:
            gaps[name] = Gap(gap.reason, applies=not isinstance(gap, NotApplicable))
    stored = SnapshotFile(
        schema=SCHEMA,
        version=VERSION,
        taken=f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}",
        variables={name: env[name] for name in sorted(env) if name.startswith(STEERING) and not is_secret(name)},
        facts=facts,
        gaps=gaps,
    )
    conf = engine.known(NcclConf) or NcclConf()
    secrets = secrets_in(env) | secrets_in({name: value for name, value, _ in conf.entries})
    return redact_all(encode(stored), secrets)


def _without_paths(fact: object) -> object:
    """Drop where each package's metadata lies. It would be most of the file, and leads nowhere on another machine."""
    if isinstance(fact, PythonEnv):
        return replace(fact, packages={name: Package(each.version) for name, each in sorted(fact.packages.items())})
    return fact


def load(path: Path, last: Snapshot | None = None) -> Snapshot:
    """Open a snapshot. Raises `BadFile`, or `Unavailable` for a file that is left unread."""
    return restore(_read(path), last)


def restore(data: object, last: Snapshot | None = None) -> Snapshot:
    """Undo `take`. Raises `BadFile`. Like nodes share most facts, so those of `last` are used again."""
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise BadFile("is not a snapshot; `preflight snapshot` writes one")
    schema = data.get("schema")
    if isinstance(schema, int) and schema > SCHEMA:
        raise BadFile(f"has schema {schema}, and this preflight reads up to {SCHEMA}; upgrade it")
    try:
        stored = decode(SnapshotFile, data, "snapshot")
        facts = {fact: _restore_fact(stored, name, fact, last) for name, fact in FACTS.items()}
    except Undecodable as error:
        raise BadFile(f"is damaged: {error}") from None
    return Snapshot(stored=stored, facts=facts)


def _read(path: Path) -> object:
    try:
        return json.loads(read_bytes(path, LIMIT))
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise BadFile("is empty") from None
        raise BadFile(f"is not valid JSON: {error.msg}, line {error.lineno}") from None
    except (RecursionError, ValueError):
        return None


def _restore_fact(stored: SnapshotFile, name: str, fact: type, last: Snapshot | None) -> object:
    """Return one fact, or the `Unavailable` that stands for it."""
    again = "take a new snapshot"
    gap = stored.gaps.get(name)
    if gap and gap.applies:
        return Unavailable(gap.reason)
    if gap:
        return NotApplicable(gap.reason)
    if name not in stored.facts:
        return Unavailable(f"the snapshot has no {name}", again)
    if last and last.known(fact) and last.stored.facts[name] == stored.facts[name]:
        return last.facts[fact]
    try:
        return decode(fact, stored.facts[name], name)
    except OtherRelease as error:
        return Unavailable(f"the snapshot's {error}", again)
