"""Reads a checkpoint as the Trainer would pick from it [transformers 4.46 to 5.27: trainer.py]. No pickle is loaded."""

import contextlib
import os
import re
import string
from collections.abc import Iterable
from pathlib import Path

from preflight.core.plugins import Unavailable
from preflight.core.text import MiB
from preflight.facts.inputs import Checkpoint, Checkpoints, Resume
from preflight.facts.model import Damage
from preflight.facts.request import Environ
from preflight.model.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Folder
from preflight.model.headers import ZIP_END, ZIP_START, Damaged, absence, read_shard
from preflight.model.modules import tensor_names
from preflight.model.weights import ENTRY_FILES
from preflight.system.files import BadFile, names_in, read_if_possible, read_json

STATE = "trainer_state.json"
SCHEDULER = "scheduler.pt"
FSDP_WEIGHTS = "pytorch_model_fsdp.bin"
FSDP_PARTS = "pytorch_model_fsdp_0"
PREFIX = "checkpoint-"
MOST_OTHERS = 5  # that are read for one to offer
MOST_SHARDS = 64  # of the ranks' files of one kind, whose ends are read
INDEX_LIMIT = 16 * MiB  # of a .metadata, in which the names of files are sought
ZIP_RECORD = 22
STATE_TAIL = 64
ZERO_STATE = r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt"
BETWEEN_RUNS = 60  # seconds, at least


def read_checkpoints(resume: Resume, output_dir: str | None, environ: Environ) -> Checkpoints:
    """Read the checkpoint that the job would take, and the newest ones near it."""
    path = environ.path(resume.path)
    if resume.by_accelerate:
        siblings = _numbered(path.parent, re.escape(path.name.rstrip(string.digits)))
        return Checkpoints(read_state(path), tuple(read_state(each) for each in siblings[:MOST_OTHERS] if each != path))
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
    if damage := _folder_damage(path):
        return Checkpoint(path, (damage,))
    folder = Folder(path)
    names = folder.names
    weights, weight_damage = _plain_weights(folder)
    optimizers = [name for name in sorted(names) if re.fullmatch(r"optimizer(\.pt|\.bin|_0)", name)]
    has_optimizer = bool(optimizers) and SCHEDULER in names  # the Trainer loads both or neither
    scheduler_damage = _damage_of(path, [SCHEDULER])

    plain_damage = [*weight_damage, *_config_damage(path)]
    fsdp_damage = _config_damage(path) + _damage_of(path, names & {FSDP_WEIGHTS}) + _parts_damage(path / FSDP_PARTS)
    if has_optimizer:
        plain_damage += scheduler_damage + _damage_of(path, names & {"optimizer.pt"})
        fsdp_damage += scheduler_damage + _damage_of(path, names & {"optimizer.bin"})
        fsdp_damage += _parts_damage(path / "optimizer_0")

    random_states = [name for name in sorted(names) if re.fullmatch(r"rng_state(_\d+)?\.pth", name)]
    has_run_state = bool(optimizers or random_states) or not names.isdisjoint({STATE, SCHEDULER, "latest"})
    hidden_size = Folder(path).json("config.json").get("hidden_size")
    adapter = Folder(path).json(ADAPTER_CONFIG)
    lora_rank = adapter.get("r") if adapter.get("peft_type", "LORA") == "LORA" else None  # OFT's r means another thing
    checkpoint = Checkpoint(
        path,
        damage=tuple(_state_damage(path / STATE)),
        rng_damage=tuple(_damage_of(path, random_states[:MOST_SHARDS])),
        weights=weights,
        in_one_file=not names.isdisjoint({"model.safetensors", "pytorch_model.bin"}),
        lacks_adapter=weights == "model" and ADAPTER_CONFIG not in names and _lacks_adapter(path),
        is_export=bool(weights) and not has_run_state and not path.name.startswith(PREFIX),
        plain_damage=tuple(plain_damage),
        has_optimizer=has_optimizer,
        fsdp=_fsdp_form(names),
        fsdp_damage=tuple(fsdp_damage),
        scheduler_damage=tuple(scheduler_damage),
        hidden_size=hidden_size if isinstance(hidden_size, int) else None,
        lora_rank=lora_rank if isinstance(lora_rank, int) else None,
    )
    if any(name.startswith("global_step") for name in names):
        tag = read_if_possible(path / "latest").strip()
        return _with_deepspeed(checkpoint, tag, _ranks(r"rng_state_(\d+)\.pth", names))
    return checkpoint


def read_state(path: Path) -> Checkpoint:
    """Say what is damaged in a folder of accelerate's save_state [1.1 to 1.16: checkpointing.py].

    Which files a job needs depends on what it prepares and on its hooks, so only those that are there are judged.
    """
    if damage := _folder_damage(path):
        return Checkpoint(path, (damage,))
    names = names_in(path)
    loaded = [name for name in names if re.fullmatch(r"model\.safetensors|(optimizer|scheduler)\.bin", name)]
    damages = _damage_of(path, loaded + [name for name in names if name == FSDP_WEIGHTS])
    damages += _parts_damage(path / FSDP_PARTS) + _parts_damage(path / "optimizer_0")
    has_optimizer = any(re.fullmatch(r"optimizer(\.bin|_0.*)", name) for name in names)
    checkpoint = Checkpoint(path, tuple(damages), has_optimizer=has_optimizer)
    if os.path.isdir(path / "pytorch_model"):
        return _with_deepspeed(checkpoint, "pytorch_model", _ranks(r"random_states_(\d+)\.pkl", names))
    return checkpoint


