"""Whether the script turns gradient checkpointing on by itself."""

from preflight.facts.training import Setting, Source
from preflight.job import vocabulary
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.values import truth


def read_checkpointing(evidence: ScriptEvidence) -> None:
    """Record the surest sign of it, if there is any."""
    field = "gradient_checkpointing"
    found = []
    if where := evidence.reader.sets_checkpointing:
        found.append(Setting(not evidence.is_probably_off(vocabulary.NAMES[field].names), Source("guess", where)))
    for call in evidence.calls:
        turns_on = _turns_checkpointing_on(call)
        if call.name == "gradient_checkpointing_disable":
            found = [each.guessed() for each in found]
        elif turns_on is not False:
            found.append(setting(evidence.is_likely(call, field), call).guessed(turns_on is None))
    if found:
        evidence.values[field] = max(found, key=lambda each: (each.certain, each.value))


def _turns_checkpointing_on(call: LibraryCall) -> bool | None:
    """Whether a call turns it on; None where it may."""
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
