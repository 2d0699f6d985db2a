"""Reads the plain fields of `Training` from what was given under any of their names."""

import os
from typing import Any

from preflight.facts.training import Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import key_of
from preflight.job.training.draft import Draft
from preflight.job.vocabulary import first, positive, switched_on
from preflight.knowledge import versions

Given = dict[str, Setting]

VAGUE_MODEL_FLAGS = ("model", "model_name", "model_path", "model_dir")  # may be "resnet50", or an output
PARALLELISM = {
    "tensor parallelism": ("tp_size", "tensor_parallel_size", "tensor_model_parallel_size"),
    "pipeline parallelism": ("pp_size", "pipeline_parallel_size", "pipeline_model_parallel_size"),
    "sequence parallelism": ("cp_size", "sp_size", "context_parallel_size", "sequence_parallel_size"),
}


def read(draft: Draft) -> None:
    given = defaults(draft) | {name: each for name, each in draft.given.items() if each.value is not None}
    for field, known in vocabulary.NAMES.items():
        draft.take(field, first(given, known.names, known.read))
    _drop_vague_model(draft)
    if "attention" not in draft.settings:
        draft.derive("attention", "flash", switched_on(given, *vocabulary.FLASH_SWITCHES))
    _read_split_length(draft, given)
    _read_generated_length(draft, given)
    _guess_packing(draft)
    _read_loss(draft, given)
    _read_schedule(draft, given)
    _read_tuning(draft, given)
    _read_precision(draft, given)
    _read_data(draft, given)
    _read_unmodelled(draft, given)


def defaults(draft: Draft) -> Given:
    """Return the defaults of the Trainer that is seen to run the job."""
    if not draft.trainer:
        return {}
    source = Source("default", "Trainer")
    found = {name: Setting(value, source) for name, value in vocabulary.TRAINER_DEFAULTS.items()}
    if _trl_trainer(draft) is not None:
        found |= _trl_defaults(draft)
        del found["learning_rate"]  # each trainer has its own
        if switched_on(draft.given, "fp16"):
            found["bf16"] = found["bf16"]._replace(value=False)
    return {name: each.guessed(not draft.arguments_complete or name in draft.given) for name, each in found.items()}


def _trl_trainer(draft: Draft) -> str | None:
    """Return "SFT" for TRL's SFTTrainer, and so on; None if the trainer is not TRL's."""
    if not draft.trainer.startswith("trl."):
        return None
    return draft.trainer.removeprefix("trl.").removesuffix("Trainer")


def _trl_defaults(draft: Draft) -> Given:
    values = vocabulary.trl_defaults(draft.python)
    if _trl_trainer(draft) != "SFT":
        values.pop("loss_type", None)
    has_own_limit = any(name in draft.given for name in vocabulary.NAMES["seq_len"].names)
    if has_own_limit or _trl_trainer(draft) in vocabulary.GENERATING_TRAINERS:
        del values["max_length"]
    return {name: _trl_default(draft, value) for name, value in values.items()}


def _trl_default(draft: Draft, value: Any) -> Setting:
    return Setting(value, Source("default", "TRL")).guessed(not draft.has_seen("trl"))


def _drop_vague_model(draft: Draft) -> None:
    """Forget a model that only a flag such as --model names, unless it looks like a Hub id or a folder."""
    model = draft.settings.get("model")
    if model is None or model.certain:
        return
    by_vague_flag = model.source.where.startswith("--") and key_of(model.source.where) in VAGUE_MODEL_FLAGS
    if by_vague_flag and "/" not in model.value and not os.path.isdir(draft.environ.path(model.value)):
        del draft.settings["model"]


def _read_split_length(draft: Draft, given: Given) -> None:
    """Add the limits of source and target. That is a guess, since an encoder-decoder would keep them apart."""
    source = first(given, vocabulary.SOURCE_LENGTHS, positive)
    target = first(given, vocabulary.TARGET_LENGTHS, positive)
    if source and target and "seq_len" not in draft.settings:
        draft.derive("seq_len", source.value + target.value, source.guessed())


def _read_generated_length(draft: Draft, given: Given) -> None:
    """Add the limits of GRPO's prompt and completion."""
    prompt = first(given, ["max_prompt_length"], positive)
    completion = first(given, ["max_completion_length"], positive)
    is_only_limit = bool(completion) and "seq_len" not in draft.settings and not draft.has_recipe
    if _trl_trainer(draft) not in ("GRPO", "RLOO") and not is_only_limit:
        return
    usual = vocabulary.GENERATED_HALVES
    length = prompt.value if prompt else usual["max_prompt_length"]
    length += completion.value if completion else usual["max_completion_length"]
    both_certain = all(half and half.certain for half in (prompt, completion))
    basis = completion or prompt or Setting(None, Source("default", "TRL"))
    draft.derive("seq_len", length, basis.guessed(not both_certain))


def _guess_packing(draft: Draft) -> None:
    """Take block_size to mean text that is joined into full blocks, unless the script shows otherwise."""
    script_shows_packing = draft.script is not None and "packed" in draft.script.values
    has_blocks = draft.argument("block_size") and not script_shows_packing
    if has_blocks or draft.argument("group_texts"):
        draft.settings.setdefault("packed", Setting(True, Source("guess", "block_size")))


