"""How the ranks start, with defaults resolved as that version of the launcher would."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from preflight.facts.command import Problem


@dataclass(frozen=True, kw_only=True)
class Launcher:
    """A launcher's name, and its words for a change."""

    name: str  # "torchrun", "deepspeed", "accelerate", "python", a framework's, or "unknown"
    ranks: str = "--nproc-per-node {}"  # a template for the number of ranks on this node
    port: str = "--master-port {}"
    devices: str = "CUDA_VISIBLE_DEVICES={} ..."

    def with_ranks(self, ranks: int) -> str:
        return self.ranks.format(ranks)

    def with_port(self, port: int | str) -> str:
        return self.port.format(port)

    def with_devices(self, indices: str) -> str:
        return self.devices.format(indices)


@dataclass(frozen=True, kw_only=True)
class Program:
    """What each rank runs."""

    script: str | None = None  # as typed; None where it is not seen
    kind: Literal["file", "module", "executable"] = "file"
    arguments: tuple[str, ...] = ()
    injected: str | None = None  # the flag that the launcher adds: "--local-rank" or "--local_rank"


@dataclass(frozen=True, kw_only=True)
class AccelerateSettings:
    """What `accelerate launch` hands to the ranks, from its flags and its file together."""

    file: Path | None = None
    distributed_type: str = "NO"  # also "MULTI_GPU", "MULTI_CPU", "FSDP", "DEEPSPEED" and others
    mixed_precision: str | None = None
    fsdp: Mapping[str, Any] = field(default_factory=dict)  # keys begin with "fsdp_"; only what was set
    deepspeed: Mapping[str, Any] = field(default_factory=dict)  # the keys of deepspeed_config; only what was set
    parallelism: Mapping[str, Any] = field(default_factory=dict)  # keys begin with "parallelism_config_"


@dataclass(frozen=True, kw_only=True)
class Job:
    """The launch. What is trained is the fact `Training`."""

    launcher: Launcher
    program: Program = Program()
    nnodes: int = 1  # the most, for an elastic range
    min_nodes: int = 1
    nproc_per_node: int | None = 1  # None where it depends on GPUs that were not seen, or on an unknown launcher
    node_rank: int | None = 0  # None where the rendezvous assigns it
    hosts: tuple[str, ...] = ()  # from a hostfile
    fans_out: bool = False  # this node's launcher starts the other nodes' too, so they run no wrapper
    programs: tuple[str, ...] = ()  # what the launcher runs to reach the other nodes, such as ssh and pdsh
    master_addr: str | None = None
    master_port: int | None = None  # None where the launcher picks a free one, or has none
    rendezvous: Literal["static", "c10d", "none", "unknown"] = "static"
    rendezvous_id: str = "none"
    rendezvous_timeout: float = 900  # how long the launcher waits for the other nodes
    is_host: bool | None = None  # c10d's is_host, where it is forced
    local_addr: str | None = None  # torchrun's --local-addr
    if_port_taken: Literal["fatal", "joins", "moves", "unknown"] = "fatal"
    on_cpu: bool = False  # no GPU is used: ranks talk through gloo
    accelerator: str | None = None  # what it trains on, where we can't read that: "AMD GPUs", "Ascend NPUs"...
    devices_note: str = ""  # where the launcher overrules CUDA_VISIBLE_DEVICES, how, and what to type instead
    per_task: bool = False  # srun or mpirun starts the ranks, and this is one of them: it may see only its own GPU
    spawned_at: str = ""  # where the script itself starts the ranks, as in "train.py:40"
    doubt: str = ""  # why what we see here may not be what the job will meet, so that nothing here may stop it
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # as the ranks will see it
    accelerate: AccelerateSettings | None = None
    framework: str | None = None  # such as "axolotl"
    inner_launcher: str | None = None  # what a framework's command starts the ranks with, such as "torchrun"
    dies_of_hangup: bool = False  # torch's agent runs the ranks, and handles SIGHUP even under nohup
    sources: Mapping[str, str] = field(default_factory=dict)  # of each field, and of a $VARIABLE that a file sets

    @property
    def started_by(self) -> str:
        """The launcher whose rules hold, also behind a framework's command."""
        return self.inner_launcher or self.launcher.name

    @property
    def world_size(self) -> int | None:
        return None if self.nproc_per_node is None else self.nnodes * self.nproc_per_node

    @property
    def binds_a_fixed_port(self) -> bool:
        """True also where the port was not seen."""
        return bool(self.master_port) or self.rendezvous == "unknown" or self.launcher.name == "unknown"

    @property
    def distributed(self) -> bool:
        """Whether ranks will talk to each other, as far as is known."""
        return (self.world_size or 2) > 1


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The outcome of reading the launcher's arguments and files."""

    job: Job | None  # None where the launcher would refuse to start
    problems: tuple[Problem, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Spawn:
    """The ranks that a script starts by itself. Not applicable where it is not seen to start any."""

    where: str
    ranks: int | None = None  # None where their number was not seen
    spelling: str = ""  # the script's own flag for that number, as in "--world_size {}"
    gpus: int | None = None  # what torch.cuda.device_count() was taken to give


@dataclass(frozen=True, kw_only=True)
class ScriptFile:
    """Whether the script that the command names is there."""

    name: str  # as typed
    folder: str  # where the job starts
    exists: bool
    usable: bool  # readable, and no bare folder
    similar: str | None = None  # a script beside it with nearly that name
