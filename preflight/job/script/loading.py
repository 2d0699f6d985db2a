"""Which model the script loads, and in which form."""

import itertools
from typing import Any

from preflight.facts.script import Pretrained
from preflight.facts.training import Setting, Source
from preflight.job import vocabulary
from preflight.job.script import values
from preflight.job.script.checkpointing import read_checkpointing
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.tuning import read_tuning
from preflight.job.script.unfollowed import changer_of_model, is_part
from preflight.job.script.unsloth import read_unsloth
from preflight.job.script.values import MORE, Either, LibraryObject, map_options, options, reachable, truth
from preflight.knowledge import versions

NAME_KEYWORDS = ("pretrained_model_name_or_path", "model_name")
NOT_MODELS = ("Tokenizer", "Processor", "Config", "Extractor", "Scheduler")
GENERATIVE = ("CausalLM", "LMHead", "ConditionalGeneration", "ImageTextToText", "Seq2Seq", "Vision2Seq", "Language")
# A script that imports one of these patches the model's code.
PATCH_ATTENTION = {"flash_attn", "xformers", "unsloth"}
FUSED_ATTENTION = (b"flash_attn", b"scaled_dot_product_attention", b"memory_efficient_attention")
FUSE_THE_LOSS = {"liger_kernel", "cut_cross_entropy", "unsloth"}
CASTS = ("half", "bfloat16", "float", "to")


def read_loading(evidence: ScriptEvidence) -> None:
    """Record the model that is trained, how it is loaded, and what is then done to it."""
    load, surely_trained = _trained_load(evidence)
    if load is None:
        return
    is_known_loader = load.library in ("transformers", "trl", "peft", "liger_kernel")
    surely_used = surely_trained or _is_inside_trained_module(evidence, load)
    _read_name(evidence, load, surely_used)
    _read_keywords(evidence, load, surely_used and is_known_loader)
    evidence.model_changer = changer_of_model(evidence, load)
    _read_patches(evidence, load)
    _read_casts(evidence, load)
    read_checkpointing(evidence)
    read_tuning(evidence, load, surely_trained and is_known_loader)
    if load.library == "unsloth":
        read_unsloth(evidence, load)


def _read_name(evidence: ScriptEvidence, load: LibraryCall, sure: bool) -> None:
    name = load.get(NAME_KEYWORDS, 0)
    as_named = not _picks_other_files(load) and not _may_write(evidence, load, name)
    if as_named and _every_branch_loads(evidence, name):
        evidence.take("model", load.as_certain(), name, vocabulary.text)
    else:
        evidence.take("model", load, name, vocabulary.text, sure and as_named)
    for field, key in (("model_revision", "revision"), ("model_cache_dir", "cache_dir")):
        if key in load.keywords:
            evidence.take(field, load, load.keywords[key], vocabulary.text, sure)


def _read_keywords(evidence: ScriptEvidence, load: LibraryCall, sure: bool) -> None:
    take = evidence.take
    takes_dtype = versions.DTYPE_IS_THE_KEYWORD.holds_for(evidence.reader.modules.version("transformers"))
    dtype_key = "dtype" if takes_dtype and "torch_dtype" not in load.keywords else "torch_dtype"
    take("weights_dtype", load, load.get(("dtype", "torch_dtype")), vocabulary.load_dtype, sure, dtype_key)
    take("low_cpu_mem_usage", load, load.get("low_cpu_mem_usage"), bool, sure, "low_cpu_mem_usage")
    take("device_map", load, map_options(_placement, load.get("device_map")), sure=sure)
    take("attention", load, _attention(load), vocabulary.attention, sure, "attn_implementation")
    is_generative = load.library == "trl" or any(word in load.target.name for word in GENERATIVE)
    if not is_generative:
        take("objective", load, _objective_without_generation(evidence, load), sure=sure)
    take("remote_code", load, _may_run_remote_code(load))


def _may_run_remote_code(load: LibraryCall) -> bool:
    return truth(load.get("trust_remote_code")) is not False


