"""Decides whether an error may be our doing, and not the job's."""

import re
from collections.abc import Callable
from pathlib import Path

from preflight.facts.smoke import Crash, Diagnosis, StackFrame, Wait
from preflight.smoke.attempt import DIED_OF_A_SIGNAL, SmokeAttempt, is_meeting

# Errors that name something which isn't there, at any size and on any machine.
MISSING_NAMES = {"AttributeError", "ImportError", "KeyError", "NameError", "SyntaxError", "TypeError"}
# What `explain` calls a fault of the job's own settings, packages or files.
OWN_CAUSES = {"config", "packages", "data", "tokenizer", "resume", "ranks-differ"}
# And what a sandbox, or a machine that isn't the job's, could cause.
OUTSIDE_CAUSES = {"host-oom", "gpu-oom", "shm", "port-in-use", "interface", "unreachable", "disk-full", "open-files"}
GPU_CAUSES = {"too-many-ranks", "driver", "gpu-architecture", "nccl-library", "cuda-toolkit", "precision"}

LAST_WORDS = 4000  # characters of the output that stand for an error which no Python raised
REFUSED_KINDS = {"ConnectionError", "MemoryError", "PermissionError", "ProcessLookupError", "SubprocessError"}
REFUSED_KINDS |= {"TimeoutError", "URLError", "gaierror", "OutOfMemoryError"}
REFUSED = re.compile(
    r"Read-only file system|Network is unreachable|No space left|Permission denied|Operation not permitted|"
    r"Value too large for|Input/output error|resource busy|File too large|Function not implemented|"
    r"cross-device link|name resolution|Name or service not known|Connection ?(refused|Error)|Max retries|"
    r"(could ?n.t|could not|failed to|unable to) (connect|reach)|offline.?mode|outgoing traffic|allocate memory",
    re.I,
)
SHAPES = re.compile(
    r"shape|\bsizes?\b|dimension|\bdims?\b|divisible|multiple of|out of (range|bounds)|mismatch|broadcast|"
    r"hidden_size|heads|\bnan\b|\binf\b|\.safetensors|pytorch_model|miniature-",
    re.I,
)
AMOUNTS = re.compile(
    r"empty|num_samples|\bsizes?\b|length|out of (range|bounds)|samples|\brows\b|larger|fewer|only one class|"
    r"number of classes|least populated|by zero|mismatch|shape",
    re.I,
)
RANKS = re.compile(
    r"world.?size|\branks?\b|divisible|\b(train_|global_|generation_)?batch.?size|mesh|processes|parallel|subgroup|"
    r"devices|GPUs",
    re.I,
)
NEEDS_A_GPU = re.compile(r"cuda|nccl|\bgpus?\b|nvidia|nvml|nvcc|triton|cudnn|cublas|no .{0,20}accelerator", re.I)
STOOD_IN = re.compile(
    r"\bcpu\b|\bdevice|dtype|float16|\bbf16|\bfp16|\bhalf\b|scalar type|flash|quant|bitsandbytes|fsdp|dtensor|gloo",
    re.I,
)
GPU_LIBRARIES = re.compile(
    r"/(torch/(cuda|distributed/(fsdp|tensor|_composable))|bitsandbytes|flash_attn\w*|triton|liger_kernel|vllm|unsloth\w*|"
    r"xformers|apex|transformer_engine|pynvml|deepspeed/(ops|runtime/zero))\b"
)
PASSES_ON = re.compile(r"\b(original|function)\(")  # a line of the hook that only makes the job's own call
SCHEDULERS_VARIABLE = re.compile(r"'(SLURM|OMPI|PMIX?|PBS|LSB|SM|AZ|CUDA)_\w+'")


def innermost(crash: Crash) -> StackFrame | None:
    """Return the frame that raised the error, passing over the hook's wrappers around a call."""
    frames = [frame for frame in crash.frames if frame.owner != "hook" or not PASSES_ON.search(frame.code)]
    return frames[-1] if frames else None


def whole_text(crash: Crash) -> str:
    return "\n".join([crash.error, *crash.causes])


