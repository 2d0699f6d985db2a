"""From the calls that the reader saw, what the script trains and how."""

from typing import Any

from preflight.facts.training import Fsdp, Setting, Source
from preflight.job import vocabulary
from preflight.job.arguments import file_settings, literally
from preflight.job.script import values
from preflight.job.script.flow import Call
from preflight.job.script.modules import FAMILIAR
from preflight.job.script.parsers import is_arguments
from preflight.job.script.reader import Reader
from preflight.job.script.values import ABSENT, MORE, Thing, options

NOT_MODELS = ("Tokenizer", "Processor", "Config", "Extractor", "Scheduler")
LANGUAGE_MODELS = (
    "CausalLM",
    "LMHead",
    "ConditionalGeneration",
    "ImageTextToText",
    "Seq2Seq",
    "Vision2Seq",
    "Language",
)
ADAPTERS = ("get_peft_model", "inject_adapter_in_model", "add_adapter", "load_adapter")
OBJECTIVES = {"": "sft", "Seq2Seq": "sft", "SFT": "sft", "CPO": "orpo", "RLOO": "grpo", "GKD": "distill"}
OBJECTIVES |= {name: name.lower() for name in ("DPO", "KTO", "ORPO", "GRPO", "PPO", "Reward")}
SHARDING = {"FULL_SHARD": "full", "SHARD_GRAD_OP": "grad_op", "HYBRID_SHARD": "hybrid", "NO_SHARD": "none"}
OPTIMIZERS = {
    "torch.AdamW": "adamw_torch",
    "torch.Adam": "adamw_torch",
    "torch.SGD": "sgd",
    "transformers.Adafactor": "adafactor",
    "bitsandbytes.AdamW8bit": "adamw_bnb_8bit",
    "bitsandbytes.Adam8bit": "adamw_bnb_8bit",
    "bitsandbytes.PagedAdamW8bit": "paged_adamw_8bit",
}


