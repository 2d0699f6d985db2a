"""The plain fields of `Training`, from what was given under any of their names."""

import os

from preflight.facts.training import Dialect, Setting, Source
from preflight.job import vocabulary as words
from preflight.job.training.draft import Draft
from preflight.job.vocabulary import first, switched_on
from preflight.knowledge import versions

VAGUE_MODEL_FLAGS = ("model", "model_name", "model_path", "model_dir")  # may be "resnet50", or an output
PARALLELISM = {
    "tensor parallelism": "tp_size tensor_parallel_size tensor_model_parallel_size",
    "pipeline parallelism": "pp_size pipeline_parallel_size pipeline_model_parallel_size",
    "sequence parallelism": "cp_size sp_size context_parallel_size sequence_parallel_size",
}
TURNED_ON_BY_EITHER = ("gradient_checkpointing", "fused_loss")  # by the Trainer's argument, or by a call
DECIDED_BY_THE_SCRIPT = ("micro_batch", "optimizer")  # its own loader or optimizer need not obey the flag


def read(draft: Draft) -> None:
    given = defaults(draft) | {name: each for name, each in draft.given.items() if each.value is not None}
    for field, (convert, names) in words.NAMES.items():
        draft.set(field, first(given, names, convert))
    model = draft.values.get("model")
    vague = model and not model.certain and model.source.where.replace("-", "_")[2:] in VAGUE_MODEL_FLAGS
    if model and vague and "/" not in model.value and not os.path.isdir(draft.environ.path(model.value)):
        del draft.values["model"]
    halves = [first(given, names, words.positive) for names in words.LENGTH_HALVES]
    if "seq_len" not in draft.values and halves[0] and halves[1]:  # an encoder-decoder would keep them apart
        draft.values["seq_len"] = Setting(halves[0].value + halves[1].value, halves[0].source).guessed()
    if "attention" not in draft.values:
        draft.set("attention", switched_on(given, words.FLASH_SWITCHES), "flash")
    _read_generated_length(draft, given)
    script_shows_packing = draft.script is not None and "packed" in draft.script.values
    if draft.argument("group_texts") or (draft.argument("block_size") and not script_shows_packing):
        draft.values.setdefault("packed", Setting(True, Source("guess", "block_size")))
    draft.set("fused_loss", first(given, "loss_type", lambda kind: kind == "chunked_nll" or None))
    _read_trl_loss(draft)
    draft.set("saves_checkpoints", first(given, "save_strategy", lambda when: when not in ("no", False)))
    if switched_on(given, "do_eval") or switched_on(given, "eval_strategy evaluation_strategy"):
        draft.set("eval_batch", first(given, "per_device_eval_batch_size", words.positive))
    _read_tuning(draft, given)
    _read_precision(draft, given)
    _read_data(draft, given)
    _read_unmodelled(draft, given)


def _read_generated_length(draft: Draft, given: dict[str, Setting]) -> None:
    """GRPO's sequences are a prompt and its completion."""
    trainer = draft.script.trainer if draft.script else None
    halves = {name: first(given, name, words.positive) for name in words.GENERATED_HALVES}
    only_length = halves["max_completion_length"] and "seq_len" not in draft.values and not draft.recipe
    if trainer not in ("trl.GRPOTrainer", "trl.RLOOTrainer") and not only_length:
        return
    length = sum(half.value if half else words.GENERATED_HALVES[name] for name, half in halves.items())
    basis = halves["max_completion_length"] or halves["max_prompt_length"]
    source = basis.source if basis else Source("default", "TRL")
    draft.values["seq_len"] = Setting(length, source).guessed(
        not all(half and half.certain for half in halves.values())
    )


