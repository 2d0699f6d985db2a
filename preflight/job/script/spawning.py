"""Where a script that plain Python runs starts ranks of its own, and how many."""

import re
from typing import Any

from preflight.facts.job import Spawn
from preflight.job import vocabulary
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.lightning import LIGHTNING
from preflight.job.script.modules import FAMILIAR
from preflight.job.script.values import MORE, FlagNumber, fold_constant, options
from preflight.knowledge import versions

# Calls that start ranks whose number on this node is not read, by library.
OTHER_STARTERS = {
    "torch": ("elastic_launch", "launch_agent"),
    "ray": ("TorchTrainer", "remote"),
    "torch_xla": ("spawn", "launch"),
    "submitit": ("submit",),
    "ignite": ("Parallel", "spawn"),
    "detectron2": ("launch",),
    "pyspark": ("TorchDistributor",),
}
LAUNCH_COMMAND = re.compile(r"(^|[\s/])(torchrun|deepspeed|mpirun|accelerate launch|torch\.distributed\.\w+)(\s|$)")
GROUP_MAKERS = ("init_process_group", "init_distributed", "init_device_mesh", "Accelerator")


def find_spawn(evidence: ScriptEvidence) -> Spawn | None:
    """The ranks that the script starts. None where it is not seen to start other ranks."""
    starts = [(call, _ranks(evidence, call)) for call in evidence.calls if _starts_ranks(evidence, call)]
    if not starts:
        made_elsewhere = evidence.named("instantiate", "LightningCLI")
        if made_elsewhere and evidence.reader.libraries.keys() & LIGHTNING:
            return Spawn(where=made_elsewhere[0].where)
        return None
    call, ranks = starts[0]
    agreed = all(other == ranks for _, other in starts)
    surely_started = any(start.reach.certain for start, _ in starts)
    if not agreed or not surely_started or not vocabulary.positive(ranks):
        return Spawn(where=call.where)
    if ranks == 1:
        return None
    return Spawn(where=call.where, ranks=int(ranks), flag=_flag_of(ranks))


def _flag_of(number: int) -> str:
    """The script's flag or override that a number comes from; empty if there is none."""
    if not isinstance(number, FlagNumber) or number.origin.spelling is None:
        return ""
    spelling = number.origin.spelling
    return spelling.name if spelling.form in ("flag", "override") else ""


def _starts_ranks(evidence: ScriptEvidence, call: LibraryCall) -> bool:
    if call in evidence.reader.workers:
        return _may_be_ranks(evidence, call)
    if call.library in LIGHTNING:
        return call.name in ("Trainer", "Fabric")
    if call.target.name.startswith(("os.system", "os.exec", "subprocess.")):
        return bool(
            LAUNCH_COMMAND.search(" ".join(word for word in call.possible_arguments() if isinstance(word, str)))
        )
    return call.target.name == "torch.distributed.run.main" or call.name in OTHER_STARTERS.get(call.library, ())


def _may_be_ranks(evidence: ScriptEvidence, start: LibraryCall) -> bool:
    """Whether the new processes may be ranks. Those that prepare data or upload make no process group."""
    inside = evidence.reader.workers[start]
    if start.name == "notebook_launcher" or _makes_group(evidence, start):
        return True
    return start.name != "Process" and any(call.library not in FAMILIAR for call in inside)


def _makes_group(evidence: ScriptEvidence, start: LibraryCall) -> bool:
    return any(call.name in GROUP_MAKERS or call in evidence.trainers for call in evidence.reader.workers[start])


def _ranks(evidence: ScriptEvidence, call: LibraryCall) -> Any:
    """The number of ranks that a call starts; anything but an int where that is not known."""
    if call.library in LIGHTNING:
        return _lightning_ranks(evidence, call)
    if call.name == "notebook_launcher":
        return call.get("num_processes", 2) if call.get("num_nodes", default=1) == 1 else None
    if call not in evidence.reader.workers or call.name == "Process" or not _makes_group(evidence, call):
        return None
    ranks = call.get("nprocs", 2, 1)
    in_environment = fold_constant(int, evidence.reader.environ["WORLD_SIZE"])
    groups = [each for each in evidence.reader.workers[call] if each.name == "init_process_group"]
    worlds = [group.get("world_size", 3, in_environment) for group in groups] or [in_environment]
    return ranks if all(world == ranks for world in worlds) else None  # else other nodes may hold more of them


def _lightning_ranks(evidence: ScriptEvidence, call: LibraryCall) -> Any:
    if MORE in call.keywords or call.args or call.get("num_nodes", default=1) != 1:
        return None
    devices = call.get(("devices", "gpus"), default="auto")
    if devices in (1, "1"):
        return 1
    if any(kind not in ("auto", "gpu", "cuda") for kind in options(call.get("accelerator", default="auto"))):
        return None
    if isinstance(devices, str) and devices.strip().isdecimal():
        return int(devices)
    if isinstance(devices, list) and devices == list(range(len(devices))):
        return len(devices)
    version = evidence.reader.modules.version(call.library.replace("_", "-"))
    takes_all = devices in (-1, "-1") or (
        devices == "auto" and versions.LIGHTNING_TAKES_ALL_DEVICES.surely_holds_for(version)
    )
    if takes_all:
        return evidence.reader.device_count()
    return devices  # a list picks certain GPUs, which need not be the first ones
