"""Reads a checkpoint as the Trainer would pick from it [transformers 4.46 to 5.27: trainer.py]. No pickle is opened."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.facts.inputs import Checkpoint, Checkpoints, Resume
from preflight.facts.model import Damage
from preflight.facts.request import Environ
from preflight.model.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder
from preflight.model.headers import Damaged, absence, read_shard
from preflight.model.weights import ENTRY_FILES
from preflight.system.files import read_if_possible

STATE = "trainer_state.json"
MOST_OTHERS = 5  # that are read for one to offer
MOST_SHARDS = 64  # of ZeRO's, whose ends are read
STATE_TAIL = 64


def read_checkpoints(resume: Resume, output_dir: str | None, environ: Environ) -> Checkpoints:
    """Read the checkpoint that the job would take, and the newest ones near it."""
    path = environ.path(resume.path)
    if resume.newest:
        nearby = _numbered(path)
        if not nearby:
            return Checkpoints(None)
        path = nearby[0]
    else:
        nearby = _numbered(path) or _numbered(path.parent)
        if not nearby and output_dir:
            nearby = _numbered(environ.path(output_dir))
    others = [each for each in nearby if each != path][:MOST_OTHERS]
    return Checkpoints(read_checkpoint(path), tuple(map(read_checkpoint, others)))


def read_checkpoint(path: Path) -> Checkpoint:
    """Say what one folder holds, and what of that is damaged."""
    if not os.path.exists(path):
        return Checkpoint(path, (absence(path),))
    if not os.path.isdir(path):
        return Checkpoint(path, (Damage("corrupt", path, "is a file, not a checkpoint's folder"),))
    folder = Folder(path)
    if folder.unread:
        return Checkpoint(path, (Damage("forbidden", path, "can't be listed"),))
    names = folder.names
    weights, weight_damage = _plain_weights(folder)
    optimizers = [name for name in sorted(names) if re.fullmatch(r"optimizer(\.pt|\.bin|_0)", name)]
    has_optimizer = bool(optimizers) and "scheduler.pt" in names  # the Trainer loads both or neither
    plain = [name for name in names if name == "pytorch_model_fsdp.bin"]
    if has_optimizer:
        plain += [name for name in optimizers if "." in name]
    small = [name for name in sorted(names) if re.fullmatch(r"scheduler\.pt|rng_state(_0)?\.pth", name)]
    hidden_size = Folder(path).json("config.json").get("hidden_size")
    adapter = Folder(path).json(ADAPTER_CONFIG)
    lora_rank = adapter.get("r") if adapter.get("peft_type", "LORA") == "LORA" else None  # OFT's r means another thing
    checkpoint = Checkpoint(
        path,
        damage=(*_state_damage(path / STATE), *_damage_of(path, small)),
        weights=weights,
        plain_damage=(*weight_damage, *_damage_of(path, plain), *_sharded_damage(path)),
        has_optimizer=has_optimizer,
        fsdp=_fsdp_form(names),
        hidden_size=hidden_size if isinstance(hidden_size, int) else None,
        lora_rank=lora_rank if isinstance(lora_rank, int) else None,
    )
    if any(name.startswith("global_step") for name in names):
        return _with_deepspeed(checkpoint)
    return checkpoint


def _numbered(folder: Path) -> list[Path]:
    """List the checkpoints in a folder, the newest first."""
    names = [name for name in _names(folder) if re.fullmatch(r"checkpoint-[0-9]{1,18}", name)]
    names.sort(key=lambda name: int(name.partition("-")[2]), reverse=True)
    return [folder / name for name in names if os.path.isdir(folder / name)]


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def _state_damage(path: Path) -> list[Damage]:
    """Look at the end of trainer_state.json, which holds the whole log."""
    if not os.path.isfile(path):
        return [Damage("missing", path, "is missing")]
    try:
        with open(path, "rb") as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(max(length - STATE_TAIL, 0))
            end = file.read(STATE_TAIL).rstrip()
    except OSError:
        return [Damage("forbidden", path, "can't be read")]
    closes_an_entry = end.endswith(b" }") and b"\n" in end and not end.rpartition(b"\n")[2].strip(b" }")
    if not end.endswith(b"}") or closes_an_entry:
        return [Damage("truncated", path, "is cut short" if length else "is empty")]
    return []


def _plain_weights(folder: Folder) -> tuple[str, tuple[Damage, ...]]:
    """Say whether a model or an adapter is there, and what is wrong with its files."""
    has_shards = any(name.startswith(("model-0", "pytorch_model-0")) for name in folder.names)
    if has_shards or not folder.names.isdisjoint(ENTRY_FILES):
        damage = folder.files(folder.path.name).damage
        return "model", tuple(each for each in damage if re.match(r"(pytorch_)?model[-.]", each.path.name))
    for name in ADAPTER_WEIGHTS:
        if name in folder.names:
            return "adapter", tuple(_damage_of(folder.path, [name]))
    in_subfolder = any(os.path.isfile(folder.path / sub / name) for sub in folder.names for name in ADAPTER_WEIGHTS)
    return "adapter" if in_subfolder else "", ()


def _fsdp_form(names: set[str]) -> str:
    if "pytorch_model_fsdp.bin" in names:
        return "full"
    if any(name.startswith("pytorch_model_fsdp") for name in names):
        return "sharded"
    return ""


def _sharded_damage(path: Path) -> list[Damage]:
    """torch.distributed.checkpoint writes .metadata last, once every rank has written its part."""
    damage = []
    for part in ("pytorch_model_fsdp_0", "optimizer_0"):
        names = _names(path / part)
        if any(name.endswith(".distcp") for name in names) and ".metadata" not in names:
            damage.append(Damage("missing", path / part / ".metadata", "is missing"))
    return damage


def _with_deepspeed(checkpoint: Checkpoint) -> Checkpoint:
    """Add what DeepSpeed wrote, in the folder that the file `latest` names."""
    checkpoint = checkpoint._replace(deepspeed=True)
    tag = read_if_possible(checkpoint.path / "latest").strip()
    folder = checkpoint.path / tag
    if not tag or not os.path.isdir(folder):
        lacking = folder if tag else checkpoint.path / "latest"
        return checkpoint._replace(deepspeed_damage=(Damage("missing", lacking, "is missing"),))
    names = [name for name in _names(folder) if name.endswith("_states.pt")]
    matches = (re.search(r"zero_pp_rank_(\d+)_mp_rank_00_optim_states", name) for name in names)
    ranks = {int(match[1]) for match in matches if match}
    damage = _damage_of(folder, names[:MOST_SHARDS])
    if not any(name.endswith("model_states.pt") for name in names):
        damage.append(Damage("missing", folder, "holds no model states"))
    return checkpoint._replace(
        deepspeed_damage=tuple(damage),
        zero_ranks=len(ranks),
        zero3=any(re.fullmatch(r"zero_pp_rank_.*_model_states\.pt", name) for name in names),
    )


def _damage_of(folder: Path, names: Iterable[str]) -> list[Damage]:
    damage = []
    for name in names:
        try:
            read_shard(folder / name)
        except Damaged as fault:
            damage.append(fault.damage)
        except Unavailable:
            continue
    return damage