def _read_loss(draft: Draft, given: Given) -> None:
    """Find a fused loss. Newer TRL has one whatever the arguments say."""
    loss = given.get("loss_type")
    if loss and loss.value == "chunked_nll":
        draft.derive("fused_loss", True, loss)
    if _trl_trainer(draft) in vocabulary.TRL_FUSING_TRAINERS and versions.TRL_FUSES_LOSSES.holds_for(draft.python):
        draft.take("fused_loss", _trl_default(draft, True))


def _read_schedule(draft: Draft, given: Given) -> None:
    """Read whether the job saves and evaluates on its way."""
    if when := given.get("save_strategy"):
        draft.derive("saves_checkpoints", when.value not in ("no", False), when)
    if switched_on(given, "do_eval", "eval_strategy", "evaluation_strategy"):
        draft.take("eval_batch", first(given, ["per_device_eval_batch_size"], positive))


def _read_tuning(draft: Draft, given: Given) -> None:
    choice = first(given, vocabulary.LORA_CHOICES, _lowered)
    method = choice.value if choice else None
    switch = first(given, vocabulary.LORA_SWITCHES, vocabulary.switch)
    bits = _quantization_bits(given)
    if bits or method == "qlora":
        draft.derive("tuning", "qlora", bits or choice)
        draft.take("quantization_bits", bits)
    elif method == "full":
        draft.derive("tuning", "full", choice)
    elif method in ("lora", "dora"):
        draft.derive("tuning", "lora", choice)
    elif switch:
        draft.derive("tuning", "lora" if switch.value else "full", switch)
    else:
        draft.derive("tuning", "lora", draft.settings.get("lora_rank"))
    if "tuning" in draft.settings and not draft.has_recipe:  # only the script's own calls can confirm it
        draft.settings["tuning"] = draft.settings["tuning"].guessed()


def _lowered(value: object) -> str | None:
    return value.lower() if isinstance(value, str) else None


def _quantization_bits(given: Given) -> Setting | None:
    if four := switched_on(given, *vocabulary.FOUR_BITS):
        return Setting(4, four.source)
    if eight := switched_on(given, *vocabulary.EIGHT_BITS):
        return Setting(8, eight.source)
    return first(given, ("quantization_bit", "bits", "quant_bits"), lambda bits: bits if bits in (4, 8) else None)


def _read_precision(draft: Draft, given: Given) -> None:
    """Read each way of setting a precision. The later overrules the earlier."""
    if "bf16" in given and "fp16" in given:
        draft.derive("precision", "fp32", given["bf16"].guessed(not given["fp16"].certain))
    launched = draft.job.env.get("ACCELERATE_MIXED_PRECISION")
    if draft.job.accelerate and draft.job.accelerate.mixed_precision:
        launched = draft.job.accelerate.mixed_precision
    if precision := vocabulary.dtype(launched):
        draft.take("precision", draft.from_accelerate(precision, "ACCELERATE_MIXED_PRECISION"))
    draft.take("precision", first(given, ("mixed_precision", "precision", "param_dtype"), vocabulary.dtype))
    draft.derive("precision", "bf16", switched_on(given, "bf16", "use_bf16"))
    draft.derive("precision", "fp16", switched_on(given, "fp16", "use_fp16"))
    pure = switched_on(given, "pure_bf16", "fsdp_config.pure_bf16")
    draft.derive("precision", "bf16", pure)
    draft.derive("pure", True, pure)


def _read_data(draft: Draft, given: Given) -> None:
    """Collect what looks like a file: the same flags also take the names of data sets."""
    files: list[str] = []
    basis = None
    for name in vocabulary.DATA:
        if name not in given:
            continue
        value = given[name].value
        for item in value if isinstance(value, list) else [value]:
            if _is_data_file(item):
                files.append(item)
                basis = basis or given[name].guessed(not draft.has_recipe)
    draft.derive("data_files", tuple(files), basis)


def _is_data_file(value: object) -> bool:
    """Say whether this names one local file, and is no pattern, list or URL."""
    return isinstance(value, str) and value.endswith(vocabulary.DATA_SUFFIXES) and not set(value) & set("*?[{,:")


def _read_unmodelled(draft: Draft, given: Given) -> None:
    launch = draft.job.accelerate
    sizes = dict(given)
    if launch:
        for name, size in launch.parallelism.items():
            sizes[name.removeprefix("parallelism_config_")] = draft.from_accelerate(size, name)
    features = {kind: first(sizes, names, _above_one) for kind, names in PARALLELISM.items()}
    features["vLLM"] = switched_on(given, "use_vllm")
    if launch and launch.distributed_type == "MEGATRON_LM":
        features["Megatron-LM"] = draft.from_accelerate(True, "")
    used = [kind for kind, setting in features.items() if setting]
    if used:
        draft.derive("unmodelled", tuple(used), features[used[0]])


def _above_one(size: object) -> object:
    if str(size).isdigit() and str(size) not in ("0", "1"):
        return size
    return None