def _objective_without_generation(evidence: ScriptEvidence, load: LibraryCall) -> str:
    """What a model is trained for, by the name of its class. Remote code may make any model of an AutoModel."""
    kind = _class_name(load)
    if "objective" in evidence.values and evidence.values["objective"].value == "reward":
        return "reward"
    if kind.endswith("Classification"):
        return "classification"
    is_bare = kind.endswith("Model") and not kind.endswith("PreTrainedModel") and load.library == "transformers"
    if is_bare and not (kind == "AutoModel" and _may_run_remote_code(load)):
        return "embedding"
    return "other"


def _class_name(load: LibraryCall) -> str:
    return load.target.name.removesuffix(".from_pretrained").rpartition(".")[2]


def find_pretrained(evidence: ScriptEvidence) -> tuple[Pretrained, ...]:
    """The models and tokenizers that are surely loaded by a name that we know."""
    found = []
    for call in evidence.named("from_pretrained"):
        is_tokenizer = call.library == "transformers" and "Tokenizer" in call.target.name
        if not is_tokenizer and not _is_load(call):
            continue
        name = setting(call.get(NAME_KEYWORDS, 0), call, vocabulary.text)
        if name.certain and name.value:
            given = [key for key, value in call.keywords.items() if value is not None]
            keywords = frozenset("**" if key is MORE else key for key in given)
            found.append(Pretrained(name.value, is_tokenizer, keywords))
    return tuple(found)


def _trained_load(evidence: ScriptEvidence) -> tuple[LibraryCall | None, bool]:
    """The load of the model that is trained, and whether it surely is that one."""
    trainer = evidence.trainer
    if trainer and trainer.library == "trl":
        name = trainer.get("model", 0)
        if all(isinstance(option, str) for option in options(name)):
            return _load_by_trl(evidence, trainer, name), trainer.reach.certain
    loads = [call for call in evidence.calls if _is_load(call)]
    if not loads:
        return None, False
    trained = [model for _, model in _trainings(evidence)]
    held = reachable(trained)
    candidates = [call for call in loads if call.result in options(Either(trained))]
    candidates += [call for call in loads if call.result in held]
    load = (candidates or loads)[0]
    seen_trained = any(load.result is model for model in trained)
    has_no_rival = not trained and len(loads) == 1
    return load, load.reach.certain and (seen_trained or has_no_rival)


def _trainings(evidence: ScriptEvidence) -> list[tuple[LibraryCall, Any]]:
    """The calls that take a model to train it, each with that model."""
    wrappers = evidence.named("prepare", "FullyShardedDataParallel", "fully_shard", "DistributedDataParallel")
    found = [(call, call.get(("model", "module"), 0)) for call in (*evidence.trainers, *wrappers)]
    found += [(call, call.get("model", 1)) for call in evidence.calls if call.target.name == "deepspeed.initialize"]
    return found


def _is_inside_trained_module(evidence: ScriptEvidence, load: LibraryCall) -> bool:
    """Whether what is trained is a module of the script's own that surely holds the loaded model."""
    for call, model in _trainings(evidence):
        is_own_module = isinstance(model, LibraryObject) and model.cls is not None
        if call.reach.certain and is_own_module and load.result in model.attrs.values():
            return load.reach.certain
    return False


def _every_branch_loads(evidence: ScriptEvidence, name: Any) -> bool:
    """Whether the trained model comes from one of several loads, all of this name."""
    for call, model in _trainings(evidence):
        if not call.reach.certain or not isinstance(model, Either):
            continue
        same_name = [each.result for each in evidence.calls if _is_load(each) and _has_name(each, name)]
        if all(option in same_name for option in options(model)):
            return True
    return False


def _has_name(load: LibraryCall, name: Any) -> bool:
    return values.same(load.get(NAME_KEYWORDS, 0), name) and not _picks_other_files(load)


def _picks_other_files(load: LibraryCall) -> bool:
    return "subfolder" in load.keywords or "gguf_file" in load.keywords


def _may_write(evidence: ScriptEvidence, load: LibraryCall, name: Any) -> bool:
    """Whether the script may first make the folder that it then loads."""
    for call in itertools.takewhile(lambda call: call is not load, evidence.calls):
        writes = any(word in call.name for word in ("save", "download", "makedirs", "copytree", "extract"))
        if call.target.name.startswith(("os.system", "subprocess.")) or (writes and name in call.possible_arguments()):
            return True
    return False


