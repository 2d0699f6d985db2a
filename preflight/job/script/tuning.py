"""What part of the model is trained: all of it, or adapters, perhaps over quantised weights."""

from preflight.facts.training import Setting, Source
from preflight.job import vocabulary
from preflight.job.script.evidence import ScriptEvidence
from preflight.job.script.flow import LibraryCall
from preflight.job.script.modules import FAMILIAR
from preflight.job.script.unfollowed import is_part
from preflight.job.script.values import Either, LibraryObject, options, truth

ADAPTERS = ("get_peft_model", "inject_adapter_in_model", "add_adapter", "load_adapter")
TRAINING_WORDS = (b"backward", b"optim", b"Trainer", b".fit(")
INFERENCE_WORDS = (b".generate(", b"no_grad", b"inference_mode")


def read_tuning(evidence: ScriptEvidence, load: LibraryCall, sure: bool) -> None:
    """Record whether the loaded model is tuned in full, with LoRA or with QLoRA."""
    _read_foreign_wrapper(evidence, load)
    trainer = evidence.trainer
    adapters = [call for call in evidence.calls if _adapts(call, load)]
    if trainer and truth(trainer.get("peft_config")) is not False:
        adapters.append(trainer)
    if not adapters:
        evidence.take("tuning", load, "full", sure=sure and not _may_be_partly_frozen(evidence, load))
        _read_freezing(evidence, load)
        _read_inference(evidence, load)
        return
    _read_lora_config(evidence)
    adapter = max(adapters, key=lambda call: call.reach.certain)
    if _adapter_is_unasked(evidence, adapter):
        evidence.take("tuning", adapter, "full", sure=False)
        return
    surely_adapts = adapter is not trainer or bool(truth(adapter.get("peft_config")))
    evidence.take("tuning", adapter, "lora", sure=surely_adapts)
    _read_quantization(evidence, load, adapter, surely_adapts)


def _may_be_partly_frozen(evidence: ScriptEvidence, load: LibraryCall) -> bool:
    if evidence.reader.freezes or evidence.reader.unread or evidence.model_changer:
        return True
    return any(_may_change(call, load) for call in evidence.calls)


def _read_freezing(evidence: ScriptEvidence, load: LibraryCall) -> None:
    """Record that the whole model is frozen. What is trained is then something small that we didn't see."""
    whole = (load.result.name, f"{load.result.name}.base_model", f"{load.result.name}.model")
    for call in evidence.named("requires_grad_"):
        owner = call.target.owner
        freezes = call.reach.certain and call.get("requires_grad", 0) is False
        if freezes and is_part(owner, load.result) and owner.name in whole:
            _add_unmodelled(evidence, "frozen layers", call)
            return


def _read_foreign_wrapper(evidence: ScriptEvidence, load: LibraryCall) -> None:
    """Record that the Trainer gets another library's object around the model, which may train any part of it."""
    trained = evidence.trainer.get("model", 0) if evidence.trainer else None
    for call in evidence.calls:
        is_foreign = call.library != "?" and call.library not in FAMILIAR
        if is_foreign and call.result is trained and trained is not load.result and load.result in call.exposed:
            _add_unmodelled(evidence, f"{call.library}'s wrapper of the model", call)
            return


def _read_inference(evidence: ScriptEvidence, load: LibraryCall) -> None:
    """Record that the script only runs the model, where all of it was read and nothing in it trains."""
    reader = evidence.reader
    may_train = evidence.trainer or reader.unread or evidence.model_changer or reader.modules.mention(*TRAINING_WORDS)
    if not may_train and reader.modules.mention(*INFERENCE_WORDS):
        _add_unmodelled(evidence, "a run without training", load)


def _add_unmodelled(evidence: ScriptEvidence, feature: str, call: LibraryCall) -> None:
    earlier = evidence.values["unmodelled"].value if "unmodelled" in evidence.values else ()
    evidence.values["unmodelled"] = Setting((*earlier, feature), Source("script", call.where))


def _read_lora_config(evidence: ScriptEvidence) -> None:
    configs = evidence.named("LoraConfig")
    if not configs:
        return
    config = configs[0]
    is_only_one = len(configs) == 1
    evidence.take("lora_rank", config, config.get("r", default=8), vocabulary.positive, is_only_one, "r")
    targets = config.get("target_modules")
    evidence.take("lora_targets", config, targets, vocabulary.targets, is_only_one, "target_modules")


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
    if evidence.is_probably_off(vocabulary.FOUR_BITS + vocabulary.EIGHT_BITS):
        evidence.doubt("tuning")
        return
    given = load.get("quantization_config")
    configs = [config.attrs for config in options(given) if isinstance(config, LibraryObject)]
    for keywords in (*configs, load.keywords):
        for bits in (4, 8):
            asked = truth(keywords.get(f"load_in_{bits}bit", False))
            if asked is False:
                continue
            sure = sure and asked is True and not isinstance(given, Either)
            evidence.take("tuning", adapter, "qlora", sure=sure)
            evidence.take("quantization_bits", load, bits, sure=sure)
            evidence.take("double_quantization", load, keywords.get("bnb_4bit_use_double_quant"), bool, sure)
            return
    if truth(given) is not False:
        evidence.doubt("tuning")


def _adapts(call: LibraryCall, load: LibraryCall) -> bool:
    """Whether a call adds an adapter to the loaded model."""
    wraps = call.library == "peft" and call.name == "from_pretrained"
    if call.name not in ADAPTERS and not wraps:
        return False
    return call is load or load.result in (call.target.owner, *options(call.get("model", 0)))


def _may_change(call: LibraryCall, load: LibraryCall) -> bool:
    """Whether the call may freeze the model, or adapt it where we can't see."""
    if "freeze" in call.name or "adapter" in call.name or (call.name == "requires_grad_" and call.args != [True]):
        return True
    return call.library == "peft" and load.result in call.possible_arguments()
