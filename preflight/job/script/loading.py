"""Which model the script loads, in which form, and what part of it is trained."""

import itertools
from typing import Any

from preflight.facts.script import Pretrained
from preflight.facts.training import Setting, Source
from preflight.job import vocabulary
from preflight.job.script import values
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.unfollowed import changer_of_model, is_part
from preflight.job.script.values import MORE, Either, LibraryObject, map_options, options, truth
from preflight.knowledge import versions

NOT_MODELS = ("Tokenizer", "Processor", "Config", "Extractor", "Scheduler")
GENERATIVE = ("CausalLM", "LMHead", "ConditionalGeneration", "ImageTextToText", "Seq2Seq", "Vision2Seq", "Language")
ADAPTERS = ("get_peft_model", "inject_adapter_in_model", "add_adapter", "load_adapter")
PATCHES = {
    "attention": ("sdpa", "flash_attn", "xformers", "unsloth"),
    "fused_loss": (True, "liger_kernel", "cut_cross_entropy", "unsloth"),
}
CASTS = ("half", "bfloat16", "float", "to")


def read_loading(evidence: ScriptEvidence) -> None:
    load, alone = _trained_load(evidence)
    if load is None:
        return
    take, sure = evidence.take, alone and load.library in ("transformers", "trl", "peft", "liger_kernel")
    name = load.get(("pretrained_model_name_or_path", "model_name"), 0)
    as_named = not {"subfolder", "gguf_file"} & load.keywords.keys() and not _may_write(evidence, load, name)
    take("model", load, name, vocabulary.text, alone and as_named)
    for field, key in (("model_revision", "revision"), ("model_cache_dir", "cache_dir")):
        if key in load.keywords:
            take(field, load, load.keywords[key], vocabulary.text, alone)
    modern = versions.DTYPE_IS_THE_KEYWORD.holds_for(evidence.reader.modules.version("transformers"))
    key = "dtype" if modern and "torch_dtype" not in load.keywords else "torch_dtype"
    take("weights_dtype", load, load.get(("dtype", "torch_dtype")), vocabulary.load_dtype, sure, key)
    take("low_cpu_mem_usage", load, load.get("low_cpu_mem_usage"), bool, sure, "low_cpu_mem_usage")
    take("device_map", load, map_options(_placement, load.get("device_map")), sure=sure)
    take("attention", load, _attention(load), vocabulary.attention, sure, "attn_implementation")
    if not any(word in load.target.name for word in GENERATIVE) and load.library != "trl":
        take("objective", load, "other", sure=sure)
    take("remote_code", load, truth(load.get("trust_remote_code")) is not False)
    evidence.model_changer = changer_of_model(evidence, load)
    _read_changes(evidence, load)
    _read_checkpointing(evidence)
    _read_tuning(evidence, load, sure)


def find_pretrained(evidence: ScriptEvidence) -> tuple[Pretrained, ...]:
    found = []
    for call in evidence.named("from_pretrained"):
        tokenizer = call.library == "transformers" and "Tokenizer" in call.target.name
        name = setting(call.get(("pretrained_model_name_or_path", "model_name"), 0), call, vocabulary.text)
        if name.certain and name.value and (tokenizer or _is_load(call)):
            given = (key for key, value in call.keywords.items() if value is not None)
            found.append(Pretrained(name.value, tokenizer, frozenset("**" if key is MORE else key for key in given)))
    return tuple(found)


def _trained_load(evidence: ScriptEvidence) -> tuple[LibraryCall | None, bool]:
    """The load of the model that is trained, and whether it surely is that one."""
    trainer = evidence.trainer
    name = trainer.get("model", 0) if trainer and trainer.library == "trl" else None
    if trainer and all(isinstance(option, str) for option in options(name)):
        return _load_by_trl(evidence, trainer, name), trainer.reach.certain
    wrappers = evidence.named("prepare", "FullyShardedDataParallel", "fully_shard", "DistributedDataParallel")
    trained = [call.get(("model", "module"), 0) for call in (*evidence.trainers, *wrappers)]
    trained += [call.get("model", 1) for call in evidence.calls if call.target.name == "deepspeed.initialize"]
    loads = [call for call in evidence.calls if _is_load(call)]
    chosen = [call for call in loads if any(call.result in options(model) for model in trained)]
    if not loads:
        return None, False
    load = (chosen or loads)[0]
    return load, load.reach.certain and (any(load.result is model for model in trained) or not (trained or loads[1:]))