def _is_load(call: LibraryCall) -> bool:
    """Whether a call loads a model, and no tokenizer, config or adapter."""
    kind = _class_name(call)
    wraps = call.library == "peft" and not kind.startswith("Auto")
    model = ("Model" in kind or "For" in kind) and not any(word in kind for word in NOT_MODELS)
    return call.name == "from_pretrained" and model and not wraps


def _load_by_trl(evidence: ScriptEvidence, trainer: LibraryCall, name: Any) -> LibraryCall:
    """The call that TRL's trainers make when they get a model's name, with `model_init_kwargs`."""
    config = trainer.get("args", 1)
    given = config.attrs.get("model_init_kwargs") if isinstance(config, LibraryObject) else None
    keywords = {}
    if isinstance(given, dict):
        keywords = dict(given)
    elif given is not None:
        keywords = {MORE: MORE}
    loads_fp32 = versions.TRL_LOADS_FP32.holds_for(evidence.reader.modules.version("trl"))
    if loads_fp32 and not {"dtype", "torch_dtype", MORE} & keywords.keys():
        keywords["dtype"] = "fp32"
    if "quantization_config" in trainer.keywords:
        keywords["quantization_config"] = trainer.keywords["quantization_config"]
    return LibraryCall(LibraryObject("trl.from_pretrained"), [name], keywords, trainer.where, trainer.reach)


def _placement(device_map: Any) -> Any:
    """What a device_map comes to: None for the CPU, "device" for one GPU, or the name of a way to split."""
    if device_map in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        return device_map
    if isinstance(device_map, LibraryObject) and device_map.library != "torch":
        return device_map
    return None if device_map == "cpu" else "device"


def _attention(load: LibraryCall) -> Any:
    implied = "flash" if load.get("use_flash_attention_2") is True else None
    kind = load.get("attn_implementation", default=implied)
    config = load.get("config")
    if kind is None and isinstance(config, LibraryObject):
        return config.attrs.get("_attn_implementation", config.attrs.get("attn_implementation"))
    return kind


def _read_patches(evidence: ScriptEvidence, load: LibraryCall) -> None:
    """Record the kernels that libraries put into the model."""
    imported = evidence.reader.libraries.keys()
    for field, value, libraries in (("attention", "sdpa", PATCH_ATTENTION), ("fused_loss", True, FUSE_THE_LOSS)):
        is_unset = field not in evidence.values or evidence.values[field].value is None
        if is_unset and imported & libraries:
            evidence.take(field, load, value, sure=False)
    if _replaces_attention(evidence) and evidence.values["attention"].value not in ("flash", "eager"):
        evidence.values["attention"] = Setting("sdpa", Source("guess", load.where, asked=True))
    for call in evidence.calls:
        if call.library == "liger_kernel":
            evidence.take("fused_loss", call, evidence.is_likely(call, "fused_loss"))


def _replaces_attention(evidence: ScriptEvidence) -> bool:
    """Whether the script assigns to an attention class of transformers, and has a fused kernel to put there."""
    reader = evidence.reader
    is_patched = any(name.startswith("transformers.") and name.endswith("Attention") for name in reader.assigned)
    return is_patched and reader.modules.mention(*FUSED_ATTENTION)


def _read_casts(evidence: ScriptEvidence, load: LibraryCall) -> None:
    """Record a dtype that the model or a part of it gets after its load."""
    for call in evidence.calls:
        if call.name not in CASTS or not is_part(call.target.owner, load.result):
            continue
        arguments = call.possible_arguments()
        words = [word for word in (call.name, *arguments) if isinstance(word, str)]
        dtypes = [vocabulary.dtype(word) for word in words if vocabulary.dtype(word)]
        if dtypes:
            evidence.take("weights_dtype", call, dtypes[0], sure=False)
        elif "dtype" in call.keywords or any("dtype" in values.short_name(each) for each in arguments):
            evidence.doubt("weights_dtype")
