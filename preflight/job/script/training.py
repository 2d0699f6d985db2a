"""How the script trains: through a Trainer or a loop of its own, how it shards, and on which data."""

from typing import Any

from preflight.core.edits import Spelling
from preflight.facts.training import Fsdp, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import file_key, file_settings
from preflight.job.script import config_names, values
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.libraries.trainers import is_arguments
from preflight.job.script.lightning import read_lightning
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
    """Record how the script trains."""
    if evidence.trainer:
        _read_trainer(evidence, evidence.trainer)
    else:
        _read_loop(evidence)
        read_lightning(evidence)
    _read_strategy(evidence)
    _read_lengths(evidence)
    _read_data(evidence)


def _read_trainer(evidence: ScriptEvidence, call: LibraryCall) -> None:
    evidence.take("uses_trainer", call, True)
    if call.library in ("transformers", "trl"):
        evidence.take("objective", call, OBJECTIVES.get(call.name.removesuffix("Trainer"), "other"))
    else:
        evidence.take("objective", call, "sft", sure=False)

    given = call.get("args", 1)
    config = next((option for option in options(given) if is_arguments(option)), None)
    if config:
        if len(evidence.trainers) == 1:
            sure = config is given and call.reach.certain
        else:  # whichever of them runs, it gets these
            sure = all(trainer.get("args", 1) is config for trainer in evidence.trainers)
        _read_arguments(evidence, call, config, sure)

    if "optimizers" in call.keywords or _overrides(call, "create_optimizer"):
        evidence.complete = False
        _read_optimizer(evidence)
    if "compute_loss_func" in call.keywords or _overrides(call, "compute_loss"):
        evidence.take("fused_loss", call, False, sure=False)


def _overrides(trainer: LibraryCall, method: str) -> bool:
    """Whether the Trainer is a subclass of the script's that has this method."""
    cls = trainer.result.cls if isinstance(trainer.result, LibraryObject) else None
    return cls is not None and cls.member(method) is not ABSENT


def _read_arguments(evidence: ScriptEvidence, trainer: LibraryCall, config: LibraryObject, sure: bool) -> None:
    """Record every field of the Trainer's arguments, and how this job would set another."""
    arguments = evidence.reader.arguments
    origin = next((call for call in evidence.calls if call.result is config), trainer)
    if sure:  # its values are then certain, though the call itself may stand in a `try`
        origin = origin.as_certain()
    evidence.complete = sure and MORE not in config.attrs

    in_file = file_settings(arguments) if evidence.reader.opens_config else {}
    if not config.parsed:
        section = config_names.unpacked_section(evidence.reader, config)
        evidence.spelling = section or Spelling("keyword", where=origin.where)
    elif in_file and "config" not in arguments.flags:
        evidence.spelling = file_key("", arguments.file or "")
    else:
        evidence.spelling = Spelling("flag")

    fields = {}
    if origin.result is config and origin.args:
        fields["output_dir"] = origin.args[0]
    fields |= config.attrs
    for name in ("max_seq_length", "packing"):  # old versions of TRL take these in the Trainer's call
        if name in trainer.keywords:
            fields[name] = trainer.keywords[name]

    typed = {**in_file, **arguments.flags, **config_names.unique(evidence.reader.parsed_settings)}
    for name, value in fields.items():
        if not isinstance(name, str):
            continue
        # Values of these types can't remember their flag, so are matched to it here.
        is_as_typed = isinstance(value, bool | float | list) and name in typed and typed[name].value == value
        found = typed[name] if is_as_typed else setting(value, origin, key=name)
        evidence.arguments[name] = found.guessed(not sure)


def _read_optimizer(evidence: ScriptEvidence) -> None:
    for call in evidence.calls:
        if optimizer := OPTIMIZERS.get(f"{call.library}.{call.name}"):
            if call.get("fused") is True:
                optimizer += "_fused"
            evidence.take("optimizer", call, optimizer)


def _read_loop(evidence: ScriptEvidence) -> None:
    """Record the optimizer, the precision and the loader of a hand-written loop."""
    take = evidence.take
    _read_optimizer(evidence)
    for call in evidence.named("autocast", "MixedPrecision", "MixedPrecisionPolicy", "Accelerator"):
        precision = call.get(("param_dtype", "mixed_precision"))
        if call.name == "autocast" and call.library == "torch" and truth(call.get("enabled", default=True)):
            take("precision", call, call.get("dtype", default="fp16"), vocabulary.dtype, sure=False)
        elif precision is not None:
            take("precision", call, precision, lambda word: vocabulary.dtype(word) or "fp32")
    _read_loader(evidence)


def _read_loader(evidence: ScriptEvidence) -> None:
    """Record the batch and the workers. Of several loaders, the one that shuffles is taken for the training's."""
    loaders = evidence.named("DataLoader", "StatefulDataLoader")
    candidates = [call for call in loaders if truth(call.get("shuffle", 2))] or loaders
    if not candidates:
        return
    call = candidates[0]
    size = _batch_size(call)
    sure = size is not None and all(same(size, _batch_size(other)) for other in candidates)
    evidence.take("micro_batch", call, size, vocabulary.positive, sure, key="batch_size" if size is not None else "")
    evidence.take("loader_workers", call, call.get("num_workers", default=0), vocabulary.natural, key="num_workers")