class Evidence:
    def __init__(self, reader: Reader) -> None:
        self.reader, self.calls = reader, reader.calls
        self.values: dict[str, Setting] = {}
        self.arguments: dict[str, Setting] = {}
        self.complete = False
        self.spelling: str | None = None
        trainers = [call for call in self.calls if is_trainer(call)]
        self.trainer = max(trainers, key=lambda call: call.reach.certain, default=None)
        wrapped = self.named("prepare FullyShardedDataParallel fully_shard DistributedDataParallel")
        trained = [call.get("model module", 0) for call in (*trainers, *wrapped)]
        trained += [call.get("model", 1) for call in self.calls if call.target.name == "deepspeed.initialize"]
        loads = [call for call in self.calls if is_load(call)]
        chosen = [call for call in loads if any(call.result in options(model) for model in trained)]
        self.loads = chosen or loads[:1]
        self.sure = len(chosen or loads) == 1 and self.loads[0].reach.certain and (bool(chosen) or not trained)
        if self.trainer:
            self._read_trainer(self.trainer, alone=len(trainers) == 1)
        else:
            self._read_loop()
        self._read_load()
        self._read_strategy()

    def named(self, names: str) -> list[Call]:
        wanted = names.split()
        return [call for call in self.calls if call.name in wanted]

    def take(self, field: str, call: Call, value: Any, read: Any = None, sure: bool = True, key: str = "") -> None:
        self.values[field] = setting(value, call, read, key).guessed(not sure)

    def _read_trainer(self, call: Call, alone: bool) -> None:
        self.take("uses_trainer", call, True)
        known = call.library in ("transformers", "trl")
        objective = OBJECTIVES.get(call.name.removesuffix("Trainer"), "other")
        self.take("objective", call, objective if known else "sft", sure=known)
        given = call.get("args", 1)
        made = next((thing for thing in options(given) if is_arguments(thing)), None)
        if made is None:
            return
        origin = next((each for each in self.calls if each.result is made), call)
        sure = made is given and call.reach.certain and alone
        self.complete = sure and MORE not in made.attrs
        self.spelling = "--{name} {}" if made.parsed else "{name}={}  # " + literally(origin.where)
        typed = file_settings(self.reader.arguments) if self.reader.parsers.opens_config else {}
        if made.parsed and typed and "config" not in self.reader.arguments.flags:
            self.spelling = "{name}: {}  # in " + literally(self.reader.arguments.file or "")
        typed |= self.reader.arguments.flags
        old = {name: call.keywords[name] for name in ("max_seq_length", "packing") if name in call.keywords}
        for name, value in (made.attrs | old).items():
            if isinstance(name, str):
                flagged = name in typed and isinstance(value, bool | float | list) and typed[name].value == value
                read = typed[name] if flagged else setting(value, origin, key=name)
                self.arguments[name] = read.guessed(not sure)

    def _read_loop(self) -> None:
        """What a hand-written training loop chooses."""
        for call in self.calls:
            if optimizer := OPTIMIZERS.get(f"{call.library}.{call.name}"):
                self.take("optimizer", call, optimizer + "_fused" * (call.get("fused") is True))
            elif call.name == "autocast" and call.library == "torch" and values.truth(call.get("enabled", None, True)):
                precision = setting(call.get("dtype", None, "fp16"), call, vocabulary.dtype)
                self.values["precision"] = precision.guessed()
            elif call.name in ("MixedPrecision", "MixedPrecisionPolicy") and call.get("param_dtype"):
                self.take("precision", call, call.get("param_dtype"), vocabulary.dtype)
            elif call.name == "Accelerator" and call.get("mixed_precision") is not None:
                self.take("precision", call, call.get("mixed_precision"), lambda word: vocabulary.dtype(word) or "fp32")
            elif call.name == "DataLoader" and "micro_batch" not in self.values:
                self.take("micro_batch", call, call.get("batch_size", 1, 1), vocabulary.positive, key="batch_size")
                self.take(
                    "loader_workers", call, call.get("num_workers", None, 0), vocabulary.natural, key="num_workers"
                )

    def _read_load(self) -> None:
        call = self.loads[0] if self.loads else None
        name = self.trainer and self.trainer.library == "trl" and self.trainer.get("model", 0)
        if self.trainer and name and all(isinstance(option, str) for option in options(name)):
            call, self.sure = self._load_by_trl(self.trainer, name), self.trainer.reach.certain
            self.loads = [call]
        if call is None:
            return
        sure = self.sure and call.library in ("transformers", "trl", "peft", "liger_kernel")
        name = call.get("pretrained_model_name_or_path model_name", 0)
        self.take("model", call, name, vocabulary.text, self.sure and call.get("subfolder gguf_file") is None)
        for field, key in (("model_revision", "revision"), ("model_cache_dir", "cache_dir")):
            if key in call.keywords:
                self.take(field, call, call.keywords[key], vocabulary.text, self.sure)
        dtype = "dtype" if "dtype" in call.keywords or self.modern else "torch_dtype"
        self.take("weights_dtype", call, call.get("dtype torch_dtype"), vocabulary.load_dtype, sure, dtype)
        self.take("low_cpu_mem_usage", call, call.get("low_cpu_mem_usage"), bool, sure, "low_cpu_mem_usage")
        self.take("device_map", call, values.each(_placement, call.get("device_map")), None, sure)
        kind = call.get("attn_implementation", None, "flash" if call.get("use_flash_attention_2") is True else None)
        config = call.get("config")
        if isinstance(config, Thing) and kind is None:
            kind = config.attrs.get("_attn_implementation", config.attrs.get("attn_implementation"))
        self.take("attention", call, kind, vocabulary.attention, sure, "attn_implementation")
        if not any(word in call.target.name for word in LANGUAGE_MODELS) and call.library != "trl":
            self.take("objective", call, "other", sure=sure)
        self._read_changes(call)
        self._read_tuning(call, sure)

    @property
    def modern(self) -> bool:
        """From transformers 4.56 `dtype` replaces `torch_dtype`."""
        return (self.reader.modules.version("transformers") or (5,)) >= (4, 56)

    def _load_by_trl(self, trainer: Call, name: Any) -> Call:
        """TRL's trainers take a model's name, and load it with `model_init_kwargs`."""
        made = trainer.get("args", 1)
        given = made.attrs.get("model_init_kwargs") if isinstance(made, Thing) else None
        keywords = dict(given) if isinstance(given, dict) else {} if given is None else {MORE: MORE}
        if (self.reader.modules.version("trl") or (1,)) >= vocabulary.TRL_LOADS_FP32 and "torch_dtype" not in keywords:
            unset = isinstance(keywords.get("dtype"), Thing) and keywords["dtype"].name.endswith("ModelConfig().dtype")
            keywords |= {"dtype": "fp32"} if unset or not {"dtype", MORE} & keywords.keys() else {}
        keywords |= {key: trainer.keywords[key] for key in ("quantization_config",) if key in trainer.keywords}
        return Call(Thing("trl.from_pretrained"), [name], keywords, trainer.where, trainer.reach)

    def _read_changes(self, load: Call) -> None:
        """What is done to the model after its load."""
        for call in self.calls:
            if call.name in ("gradient_checkpointing_enable", "apply_activation_checkpointing"):
                self.take("gradient_checkpointing", call, True)
            elif call.name == "prepare_model_for_kbit_training" and call.get("use_gradient_checkpointing") is None:
                self.take("gradient_checkpointing", call, True, sure=False)
            elif call.library == "liger_kernel":
                self.take("fused_loss", call, True)
            elif call.name == "ConstantLengthDataset" or call.keywords.get("padding") == "max_length":
                self.take("packed", call, True, sure=False)
                if isinstance(length := call.get("max_length seq_length"), int):
                    self.take("seq_len", call, length, vocabulary.positive, sure=False, key="max_length")
            elif call.target.owner is load.result and call.name in ("half", "bfloat16", "float", "to"):
                casts = [call.name, *call.args, call.get("dtype")]
                if cast := next(filter(None, (vocabulary.dtype(c) for c in casts if isinstance(c, str))), None):
                    self.take("weights_dtype", call, cast, sure=False)

    def _read_tuning(self, load: Call, sure: bool) -> None:
        adapted = [
            call
            for call in self.calls
            if call.name in ADAPTERS
            or (call.library == "peft" and call.name == "from_pretrained" and "Config" not in call.target.name)
        ]
        adapted = [
            call
            for call in adapted
            if call is load or load.result in (call.target.owner, *options(call.get("model", 0)))
        ]
        config = self.trainer and self.trainer.get("peft_config")
        if self.trainer and values.truth(config) is not False:
            adapted.append(self.trainer)
        if not adapted:
            hidden = self.reader.freezes or self.reader.unread or any(self._may_change(c, load) for c in self.calls)
            self.take("tuning", load, "full", sure=sure and not hidden)
            return
        call = max(adapted, key=lambda each: each.reach.certain)
        sure = call is not self.trainer or bool(values.truth(config))
        self.take("tuning", call, "lora", sure=sure)
        for made in self.named("LoraConfig")[:1]:
            self.take("lora_rank", made, made.get("r", None, 8), vocabulary.positive, key="r")
            self.take("lora_targets", made, made.get("target_modules"), vocabulary.targets)
        quantized = load.get("quantization_config")
        for config in (*options(quantized), Thing("", load.keywords)):
            for bits in (4, 8) if isinstance(config, Thing) else ():
                on = values.truth(config.attrs.get(f"load_in_{bits}bit", False))
                if on is not False:
                    certain = sure and bool(on) and not isinstance(quantized, values.Either)
                    self.take("tuning", call, "qlora", sure=certain)
                    self.take("quantization_bits", load, bits, sure=certain)
                    self.take("double_quantization", load, config.attrs.get("bnb_4bit_use_double_quant"), bool, certain)
                    return
        if values.truth(quantized) is not False:
            self.values["tuning"] = self.values["tuning"].guessed()

    def _may_change(self, call: Call, load: Call) -> bool:
        """Whether the call may freeze the model, or adapt it where we can't see."""
        if "freeze" in call.name or (call.name == "requires_grad_" and call.args != [True]):
            return True
        handed = [option for argument in (*call.args, *call.keywords.values()) for option in options(argument)]
        return (call.library not in FAMILIAR or call.library == "peft") and load.result in handed

    def _read_strategy(self) -> None:
        for call in self.named("DistributedDataParallel"):
            self.take("strategy", call, "ddp")
        for call in self.named("FullyShardedDataParallel fully_shard FullyShardedDataParallelPlugin"):
            old = call.name != "fully_shard" and call.get("fsdp_version") != 2
            strategy = call.get("sharding_strategy")
            sharding: Any = SHARDING.get(getattr(strategy, "last", ""), "full")
            wrapped = not old or call.get("auto_wrap_policy") is not None or call.library == "accelerate"
            fsdp = Fsdp(
                version=1 if old else 2,
                sharding=sharding,
                wrapped=wrapped,
                state_dict_type="full" if old else "sharded",
            )
            self.take("strategy", call, "fsdp")
            vague = strategy is not None and getattr(strategy, "last", "") not in SHARDING
            self.values["fsdp"] = self.values["strategy"]._replace(value=fsdp).guessed(vague)
            offload = call.get("cpu_offload offload_policy")
            on = values.truth(
                offload.attrs.get("offload_params", offload.last == "CPUOffloadPolicy")
                if isinstance(offload, Thing)
                else offload
            )
            self.take("offload", call, "all" if on else "none", sure=on is not None)
        for call in self.named("parallelize_module DeepSpeedPlugin"):
            kind = "tensor parallelism" if call.library == "torch" else "a DeepSpeedPlugin made in the script"
            self.values["unmodelled"] = Setting((kind,), Source("script", call.where))
            self.complete = False


