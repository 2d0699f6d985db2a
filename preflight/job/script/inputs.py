"""The script's data, tokenizer and checkpoint. The readers of the first two load only for a script that has them."""

from preflight.facts.inputs import DataPlan, Inputs, Resume
from preflight.job import vocabulary
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.values import ABSENT, options, short_name

DATA_LIBRARIES = {"datasets", "pandas", "json"}
RESUMING_METHODS = ("train", "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_inner_training_loop")
RESUME = "resume_from_checkpoint"


def read_inputs(evidence: ScriptEvidence) -> Inputs:
    """Say what the script reads. Call it after the model and the Trainer's arguments were recorded."""
    if evidence.named("chdir"):  # then any relative path may mean another file
        return Inputs()
    data = DataPlan()
    if any(call.library in DATA_LIBRARIES for call in evidence.calls):
        from preflight.job.script.data import find_sources

        data = DataPlan(find_sources(evidence))
    tokenizer = None
    has_trl = evidence.trainer is not None and evidence.trainer.library == "trl"
    if has_trl or any("Tokenizer" in call.target.name for call in evidence.named("from_pretrained")):
        from preflight.job.script.tokenizer import find_use

        tokenizer = find_use(evidence)
    return Inputs(data, tokenizer, _find_resume(evidence), _uses_peft(evidence))


def may_write_before(evidence: ScriptEvidence, load: LibraryCall) -> bool:
    """Whether the script may write, fetch or unpack any file before this call."""
    for call in evidence.calls[: evidence.calls.index(load)]:
        if call.target.name.startswith(
            ("os.system", "os.rename", "os.replace", "os.symlink", "subprocess.", "shutil.")
        ):
            return True
        if call.name == "open" and call.get("mode", 1, "r") not in ("r", "rb", "rt"):
            return True
        if any(word in call.name for word in ("download", "extract", "retrieve", "write", "save", "unpack")):
            return True
        if call.name in ("to_json", "to_csv", "to_parquet", "train") and call.library != "torch":
            return True
    return False


def _uses_peft(evidence: ScriptEvidence) -> bool:
    """Whether the one LoraConfig meets the one model, to which the script has added no module."""
    configs = evidence.named("LoraConfig")
    if len(configs) != 1 or configs[0].library != "peft" or configs[0].get("target_parameters") is not None:
        return False
    config = configs[0]
    is_changed = config.result.attrs.get("target_modules") is not config.get("target_modules")
    builds_modules = any(call.target.name.startswith("torch.nn.") and "Linear" in call.name for call in evidence.calls)
    return not is_changed and not builds_modules and not evidence.model_changer and not evidence.reader.unread


def _find_resume(evidence: ScriptEvidence) -> Resume | None:
    """Find what the Trainer's `train` is given. The argument of that name has no effect unless it is handed on."""
    trainer = evidence.trainer
    if trainer is None or trainer.library not in ("transformers", "trl"):
        return None
    own_class = trainer.result.cls
    if own_class and any(own_class.member(name) is not ABSENT for name in RESUMING_METHODS):
        return None
    call = next((call for call in evidence.named("train") if call.target.owner is trainer.result), None)
    if call is None or call.get(RESUME, 0) is None or may_write_before(evidence, call):
        return None

    given = call.get(RESUME, 0)
    possible = [option for option in options(given) if option is not None and option is not False]
    if len(possible) != 1:
        return None
    if short_name(possible[0]) == "get_last_checkpoint":
        search = next((each for each in evidence.calls if each.result is possible[0]), None)
        folder = search.get("folder", 0) if search else None
        return Resume(str(folder), certain=False, newest=True, optional=True) if isinstance(folder, str) else None

    asked = setting(given, call, key=RESUME)
    is_conditional = not asked.certain  # as on whether the checkpoint is there
    if asked.value is True:
        output = evidence.arguments.get("output_dir")
        if output is None or not output.certain or not vocabulary.text(output.value):
            return None
        return Resume(str(output.value), asked.certain, newest=True, optional=is_conditional)
    if not isinstance(asked.value, str) or not asked.value:
        return None
    evidence.arguments[RESUME] = asked  # so that a fix changes it where it is set
    return Resume(asked.value, asked.certain, optional=is_conditional)
