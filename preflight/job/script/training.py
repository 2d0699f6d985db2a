"""How the script trains: through a Trainer or a loop of its own, how it shards, and on which data."""

from typing import Any

from preflight.core.edits import Spelling
from preflight.facts.training import Fsdp, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import file_key, file_settings
from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.libraries.trainers import is_arguments
from preflight.job.script.values import ABSENT, MORE, FlagNumber, FlagText, LibraryObject, options, same, truth

OBJECTIVES = {"": "sft", "Seq2Seq": "sft", "SFT": "sft", "CPO": "orpo", "RLOO": "grpo", "GKD": "distill"}
OBJECTIVES |= {name: name.lower() for name in ("DPO", "KTO", "ORPO", "GRPO", "PPO", "Reward")}
SHARDING: dict[str, Any] = {"FULL_SHARD": "full", "SHARD_GRAD_OP": "grad_op", "NO_SHARD": "none"}
SHARDING |= {"HYBRID_SHARD": "hybrid", "_HYBRID_SHARD_ZERO2": "hybrid_grad_op"}
OPTIMIZERS = {
    "torch.AdamW": "adamw_torch",
    "torch.Adam": "adamw_torch",
    "torch.SGD": "sgd",
    "transformers.Adafactor": "adafactor",
    "bitsandbytes.AdamW8bit": "adamw_bnb_8bit",
    "bitsandbytes.Adam8bit": "adamw_bnb_8bit",
    "bitsandbytes.PagedAdamW8bit": "paged_adamw_8bit",
}


def read_training(evidence: ScriptEvidence) -> None:
    if evidence.trainer:
        _read_trainer(evidence, evidence.trainer)
    else:
        _read_loop(evidence)
    _read_strategy(evidence)
    _read_lengths(evidence)
    _read_data(evidence)


def _read_trainer(evidence: ScriptEvidence, call: LibraryCall) -> None:
    known = call.library in ("transformers", "trl")
    evidence.take("uses_trainer", call, True)
    objective = OBJECTIVES.get(call.name.removesuffix("Trainer"), "other") if known else "sft"
    evidence.take("objective", call, objective, sure=known)
    given = call.get("args", 1)
    if made := next((thing for thing in options(given) if is_arguments(thing)), None):
        shared = len(evidence.trainers) > 1 and all(other.get("args", 1) is made for other in evidence.trainers)
        _read_arguments(
            evidence, call, made, sure=shared or (made is given and call.reach.certain and len(evidence.trainers) == 1)
        )
    own = call.result.cls if isinstance(call.result, LibraryObject) else None
    if "optimizers" in call.keywords or (own and own.member("create_optimizer") is not ABSENT):
        evidence.complete = False
        _read_optimizer(evidence)
    if "compute_loss_func" in call.keywords or (own and own.member("compute_loss") is not ABSENT):
        evidence.take("fused_loss", call, False, sure=False)


def _read_arguments(evidence: ScriptEvidence, trainer: LibraryCall, made: LibraryObject, sure: bool) -> None:
    arguments = evidence.reader.arguments
    origin = next((call for call in evidence.calls if call.result is made), trainer)
    origin.reach = origin.reach._replace(certain=origin.reach.certain or sure)
    typed = file_settings(arguments) if evidence.reader.opens_config else {}
    evidence.complete = sure and MORE not in made.attrs
    evidence.spelling = Spelling("flag") if made.parsed else Spelling("keyword", where=origin.where)
    if made.parsed and typed and "config" not in arguments.flags:
        evidence.spelling = file_key("", arguments.file or "")
    typed |= arguments.flags
    of_old_trl = {name: trainer.keywords[name] for name in ("max_seq_length", "packing") if name in trainer.keywords}
    positional = {"output_dir": origin.args[0]} if origin.result is made and origin.args else {}
    for name, value in (positional | made.attrs | of_old_trl).items():
        if isinstance(name, str):
            as_typed = name in typed and isinstance(value, bool | float | list) and typed[name].value == value
            read = typed[name] if as_typed else setting(value, origin, key=name)
            evidence.arguments[name] = read.guessed(not sure)


def _read_optimizer(evidence: ScriptEvidence) -> None:
    for call in evidence.calls:
        if optimizer := OPTIMIZERS.get(f"{call.library}.{call.name}"):
            evidence.take("optimizer", call, optimizer + "_fused" * (call.get("fused") is True))


def _read_loop(evidence: ScriptEvidence) -> None:
    take = evidence.take
    _read_optimizer(evidence)
    for call in evidence.named("autocast", "MixedPrecision", "MixedPrecisionPolicy", "Accelerator"):
        if call.name == "autocast" and call.library == "torch" and truth(call.get("enabled", None, True)):
            take("precision", call, call.get("dtype", None, "fp16"), vocabulary.dtype, sure=False)
        elif (precision := call.get(("param_dtype", "mixed_precision"))) is not None:
            take("precision", call, precision, lambda word: vocabulary.dtype(word) or "fp32")
    _read_loader(evidence)