def is_trainer(call: Call) -> bool:
    ours = call.library in ("transformers", "trl") or any(map(is_arguments, options(call.get("args", 1))))
    return call.name.endswith("Trainer") and ours


def is_load(call: Call) -> bool:
    kind = call.target.name.removesuffix(".from_pretrained").rpartition(".")[2]
    wraps = call.library == "peft" and not kind.startswith("Auto")
    modelled = "Model" in kind or "For" in kind or "Liger" in kind
    return call.name == "from_pretrained" and modelled and not wraps and not any(word in kind for word in NOT_MODELS)


def setting(value: Any, call: Call, read: Any = None, key: str = "") -> Setting:
    """One constant is certain where its call is. Of several, the first that is set is a guess."""
    known = [option for option in options(value) if option is not ABSENT and values.constant(option)]
    chosen = next((option for option in known if option is not None), None)
    origin = getattr(chosen, "origin", None)
    source = origin.source if origin else Source("script", call.where)
    spelling = origin.spelling if origin else f"{key}={{}}  # {literally(call.where)}" if key else None
    result = values.plain(chosen) if chosen is None or read is None else read(values.plain(chosen))
    sure = call.reach.certain and len(known) == len(options(value)) == 1 and (result is None) == (chosen is None)
    return Setting(result, source, spelling).guessed(not sure)


def _placement(device_map: Any) -> Any:
    if device_map is None or device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return device_map
    if isinstance(device_map, Thing) and device_map.library != "torch" and "get_kbit" not in device_map.name:
        return device_map
    return None if device_map == "cpu" else "device"