def defaults(draft: Draft) -> dict[str, Setting]:
    """Those of the Trainer that is seen to run the job."""
    trainer = draft.script.trainer if draft.script else None
    if not trainer:
        return {}
    found = {name: Setting(value, Source("default", "Trainer")) for name, value in words.TRAINER_DEFAULTS.items()}
    if trainer.startswith("trl."):
        version = draft.version("trl")
        for since, name, value in words.TRL_DEFAULTS:
            if (version or since) >= since and (name != "loss_type" or trainer == "trl.SFTTrainer"):
                found[name] = Setting(value, Source("default", "TRL")).guessed(version is None)
        del found["learning_rate"]  # each trainer has its own
        generates = trainer.removeprefix("trl.").removesuffix("Trainer") in words.GENERATING_TRAINERS
        if generates or any(name in draft.given for name in words.NAMES["seq_len"][1].split()):
            del found["max_length"]
        if switched_on(draft.given, "fp16"):
            found["bf16"] = found["bf16"]._replace(value=False)
    return {name: each.guessed(not draft.complete or name in draft.given) for name, each in found.items()}


def _read_trl_loss(draft: Draft) -> None:
    """Newer TRL fuses the loss whatever the arguments say. A version that was not seen is taken to be current."""
    trainer = draft.script.trainer if draft.script else None
    if trainer not in [f"trl.{name}Trainer" for name in words.TRL_FUSING_TRAINERS]:
        return
    version = draft.version("trl")
    if version is None or version >= words.TRL_FUSES_LOSSES:
        draft.set("fused_loss", Setting(True, Source("default", "TRL")).guessed(version is None))


def _read_tuning(draft: Draft, given: dict[str, Setting]) -> None:
    choice = first(given, words.LORA_CHOICES, lambda value: str(value).lower() if isinstance(value, str) else None)
    switch = first(given, words.LORA_SWITCHES, words.switch)
    bits = first(given, "quantization_bit bits quant_bits", lambda bits: bits if bits in (4, 8) else None)
    for names, width in ((words.EIGHT_BITS, 8), (words.FOUR_BITS, 4)):
        bits = on._replace(value=width) if (on := switched_on(given, names)) else bits
    if bits or (choice and choice.value == "qlora"):
        draft.set("tuning", bits or choice, "qlora")
        draft.set("quantization_bits", bits)
    elif choice and choice.value in ("full", "lora", "dora"):
        draft.set("tuning", choice, "full" if choice.value == "full" else "lora")
    elif switch:
        draft.set("tuning", switch, "lora" if switch.value else "full")
    else:
        draft.set("tuning", draft.values.get("lora_rank"), "lora")
    if "tuning" in draft.values and not draft.recipe:  # only the script's own calls can confirm it
        draft.values["tuning"] = draft.values["tuning"].guessed()


def _read_precision(draft: Draft, given: dict[str, Setting]) -> None:
    """The later overrules the earlier."""
    if "bf16" in given and "fp16" in given:
        draft.set("precision", given["bf16"].guessed(not given["fp16"].certain), "fp32")
    mixed = draft.job.accelerate and draft.job.accelerate.mixed_precision
    if precision := words.dtype(mixed or draft.job.env.get("ACCELERATE_MIXED_PRECISION")):
        draft.set("precision", draft.launched(precision, "ACCELERATE_MIXED_PRECISION"))
    draft.set("precision", first(given, "mixed_precision precision param_dtype", words.dtype))
    for name in ("bf16", "fp16"):
        draft.set("precision", switched_on(given, f"{name} use_{name}"), name)
    if pure := switched_on(given, "pure_bf16 fsdp_config.pure_bf16"):
        draft.set("precision", pure, "bf16")
        draft.set("pure", pure, True)


def _read_data(draft: Draft, given: dict[str, Setting]) -> None:
    """Only what looks like a file: the same flags also take the names of data sets."""
    found = [
        (file, given[name])
        for name in words.DATA.split()
        if name in given
        for file in (given[name].value if isinstance(given[name].value, list) else [given[name].value])
        if isinstance(file, str) and file.endswith(words.DATA_SUFFIXES) and not set(file) & set("*?[{,:")
    ]
    if found:
        draft.set("data_files", found[0][1].guessed(not draft.recipe), tuple(file for file, _ in found))


