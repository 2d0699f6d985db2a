"""The script's data, tokenizer and checkpoint. The readers of the first two load only for a script that has them."""

import os

from preflight.facts.inputs import DataPlan, Inputs, Resume
from preflight.job import vocabulary
from preflight.job.script.evidence import ScriptEvidence, setting
from preflight.job.script.flow import LibraryCall
from preflight.job.script.libraries.builtin import MAKE_THEIR_PATH
from preflight.job.script.values import ABSENT, UNKNOWN, options, short_name

DATA_LIBRARIES = {"datasets", "pandas", "json"}
RESUMING_METHODS = ("train", "_load_from_checkpoint", "_load_optimizer_and_scheduler", "_inner_training_loop")
MAKE_ANY_FILE = (
    *("os.system", "os.popen", "os.spawn", "subprocess.", "runpy.", "builtins.exec"),
    *("os.link", "os.rename", "os.replace", "os.symlink", "shutil."),
)
FETCHING_WORDS = ("download", "extract", "retrieve", "unpack")
WRITE_THEIR_ARGUMENT = ("to_json", "to_csv", "to_parquet", "save_to_disk", "save_pretrained")
# A script with one of these may declare the argument anew, or convert its text.
CONVERTS_THE_FLAG = (b"resume_from_checkpoint:", b"-resume", b'rue"', b"rue'", b"bool(", b"checkpoint is not None)")
READ_MODES = ("r", "rb", "rt")
RESUME = "resume_from_checkpoint"


def read_inputs(evidence: ScriptEvidence) -> Inputs:
    """Say what the script reads. Call it after the model and the Trainer's arguments were recorded."""
    if evidence.reader.changes_folder or evidence.named("chdir"):  # then any relative path may mean another file
        return Inputs()
    data = DataPlan()
    if any(call.library in DATA_LIBRARIES for call in evidence.calls):
        from preflight.job.script.data import find_plan

        data = find_plan(evidence)
    tokenizer = None
    has_trl = evidence.trainer is not None and evidence.trainer.library == "trl"
    if has_trl or any("Tokenizer" in call.target.name for call in evidence.named("from_pretrained")):
        from preflight.job.script.tokenizer import find_use

        tokenizer = find_use(evidence)
    return Inputs(data, tokenizer, _find_resume(evidence), _uses_peft(evidence), _targets_are_text(evidence))


def may_write_before(evidence: ScriptEvidence, load: LibraryCall, name: str) -> bool:
    """Whether the script may write, fetch or unpack the file or folder of this name before this call."""
    for call in evidence.calls[: evidence.calls.index(load)]:
        if call.target.name.startswith(MAKE_ANY_FILE) or any(word in call.name for word in FETCHING_WORDS):
            return True
        if call.name == "train" and short_name(call.target.owner).endswith("Trainer"):
            return True
        if _may_overlap(_path_written_by(call), name):
            return True
    return False


def _path_written_by(call: LibraryCall) -> object:
    """The path that a call writes: None where it writes none, and UNKNOWN where we can't tell which."""
    if call.target.name == "builtins.open":
        only_reads = call.get("mode", 1, "r") in READ_MODES
        return None if only_reads else call.get("file", 0)
    if call.name in MAKE_THEIR_PATH and isinstance(call.target.owner, str):  # the reader takes a Path for its text
        only_reads = call.name == "open" and call.get("mode", 0, "r") in READ_MODES
        return None if only_reads else call.target.owner
    if call.name in WRITE_THEIR_ARGUMENT:
        return call.get((), 0, UNKNOWN)
    if call.target.name.startswith("sys.std"):
        return None
    if call.name in MAKE_THEIR_PATH or "write" in call.name or "save" in call.name:
        return UNKNOWN
    return None


def _may_overlap(written: object, name: str) -> bool:
    """Whether a path may be this name, a folder above it or a file below it."""
    if written is None:
        return False
    if not isinstance(written, str):
        return True
    if os.path.isabs(written) != os.path.isabs(name) or not set(name).isdisjoint("*?["):
        return True
    one, other = os.path.normpath(written), os.path.normpath(name)
    return one.startswith(other) or other.startswith(one)


def _uses_peft(evidence: ScriptEvidence) -> bool:
    """Whether the one LoraConfig meets the one model, to which the script has added no module."""
    configs = evidence.named("LoraConfig")
    if len(configs) != 1 or configs[0].library != "peft" or configs[0].get("target_parameters") is not None:
        return False
    config = configs[0]
    is_changed = config.result.attrs.get("target_modules") is not config.get("target_modules")
    builds_modules = any(call.target.name.startswith("torch.nn.") and "Linear" in call.name for call in evidence.calls)
    return not is_changed and not builds_modules and not evidence.model_changer and not evidence.reader.unread


def _targets_are_text(evidence: ScriptEvidence) -> bool:
    """Whether LoRA's targets are one string of the script's own. A flag's one word may have become a list."""
    configs = evidence.named("LoraConfig")
    return bool(configs) and type(configs[0].get("target_modules")) is str


def _find_resume(evidence: ScriptEvidence) -> Resume | None:
    """Find what the Trainer's `train` is given. The argument of that name has no effect unless it is handed on."""
    trainer = evidence.trainer
    if trainer is None:
        return _find_loaded_state(evidence)
    if trainer.library not in ("transformers", "trl"):
        return None
    own_class = trainer.result.cls
    if own_class and any(own_class.member(name) is not ABSENT for name in RESUMING_METHODS):
        return None
    call = next((call for call in evidence.named("train") if call.target.owner is trainer.result), None)
    if call is None or call.get(RESUME, 0) is None:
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
    typed = evidence.reader.arguments.words.get(RESUME)
    if asked.value is True and typed and not evidence.reader.modules.mention(*CONVERTS_THE_FLAG, b"checkpoint=True"):
        asked = evidence.reader.arguments.flags[RESUME]._replace(value=typed[0]).guessed(is_conditional)  # it is text
    if asked.value is True:
        output = evidence.arguments.get("output_dir")
        if output is None or not output.certain or not vocabulary.text(output.value):
            return None
        if may_write_before(evidence, call, os.path.join(str(output.value), "checkpoint-")):
            return None
        return Resume(str(output.value), asked.certain, newest=True, optional=is_conditional)
    if not isinstance(asked.value, str) or not asked.value or may_write_before(evidence, call, asked.value):
        return None
    evidence.arguments[RESUME] = asked  # so that a fix changes it where it is set
    return Resume(asked.value, asked.certain, optional=is_conditional)


def _find_loaded_state(evidence: ScriptEvidence) -> Resume | None:
    """Find the folder that a hand-written loop gives to accelerate's load_state."""
    calls = [call for call in evidence.named("load_state") if call.library == "accelerate"]
    if len(calls) != 1 or getattr(calls[0].target.owner, "cls", None):
        return None
    path = calls[0].get("input_dir", 0)
    if not isinstance(path, str) or path.startswith("~") or may_write_before(evidence, calls[0], path):
        return None
    certain = calls[0].reach.certain
    return Resume(str(path), certain, optional=not certain, by_accelerate=True)