def _may_write(evidence: ScriptEvidence, load: LibraryCall, name: Any) -> bool:
    """Whether the script may first make the folder that it then loads."""
    for call in itertools.takewhile(lambda call: call is not load, evidence.calls):
        writes = any(word in call.name for word in ("save", "download", "makedirs", "copytree", "extract"))
        if call.target.name.startswith(("os.system", "subprocess.")) or (writes and name in call.possible_arguments()):
            return True
    return False


def _is_load(call: LibraryCall) -> bool:
    kind = call.target.name.removesuffix(".from_pretrained").rpartition(".")[2]
    wraps = call.library == "peft" and not kind.startswith("Auto")
    model = ("Model" in kind or "For" in kind) and not any(word in kind for word in NOT_MODELS)
    return call.name == "from_pretrained" and model and not wraps


def _load_by_trl(evidence: ScriptEvidence, trainer: LibraryCall, name: Any) -> LibraryCall:
    """TRL's trainers take a model's name, and load it with `model_init_kwargs`."""
    made = trainer.get("args", 1)
    given = made.attrs.get("model_init_kwargs") if isinstance(made, LibraryObject) else None
    keywords = dict(given) if isinstance(given, dict) else {} if given is None else {MORE: MORE}
    recent = versions.TRL_LOADS_FP32.holds_for(evidence.reader.modules.version("trl"))
    if recent and not {"dtype", "torch_dtype", MORE} & keywords.keys():
        keywords["dtype"] = "fp32"
    if "quantization_config" in trainer.keywords:
        keywords["quantization_config"] = trainer.keywords["quantization_config"]
    return LibraryCall(LibraryObject("trl.from_pretrained"), [name], keywords, trainer.where, trainer.reach)


def _placement(device_map: Any) -> Any:
    if device_map in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        return device_map
    if isinstance(device_map, LibraryObject) and device_map.library != "torch":
        return device_map
    return None if device_map == "cpu" else "device"


def _attention(load: LibraryCall) -> Any:
    kind = load.get("attn_implementation", None, "flash" if load.get("use_flash_attention_2") is True else None)
    if kind is None and isinstance(config := load.get("config"), LibraryObject):
        return config.attrs.get("_attn_implementation", config.attrs.get("attn_implementation"))
    return kind


def _read_changes(evidence: ScriptEvidence, load: LibraryCall) -> None:
    """What is done to the model besides its load."""
    take = evidence.take
    for field, (value, *libraries) in PATCHES.items():  # a script that imports these patches the model's code
        unset = field not in evidence.values or evidence.values[field].value is None
        if unset and evidence.reader.libraries.keys() & libraries:
            take(field, load, value, sure=False)
    for call in evidence.calls:
        if call.library == "liger_kernel":
            take("fused_loss", call, _is_likely(evidence, call, "fused_loss"))
        elif call.name in CASTS and is_part(call.target.owner, load.result):
            casts = [word for word in (call.name, *call.possible_arguments()) if isinstance(word, str)]
            if cast := next(filter(None, map(vocabulary.dtype, casts)), None):
                take("weights_dtype", call, cast, sure=False)
            elif "dtype" in call.keywords or any(
                "dtype" in values.short_name(each) for each in call.possible_arguments()
            ):
                evidence.values["weights_dtype"] = evidence.values["weights_dtype"].guessed()


def _is_likely(evidence: ScriptEvidence, call: LibraryCall, field: str) -> bool:
    """Whether the call is reached, taking a switch for this field as off where its value was not seen."""
    return call.reach.certain or not evidence.is_probably_off(vocabulary.NAMES[field][1])


def _read_checkpointing(evidence: ScriptEvidence) -> None:
    field = "gradient_checkpointing"
    found = []
    if where := evidence.reader.sets_checkpointing:
        found.append(Setting(not evidence.is_probably_off(vocabulary.NAMES[field][1]), Source("guess", where)))
    for call in evidence.calls:
        if call.name == "gradient_checkpointing_disable":
            found = [each.guessed() for each in found]
        elif (on := _turns_checkpointing_on(call)) is not False:
            found.append(setting(_is_likely(evidence, call, field), call).guessed(on is None))
    if found:
        evidence.values[field] = max(found, key=lambda each: (each.certain, each.value))