def _read_loader(evidence: ScriptEvidence) -> None:
    """Of several loaders, the one that shuffles is taken for the training's."""
    loaders = evidence.named("DataLoader", "StatefulDataLoader")
    candidates = [call for call in loaders if truth(call.get("shuffle", 2))] or loaders
    if not candidates:
        return
    call = candidates[0]
    size = _batch_size(call)
    sure = size is not None and all(same(size, _batch_size(other)) for other in candidates)
    evidence.take("micro_batch", call, size, vocabulary.positive, sure, key="batch_size" if size is not None else "")
    evidence.take("loader_workers", call, call.get("num_workers", None, 0), vocabulary.natural, key="num_workers")


def _batch_size(loader: LibraryCall) -> Any:
    """None where the data set or a sampler makes the batches."""
    if "batch_sampler" in loader.keywords and loader.keywords["batch_sampler"] is not None:
        return None
    return loader.get("batch_size", 1, 1)


def _read_strategy(evidence: ScriptEvidence) -> None:
    for call in evidence.named("DistributedDataParallel"):
        evidence.take("strategy", call, "ddp")
    for call in evidence.named("FullyShardedDataParallel", "fully_shard", "FullyShardedDataParallelPlugin"):
        _read_fsdp(evidence, call)
    for call in evidence.named("parallelize_module", "DeepSpeedPlugin", "ParallelismConfig"):
        kind = "tensor parallelism" if call.library == "torch" else f"a {call.name} made in the script"
        evidence.values["unmodelled"] = Setting((kind,), Source("script", call.where))
        evidence.complete = False


def _read_fsdp(evidence: ScriptEvidence, call: LibraryCall) -> None:
    old = call.name != "fully_shard" and call.get("fsdp_version") != 2
    strategy = call.get("sharding_strategy")
    sharding = SHARDING.get(values.short_name(strategy))
    fsdp = Fsdp(
        version=1 if old else 2,
        sharding=sharding or "full",
        wrapped=not old or call.get("auto_wrap_policy") is not None or call.library == "accelerate",
        state_dict_type="full" if old else "sharded",
    )
    evidence.take("strategy", call, "fsdp")
    basis = evidence.values["strategy"]
    evidence.values["fsdp"] = basis._replace(value=fsdp).guessed(strategy is not None and not sharding)
    offload = call.get(("cpu_offload", "offload_policy"))
    if isinstance(offload, LibraryObject) and offload.is_instance:
        offload = offload.attrs.get("offload_params", offload.short_name == "CPUOffloadPolicy")
    evidence.take("offload", call, "all" if truth(offload) else "none", sure=truth(offload) is not None)


def _read_lengths(evidence: ScriptEvidence) -> None:
    """The data decides how long the batches really are, so these are guesses."""
    defaults = evidence.reader.parsers.defaults
    if length := vocabulary.first(defaults, vocabulary.NAMES["seq_len"][1], vocabulary.positive):
        evidence.values["seq_len"] = length.guessed()
    if cut := _cut_at_block_size(evidence):
        evidence.take("packed", cut, False, sure=False)
    for call in evidence.calls:
        if call.name == "ConstantLengthDataset" or call.keywords.get("padding") == "max_length":
            evidence.take("packed", call, True, sure=False)
            if isinstance(limit := call.get(("max_length", "seq_length")), int):
                evidence.take("seq_len", call, limit, vocabulary.positive, sure=False, key="max_length")


def _cut_at_block_size(evidence: ScriptEvidence) -> LibraryCall | None:
    """The call that takes block_size as a mere limit. Elsewhere that name means text joined into full blocks."""
    if any(b"group_texts" in source for source in evidence.reader.modules.sources):
        return None
    for call in evidence.calls:
        holders = [call.keywords, *(thing.attrs for thing in call.possible_arguments() if is_arguments(thing))]
        limits = [holder.get(name) for holder in holders for name in ("max_length", "max_seq_length")]
        origins = [limit.origin for limit in limits if isinstance(limit, FlagNumber)]
        if any(origin.spelling and "block_size" in origin.spelling.name.replace("-", "_") for origin in origins):
            return call
    return None


def _read_data(evidence: ScriptEvidence) -> None:
    """A file that a flag names and that the script surely opens, with nothing before that could make or test it."""
    touched: set[str] = set()
    found: list[FlagText] = []
    for call in evidence.calls:
        paths = [
            item
            for item in call.possible_arguments()
            if isinstance(item, FlagText) and item.endswith(vocabulary.DATA_SUFFIXES)
        ]
        reads = call.name in ("load_dataset", "read_csv", "read_json", "read_parquet")
        reads |= call.target.name == "builtins.open" and call.get("mode", 1, "r") in ("r", "rb", "rt")
        named = [path for path in paths if path.origin.source.kind != "script" and not set(path) & set("*?[{,:")]
        found += [path for path in named if reads and call.reach.certain and path not in touched]
        touched.update(paths)
    files = tuple(dict.fromkeys(str(path) for path in found if path != evidence.reader.arguments.file))
    if files:
        evidence.values["data_files"] = Setting(files, found[-1].origin.source)