def _batch_size(loader: LibraryCall) -> Any:
    """None where the data set or a sampler makes the batches."""
    if "batch_sampler" in loader.keywords and loader.keywords["batch_sampler"] is not None:
        return None
    return loader.get("batch_size", 1, 1)


def _read_strategy(evidence: ScriptEvidence) -> None:
    """Record how the model is spread over the ranks."""
    for call in evidence.named("DistributedDataParallel"):
        evidence.take("strategy", call, "ddp")
    for call in evidence.named("FullyShardedDataParallel", "fully_shard", "FullyShardedDataParallelPlugin"):
        _read_fsdp(evidence, call)
    for call in evidence.named("parallelize_module", "DeepSpeedPlugin", "ParallelismConfig"):
        kind = "tensor parallelism" if call.library == "torch" else f"a {call.name} made in the script"
        evidence.values["unmodelled"] = Setting((kind,), Source("script", call.where))
        evidence.complete = False


def _read_fsdp(evidence: ScriptEvidence, call: LibraryCall) -> None:
    strategy = call.get("sharding_strategy")
    sharding = SHARDING.get(values.short_name(strategy))
    if call.name == "fully_shard" or call.get("fsdp_version") == 2:
        fsdp = Fsdp(version=2, sharding=sharding or "full", wrapped=True, state_dict_type="sharded")
    else:
        wrapped = call.get("auto_wrap_policy") is not None or call.library == "accelerate"
        fsdp = Fsdp(version=1, sharding=sharding or "full", wrapped=wrapped, state_dict_type="full")
    evidence.take("strategy", call, "fsdp")
    sharding_is_unseen = strategy is not None and not sharding
    evidence.values["fsdp"] = evidence.values["strategy"]._replace(value=fsdp).guessed(sharding_is_unseen)

    offload = call.get(("cpu_offload", "offload_policy"))
    if isinstance(offload, LibraryObject) and offload.is_instance:
        offload = offload.attrs.get("offload_params", offload.short_name == "CPUOffloadPolicy")
    evidence.take("offload", call, "all" if truth(offload) else "none", sure=truth(offload) is not None)


def _read_lengths(evidence: ScriptEvidence) -> None:
    """Record the length of sequences. The data decides how long the batches really are, so these are guesses."""
    defaults = evidence.reader.parsers.defaults
    if length := vocabulary.first(defaults, vocabulary.NAMES["seq_len"].names, vocabulary.positive):
        evidence.values["seq_len"] = length.guessed()
    if cut := _cut_at_block_size(evidence):
        evidence.take("packed", cut, False, sure=False)
    for call in evidence.calls:
        if call.name == "ConstantLengthDataset" or call.keywords.get("padding") == "max_length":
            evidence.take("packed", call, True, sure=False)
            limit = call.get(("max_length", "seq_length"))
            if isinstance(limit, int):
                evidence.take("seq_len", call, limit, vocabulary.positive, sure=False, key="max_length")


def _cut_at_block_size(evidence: ScriptEvidence) -> LibraryCall | None:
    """The call that takes block_size as a mere limit. Elsewhere that name means text joined into full blocks."""
    if evidence.reader.modules.mention(b"group_texts"):
        return None
    for call in evidence.calls:
        holders = [call.keywords]
        holders += [argument.attrs for argument in call.possible_arguments() if is_arguments(argument)]
        for holder in holders:
            if _is_block_size(holder.get("max_length")) or _is_block_size(holder.get("max_seq_length")):
                return call
    return None


def _is_block_size(value: Any) -> bool:
    """Whether a number comes from a flag with block_size in its name."""
    if not isinstance(value, FlagNumber) or not value.origin.spelling:
        return False
    return "block_size" in value.origin.spelling.name.replace("-", "_")


def _read_data(evidence: ScriptEvidence) -> None:
    """Record the files that a flag names and the script surely opens, before anything could make or test them."""
    touched: set[str] = set()
    found: list[FlagText] = []
    for call in evidence.calls:
        texts = [argument for argument in call.possible_arguments() if isinstance(argument, FlagText)]
        paths = [text for text in texts if text.endswith(vocabulary.DATA_SUFFIXES)]
        if call.reach.certain and _reads_files(call):
            found += [path for path in paths if _is_typed_file_name(path) and path not in touched]
        touched.update(paths)
    files = tuple(dict.fromkeys(str(path) for path in found if path != evidence.reader.arguments.file))
    if files:
        evidence.values["data_files"] = Setting(files, found[-1].origin.source)


def _reads_files(call: LibraryCall) -> bool:
    if call.target.name == "builtins.open":
        return call.get("mode", 1, "r") in ("r", "rb", "rt")
    return call.name in ("load_dataset", "read_csv", "read_json", "read_parquet")


def _is_typed_file_name(path: FlagText) -> bool:
    """Whether the user gave it, and it is no pattern, list or URL."""
    return path.origin.source.kind != "script" and set(path).isdisjoint("*?[{,:")
