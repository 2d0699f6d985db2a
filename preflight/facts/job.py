"""How the ranks start, with defaults resolved as that version of the launcher would."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from preflight.facts.batch import Allocation
from preflight.facts.command import Problem


class LauncherOption(NamedTuple):
    """The flag or variable through which a launcher takes one setting."""

    name: str  # "--nproc_per_node", or a variable such as "NPROC_PER_NODE"
    joined: bool = False  # it is usually written --flag=value, not --flag value
    switch: bool = False  # it takes no value
    prefix: str = ""  # what stands before the value, as "localhost:" does in --include localhost:0,1
    suffix: str = ""  # and after it, as the port does after an endpoint's host
    needs: tuple[str, ...] = ()  # words that this command lacks, and that must stand before the flag
    replaces: tuple[str, ...] = ()  # flags of this command that can't stay beside it
    replaces_when_one: tuple[str, ...] = ()  # and those that can't where the value is 1
    is_override: bool = False  # it stands at the end of the command, as Hydra's trainer.devices=4

    @property
    def is_variable(self) -> bool:
        return not self.name.startswith("-") and not self.is_override


VISIBLE_DEVICES = LauncherOption("CUDA_VISIBLE_DEVICES")


class Launcher(NamedTuple):
    """One launcher, as `job/launchers/descriptors.py` lists it. Ask it for a trait: its name is only for show."""

    name: str  # "torchrun", "deepspeed", "accelerate", "python", a framework's, or "unknown"
    # Its console scripts and its modules, each with the subcommand that launches, if it needs one.
    commands: Mapping[str, str] = {}
    modules: Mapping[str, str] = {}
    reader: str = ""  # "module:function", imported only for a job that is this launcher's
    package: str = ""  # what pip installs it with
    # Among running processes: its other names, the packages of its other parts, and what only it sets for a rank.
    process_names: tuple[str, ...] = ()
    process_modules: tuple[str, ...] = ()
    rank_variables: tuple[str, ...] = ()
    # By setting: nproc_per_node, nnodes, master_port, master_addr, local_addr, is_host, devices, omit_local_rank.
    options: Mapping[str, LauncherOption] = {}

    known: bool = True  # its line was read
    starts_ranks: bool = True  # as plain python doesn't
    is_framework: bool = False  # the command is a framework's own, which brings its script with it
    counts_all_nodes: bool = False  # its number of ranks is the total, not that of one node
    meets_before_ranks: bool = False  # it goes to the master itself, before any script can name another
    variables_are_known: bool = False  # it gives the ranks no variables but torch's usual ones
    sets_rtx40_switches: bool = False  # it turns NCCL's peer-to-peer off where RTX 40 cards need that
    imports_deepspeed: bool = False
    python_variable: str = ""  # the variable that names the ranks' interpreter

    def with_options(self, **options: LauncherOption) -> "Launcher":
        """This launcher, with other ways to give these settings."""
        return self._replace(options={**self.options, **options})

    def takes_flag(self, setting: str) -> bool:
        """Whether this setting is given by a flag, not by a variable or not at all."""
        return setting in self.options and not self.options[setting].is_variable


class Program(NamedTuple):
    """What each rank runs."""

    script: str | None = None  # as typed; None where it is not seen
    kind: Literal["file", "module", "executable"] = "file"
    arguments: tuple[str, ...] = ()
    injected: str | None = None  # the flag that the launcher adds: "--local-rank" or "--local_rank"


class AccelerateSettings(NamedTuple):
    """What `accelerate launch` hands to the ranks, from its flags and its file together."""

    file: Path | None = None
    distributed_type: str = "NO"  # also "MULTI_GPU", "MULTI_CPU", "FSDP", "DEEPSPEED" and others
    mixed_precision: str | None = None
    fsdp: Mapping[str, Any] = {}  # keys begin with "fsdp_"; only what was set
    deepspeed: Mapping[str, Any] = {}  # the keys of deepspeed_config; only what was set
    parallelism: Mapping[str, Any] = {}  # keys begin with "parallelism_config_"


@dataclass(frozen=True, kw_only=True)
class Job:
    """The launch. What is trained is the fact `Training`."""

    launcher: Launcher
    program: Program = field(default_factory=Program)
    after_flags: int | None = None  # how many arguments follow the launcher's own flags; None where not known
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
    allocation: Allocation | None = None  # what a scheduler's request would give it, where it is not running yet
    spawned_at: str = ""  # where the script itself starts the ranks, as in "train.py:40"
    doubt: str = ""  # why what we see here may not be what the job will meet, so that nothing here may stop it
    env: Mapping[str, str] = field(default_factory=dict, repr=False)  # as the ranks will see it
    accelerate: AccelerateSettings | None = None
    framework: str | None = None  # such as "axolotl"
    dies_of_hangup: bool = False  # torch's agent runs the ranks, and handles SIGHUP even under nohup
    sources: Mapping[str, str] = field(default_factory=dict)  # of each field, and of a $VARIABLE that a file sets

    @property
    def world_size(self) -> int | None:
        return None if self.nproc_per_node is None else self.nnodes * self.nproc_per_node

    @property
    def binds_a_fixed_port(self) -> bool:
        """True also where the port was not seen."""
        return bool(self.master_port) or self.rendezvous == "unknown" or not self.launcher.known

    @property
    def distributed(self) -> bool:
        """Whether ranks will talk to each other, as far as is known."""
        return (self.world_size or 2) > 1


class Launch(NamedTuple):
    """The outcome of reading the launcher's arguments and files."""

    job: Job | None  # None where the launcher would refuse to start
    problems: tuple[Problem, ...] = ()
    ray_address: str = ""  # of a running Ray cluster that is to place the workers
    ray_gpus: tuple[int, ...] = ()  # on each of its nodes, if they were seen
    ray_unseen: tuple[str, str] = ("", "")  # else why not, and what would settle it


class Spawn(NamedTuple):
    """The ranks that a script starts by itself. Not applicable where it is not seen to start any."""

    where: str
    ranks: int | None = None  # None where their number was not seen
    flag: str = ""  # the script's own flag or override for that number, as in "--world_size"
    gpus: int | None = None  # what torch.cuda.device_count() was taken to give


class ScriptFile(NamedTuple):
    """Whether the script that the command names is there."""

    name: str  # as typed
    folder: str  # where the job starts
    exists: bool
    usable: bool  # readable, and no bare folder
    similar: str | None = None  # a script beside it with nearly that name