def _turns_checkpointing_on(call: LibraryCall) -> bool | None:
    """None where it may."""
    if call.name in ("gradient_checkpointing_enable", "apply_activation_checkpointing"):
        return True
    if call.name == "_set_gradient_checkpointing":
        return truth(call.get(("enable", "value"), 0, True))
    if call.name.startswith("prepare_model_for_"):
        asked = call.get("use_gradient_checkpointing", 1, True)
    elif call.name in ("from_pretrained", "get_peft_model"):
        asked = call.keywords.get("gradient_checkpointing", call.keywords.get("use_gradient_checkpointing"))
    elif call.name == "checkpoint_wrapper" or call.target.name.startswith("torch.utils.checkpoint."):
        asked = True
    else:
        asked = "checkpointing" in call.name and "disable" not in call.name
    return False if truth(asked) is False else None


def _read_tuning(evidence: ScriptEvidence, load: LibraryCall, sure: bool) -> None:
    reader, trainer = evidence.reader, evidence.trainer
    adapters = [call for call in evidence.calls if _adapts(call, load)]
    by_trainer = truth(trainer.get("peft_config")) if trainer else False
    adapters += [trainer] if trainer and by_trainer is not False else []
    if not adapters:
        hidden = reader.freezes or reader.unread or any(_may_change(call, load) for call in evidence.calls)
        evidence.take("tuning", load, "full", sure=sure and not hidden and not evidence.model_changer)
        return
    call = max(adapters, key=lambda each: each.reach.certain)
    sure = call is not trainer or bool(by_trainer)
    for made in (configs := evidence.named("LoraConfig"))[:1]:
        evidence.take("lora_rank", made, made.get("r", None, 8), vocabulary.positive, not configs[1:], "r")
        evidence.take("lora_targets", made, made.get("target_modules"), vocabulary.targets, not configs[1:])
    if _adapter_is_unasked(evidence, call):
        evidence.take("tuning", call, "full", sure=False)
        return
    evidence.take("tuning", call, "lora", sure=sure)
    _read_quantization(evidence, load, call, sure)


def _adapter_is_unasked(evidence: ScriptEvidence, adapter: LibraryCall) -> bool:
    """Whether the adapter depends on settings that were not seen. A flag that asks for it still overrules this."""
    if adapter is evidence.trainer:
        config = adapter.get("peft_config")
        if truth(config) is None and not any(truth(option) for option in options(config)):
            return not evidence.named("LoraConfig")
        surely_added = adapter.reach.certain and bool(truth(config))
    else:
        surely_added = adapter.reach.certain
    return not surely_added and evidence.is_probably_off(vocabulary.LORA_SWITCHES)


def _read_quantization(evidence: ScriptEvidence, load: LibraryCall, adapter: LibraryCall, sure: bool) -> None:
    given = load.get("quantization_config")
    if evidence.is_probably_off(f"{vocabulary.FOUR_BITS} {vocabulary.EIGHT_BITS}"):
        evidence.values["tuning"] = evidence.values["tuning"].guessed()
        return
    for settings in (*(config.attrs for config in options(given) if isinstance(config, LibraryObject)), load.keywords):
        for bits in (4, 8):
            if (on := truth(settings.get(f"load_in_{bits}bit", False))) is not False:
                sure = sure and bool(on) and not isinstance(given, Either)
                evidence.take("tuning", adapter, "qlora", sure=sure)
                evidence.take("quantization_bits", load, bits, sure=sure)
                evidence.take("double_quantization", load, settings.get("bnb_4bit_use_double_quant"), bool, sure)
                return
    if truth(given) is not False:
        evidence.values["tuning"] = evidence.values["tuning"].guessed()


def _adapts(call: LibraryCall, load: LibraryCall) -> bool:
    wraps = call.library == "peft" and call.name == "from_pretrained"
    if call.name not in ADAPTERS and not wraps:
        return False
    return call is load or load.result in (call.target.owner, *options(call.get("model", 0)))


def _may_change(call: LibraryCall, load: LibraryCall) -> bool:
    """Whether the call may freeze the model, or adapt it where we can't see."""
    if "freeze" in call.name or "adapter" in call.name or (call.name == "requires_grad_" and call.args != [True]):
        return True
    return call.library == "peft" and load.result in call.possible_arguments()