def obstacle(attempt: SmokeAttempt, crash: Crash, diagnosis: Diagnosis, runs_here: bool) -> str:
    """Name what may have stopped the job that no further attempt could take away. Empty if there is nothing."""
    frame = innermost(crash)
    text = whole_text(crash)
    if frame and frame.owner == "hook":
        return "our own hook raised the error"
    if attempt.overflowed:
        return "the job wrote more than the sandbox holds"
    was_killed = crash.message.startswith("killed") or DIED_OF_A_SIGNAL.search(attempt.output)
    if not crash.kinds and was_killed and diagnosis.cause not in OWN_CAUSES:
        return "a signal ended it, and no error says why"
    if not crash.kinds:
        text = attempt.output[-LAST_WORDS:]
    if crash.wanted and crash.wanted.kind == "model" and re.search("offline.?mode|couldn.t connect", text, re.I):
        text = ""  # a path that isn't there, which transformers went on to look for on the Hub
    if REFUSED_KINDS.intersection(crash.kinds) or REFUSED.search(text) or diagnosis.cause in OUTSIDE_CAUSES:
        return f"the sandbox refused {attempt.refused[-1]}" if attempt.refused else "the sandbox may have refused it"
    names_a_displaced_file = not attempt.displaced.isdisjoint(re.split(r"[/\s'\"`,:]+", text))
    may_miss_its_own_file = "sandbox" in attempt.changes and "OSError" in crash.kinds and crash.steps
    if may_miss_its_own_file or (names_a_displaced_file and not _is_missing_name(crash)):
        return "the sandbox sent the job's files to another folder"
    if attempt.launch.plan.device == "cpu" and _needs_a_gpu(attempt, crash, diagnosis):
        return "the run had no GPU"
    if not runs_here and _needs_its_node(crash):
        return "this is not the job's node"
    return ""


def _needs_a_gpu(attempt: SmokeAttempt, crash: Crash, diagnosis: Diagnosis) -> bool:
    if _is_refused_setting(crash) or "ModuleNotFoundError" in crash.kinds:
        return False
    if diagnosis.cause in GPU_CAUSES or NEEDS_A_GPU.search(whole_text(crash)):
        return not _is_missing_keyword(crash)
    frames = [frame for frame in crash.frames if frame.owner != "hook"]
    if frames and NEEDS_A_GPU.search(frames[-1].code) and not _is_missing_name(crash):
        return True
    return any(GPU_LIBRARIES.search(frame.path) for frame in frames[-3:])


def _needs_its_node(crash: Crash) -> bool:
    if "KeyError" in crash.kinds and SCHEDULERS_VARIABLE.fullmatch(crash.message):
        return True
    missing = re.search(r"'(/[^/']+/[^/']+)", crash.message)
    return "OSError" in crash.kinds and missing is not None and not Path(missing[1]).exists()


def _is_refused_setting(crash: Crash) -> bool:
    """Whether a parser of flags or of a config refused what it was given."""
    frame = innermost(crash)
    is_a_parser = frame is not None and frame.path.endswith(("argparse.py", "hf_argparser.py"))
    fills_an_auto = frame is not None and frame.function == "fill_match"  # of a DeepSpeed config, in accelerate
    return is_a_parser or fills_an_auto or "ValidationError" in crash.kinds


def _is_missing_keyword(crash: Crash) -> bool:
    return "TypeError" in crash.kinds and "argument" in crash.message


def _is_missing_name(crash: Crash) -> bool:
    """Whether the error is of a kind that no size or count can cause."""
    if "KeyError" in crash.kinds and crash.message.isdigit():
        return False
    return bool(MISSING_NAMES.intersection(crash.kinds)) and "NoneType" not in crash.message


def _is_deliberate(crash: Crash) -> bool:
    """Whether the script itself found something not as it expects."""
    frame = innermost(crash)
    if frame is None or _is_refused_setting(crash):
        return False
    return frame.owner == "user" and (frame.code.startswith(("raise", "assert")) or _is_bare(crash))


def _is_bare(crash: Crash) -> bool:
    return bool({"AssertionError", "SystemExit"}.intersection(crash.kinds))


def _miniature_may_cause(crash: Crash, diagnosis: Diagnosis) -> bool:
    batch = crash.batch
    if batch and "IndexError" in crash.kinds and (batch.beyond_embedding or batch.beyond_positions):
        return False  # a miniature keeps its vocabulary and its positions
    if _is_missing_name(crash) or diagnosis.cause in OWN_CAUSES - {"resume"}:
        return False
    if crash.stage in ("arguments", "tokenizer", "data") or (crash.wanted and "OSError" in crash.kinds):
        return False
    frame = innermost(crash)
    is_in_the_model = frame is not None and "/modeling_" in frame.path and not frame.code.startswith("raise")
    return _is_bare(crash) or is_in_the_model or crash.stage == "model" or bool(SHAPES.search(whole_text(crash)))