def _folder_damage(path: Path) -> Damage | None:
    if not os.path.exists(path):
        return absence(path)
    if not os.path.isdir(path):
        return Damage("corrupt", path, "is a file, not a checkpoint's folder")
    if Folder(path).unread:
        return Damage("forbidden", path, "can't be listed")
    return None


def _numbered(folder: Path, prefix: str = PREFIX) -> list[Path]:
    """List the checkpoints in a folder, the newest first. `prefix` is a pattern for what precedes the number."""
    matches = (re.fullmatch(prefix + "([0-9]{1,18})", name) for name in names_in(folder))
    steps = sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True)
    return [folder / name for _, name in steps if os.path.isdir(folder / name)]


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
    if FSDP_WEIGHTS in names:
        return "full"
    if any(name.startswith("pytorch_model_fsdp") for name in names):
        return "sharded"
    return ""


def _config_damage(folder: Path) -> list[Damage]:
    """The Trainer parses config.json, if it is there, to compare versions."""
    path = folder / "config.json"
    try:
        if os.path.isfile(path):
            read_json(path)
    except BadFile as fault:
        return [Damage("corrupt", path, str(fault))]
    except Unavailable:
        pass
    return []


def _lacks_adapter(folder: Path) -> bool:
    tensors = tensor_names(folder)
    return bool(tensors) and not any("lora" in name or "base_layer" in name or "adapter" in name for name in tensors)


def _parts_damage(folder: Path) -> list[Damage]:
    """Look at a folder of torch.distributed.checkpoint. Its .metadata is written last, and names the ranks' files."""
    names = names_in(folder)
    index = folder / ".metadata"
    if index.name not in names:
        has_parts = any(name.endswith(".distcp") for name in names)
        return [Damage("missing", index, "is missing")] if has_parts else []
    try:
        if not _ends_of(index)[1].endswith(b"."):  # as a pickle does
            return [Damage("truncated", index, "is cut short")]
        with open(index, "rb") as file:
            parts = sorted({part.decode() for part in re.findall(rb"__\d+_\d+\.distcp", file.read(INDEX_LIMIT))})
        damage = [Damage("missing", folder / part, "is missing") for part in parts if part not in names]
        for part in [part for part in parts if part in names][:MOST_SHARDS]:
            start, end = _ends_of(folder / part)
            if not start or (start.startswith(ZIP_START) and not end.startswith(ZIP_END)):  # it is a row of archives
                damage.append(Damage("truncated", folder / part, "is cut short"))
    except OSError:
        return []
    return damage


def _ends_of(path: Path) -> tuple[bytes, bytes]:
    """Read the first and the last bytes of a regular file, as many as a zip archive's last record has."""
    if not os.path.isfile(path):
        raise FileNotFoundError(path)
    with open(path, "rb") as file:
        start = file.read(ZIP_RECORD)
        file.seek(max(file.seek(0, os.SEEK_END) - ZIP_RECORD, 0))
        return start, file.read(ZIP_RECORD)


def _with_deepspeed(checkpoint: Checkpoint, tag: str, running: set[int]) -> Checkpoint:
    """Add what DeepSpeed wrote in the folder `tag`. `running` are ranks that left a trace."""
    checkpoint = checkpoint._replace(deepspeed=True)
    folder = checkpoint.path / tag
    if not tag or not os.path.isdir(folder):
        lacking = folder if tag else checkpoint.path / "latest"
        return checkpoint._replace(deepspeed_damage=(Damage("missing", lacking, "is missing"),))
    names = [name for name in names_in(folder) if name.endswith("_states.pt")]
    ranks = _ranks(ZERO_STATE, names)
    with_model = _ranks(r"zero_pp_rank_(\d+)_mp_rank_00_model_states\.pt", names)
    damage = _damage_of(folder, names[:MOST_SHARDS])
    if not any(name.endswith("model_states.pt") for name in names):
        damage.append(Damage("missing", folder, "holds no model states"))
    elif with_model:  # under ZeRO-3, each rank writes both
        damage += _damage_of(folder, (f"zero_pp_rank_{n}_mp_rank_00_model_states.pt" for n in ranks - with_model))
    return checkpoint._replace(
        deepspeed_damage=tuple(damage),
        zero_ranks=len(ranks),
        zero_gaps=tuple(sorted((running | with_model | set(range(max(ranks, default=0)))) - ranks)),
        zero_overwritten=_ranks_of_later_run(folder, names),
        zero3=bool(with_model),
    )


def _ranks_of_later_run(folder: Path, names: list[str]) -> int:
    """Count the first ranks, if they wrote well after the next one. DeepSpeed then loads only their files."""
    written = {}
    for name in names:
        if match := re.fullmatch(ZERO_STATE, name):
            with contextlib.suppress(OSError):
                written[int(match[1])] = os.path.getmtime(folder / name)
    times = [written[rank] for rank in sorted(written)]
    for count in range(1, len(times)):
        if times[count - 1] - times[count] > BETWEEN_RUNS:
            return count
    return 0


def _ranks(pattern: str, names: Iterable[str]) -> set[int]:
    """Collect the numbers in the names that match."""
    matches = (re.fullmatch(pattern, name) for name in names)
    return {int(match[1]) for match in matches if match and len(match[1]) <= 6}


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