def _read_unmodelled(draft: Draft, given: dict[str, Setting]) -> None:
    layout = draft.job.accelerate.parallelism if draft.job.accelerate else {}
    sizes = {name.removeprefix("parallelism_config_"): draft.launched(size, name) for name, size in layout.items()}
    found = {
        kind: first(given | sizes, names, lambda size: (str(size).isdigit() and str(size) not in ("0", "1")) or None)
        for kind, names in PARALLELISM.items()
    } | {"vLLM": switched_on(given, "use_vllm")}
    if draft.job.accelerate and draft.job.accelerate.distributed_type == "MEGATRON_LM":
        found["Megatron-LM"] = draft.launched(True, "")
    draft.set("unmodelled", next(filter(None, found.values()), None), tuple(kind for kind in found if found[kind]))


def read_script(draft: Draft) -> None:
    """What the script is seen to do overrules a flag. What it only may do fills a gap."""
    for field, each in draft.script.values.items() if draft.script else ():
        read = draft.values.get(field)
        if field == "unmodelled":
            draft.set(field, each, (*(draft.value(field) or ()), *each.value))
        elif field in ("strategy", "precision") and read and read.value not in ("ddp", "fp32"):
            draft.set(field, each if each.certain and each.value not in ("ddp", "fp32") else None)
        elif field == "gradient_checkpointing" and read and read.value and not each.certain:
            continue  # it is on either way
        elif each.certain or read is None or read.source.kind == "default":
            spelling = each.spelling or (read.spelling if read and read.value == each.value else None)
            draft.set(field, each._replace(spelling=spelling))
        elif field in TURNED_ON_BY_EITHER and not read.value and read.certain:
            draft.set(field, each)
        elif field in DECIDED_BY_THE_SCRIPT and each.value != read.value:
            draft.set(field, read.guessed())
    if draft.script and draft.script.model_changer:
        _doubt_the_model(draft, draft.script.model_changer)


def _doubt_the_model(draft: Draft, where: str) -> None:
    """Code that was not followed may cast, freeze, quantise or patch the model. It is not taken to undo a saving."""
    for field in ("weights_dtype", "tuning", "attention", *TURNED_ON_BY_EITHER):
        read = draft.values.get(field)
        if read and read.certain and read.value not in (True, "flash", "qlora"):
            draft.values[field] = read._replace(source=Source("guess", where))


def settle(draft: Draft) -> None:
    """What follows from the rest."""
    weights = draft.values.get("weights_dtype")
    if weights and weights.value in ("fp16", "bf16") and "pure" not in draft.values:
        precision = draft.values.get("precision")
        if precision is None or (precision.value == "fp32" and precision.source.kind != "option"):
            basis = weights.guessed(not (precision and precision.certain))
            draft.set("precision", basis, weights.value)
            draft.set("pure", basis, True)
    if draft.script and draft.script.changes_folder:  # a relative path may then mean another file
        for field in draft.values.keys() & {"model", "output_dir", "data_files"}:
            draft.values[field] = draft.values[field].guessed(draft.values[field].source.kind != "option")
    if draft.recipe or _surely_unsharded(draft):
        draft.values.setdefault("strategy", Setting("ddp", Source("default")))
    if "strategy" in draft.values:
        draft.values.setdefault(
            "offload", Setting("none", Source("default")).guessed(not draft.values["strategy"].certain)
        )


def _surely_unsharded(draft: Draft) -> bool:
    script = draft.script
    if not script or script.unread or script.model_changer or script.deepspeed or draft.value("unmodelled"):
        return False
    asked = [draft.given[name] for name in ("fsdp", "deepspeed") if name in draft.given]
    seen = draft.complete if script.trainer else script.uses_accelerate
    switched = any(name.startswith("ACCELERATE_USE_") for name in script.environment)
    return seen and not switched and all(each.certain and not each.value for each in asked)


def dialect(draft: Draft) -> Dialect:
    """How a script's job would set what it leaves alone."""
    pattern = draft.script.argument_spelling if draft.script else None
    has_liger = versions.TRAINER_HAS_LIGER.holds_for(draft.python)
    return Dialect(
        script_read=draft.script is not None,
        fields={"fused_loss": pattern.named("use_liger_kernel")} if pattern and has_liger else {},
        trainer=pattern,
        dtype_keyword="dtype" if versions.DTYPE_IS_THE_KEYWORD.holds_for(draft.python) else "torch_dtype",
    )