def _rows_may_cause(crash: Crash, diagnosis: Diagnosis) -> bool:
    batch = crash.batch
    if _is_missing_name(crash) or (batch and (batch.beyond_embedding or batch.beyond_positions)):
        return False
    of_amounts = {"IndexError", "KeyError", "StopIteration", "ZeroDivisionError", "AssertionError"}
    return bool(of_amounts.intersection(crash.kinds) or AMOUNTS.search(whole_text(crash)))


def _steps_may_cause(crash: Crash, diagnosis: Diagnosis) -> bool:
    """A longer run leaves more files, logs and variables for the rest of the script."""
    if crash.stage == "evaluation" and not crash.after_training:
        return False
    if "NameError" in crash.kinds:
        return _is_assigned_somewhere(crash)
    frame = innermost(crash)
    is_the_users = frame is not None and frame.owner == "user"
    if "KeyError" in crash.kinds:
        return is_the_users and bool(re.search(r"log|histor|best|state|\d", frame.code if frame else ""))
    if _is_missing_name(crash):
        return False
    is_about_a_file = "OSError" in crash.kinds or bool(re.search(r"checkpoint|None", crash.message))
    return is_the_users or is_about_a_file or _rows_may_cause(crash, diagnosis)


def _is_assigned_somewhere(crash: Crash) -> bool:
    frame = innermost(crash)
    name = re.search(r"'(\w+)'", crash.message)
    if frame is None or name is None or not Path(frame.path).is_file():
        return True
    source = Path(frame.path).read_text(errors="replace")
    return bool(re.search(rf"(?m)^[\w\s,(]*\b{name[1]}\b[\w\s,)]*=(?!=)", source))


def _ranks_may_cause(crash: Crash, diagnosis: Diagnosis) -> bool:
    if _is_missing_name(crash) or _is_refused_setting(crash) or diagnosis.cause == "ranks-differ":
        return False
    is_the_users_index = "IndexError" in crash.kinds and crash.batch is None
    return is_the_users_index or "AssertionError" in crash.kinds or bool(RANKS.search(whole_text(crash)))


def _stand_in_may_cause(crash: Crash, diagnosis: Diagnosis) -> bool:
    if _is_refused_setting(crash) or _is_missing_keyword(crash) or diagnosis.cause in OWN_CAUSES - {"config"}:
        return False
    return bool(STOOD_IN.search(whole_text(crash)))


def _resume_may_cause(crash: Crash, diagnosis: Diagnosis) -> bool:
    return crash.stage == "resume" and bool(SHAPES.search(crash.message))


# Whether each kind of change could have led to an error.
MAY_CAUSE: dict[str, Callable[[Crash, Diagnosis], bool]] = {
    "miniature": _miniature_may_cause,
    "rows": _rows_may_cause,
    "steps": _steps_may_cause,
    "ranks": _ranks_may_cause,
    "stand-in": _stand_in_may_cause,
    "resume": _resume_may_cause,
}


def suspects(attempt: SmokeAttempt, crash: Crash, diagnosis: Diagnosis) -> list[str]:
    """List the kinds of our changes that the error may depend on."""
    made = [kind for kind in attempt.changes if kind in MAY_CAUSE]
    if diagnosis.issue:
        return []
    may_be_anything = _is_deliberate(crash) or not crash.kinds
    if may_be_anything and diagnosis.cause not in OWN_CAUSES:
        return [kind for kind in made if kind != "stand-in" or _stand_in_may_cause(crash, diagnosis)]
    return [kind for kind in made if MAY_CAUSE[kind](crash, diagnosis)]


def is_surely_the_jobs(crash: Crash, diagnosis: Diagnosis) -> bool:
    """Whether a run with the real model could tell us nothing more."""
    has_own_cause = diagnosis.cause in OWN_CAUSES or crash.stage in ("arguments", "tokenizer", "data")
    return _is_missing_name(crash) or _is_refused_setting(crash) or has_own_cause


def suspects_of_hang(attempt: SmokeAttempt, waits: tuple[Wait, ...]) -> list[str]:
    """List the kinds of our changes that may have kept the ranks apart."""
    functions = {frame.function for wait in waits for frame in wait.frames}
    possible = set()
    if is_meeting(waits) or functions & {"send", "recv", "new_group"}:
        possible.add("ranks")
    if functions & {"backward", "__next__", "_sync_module_buffers"}:  # one rank may have had more batches
        possible |= {"rows", "ranks"}
    return [kind for kind in attempt.changes if kind in possible]
