"""precision: number formats and attention kernels, against the GPUs and each other."""

from collections.abc import Iterator
from typing import NamedTuple

from preflight.core.edits import Edit, Fix, TrainerArgument, Variable
from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.facts.cuda import Capability
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.python import PythonEnv
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.knowledge import versions

from ._gpus import judged_gpus, may_set, not_read, uses_gpus
from ._issues import reporter

AMPERE = (8, 0)  # the first with bf16, tf32 and FlashAttention 2
TURING = (7, 5)  # FlashAttention 1 runs on it
VOLTA = (7, 0)  # the first on which DeepSpeed takes fp16 unasked
PASCAL_MAJOR = 6
ALLOW_OLD_FP16 = "DS_ALLOW_DEPRECATED_FP16"  # it serves on Pascal only


class OldGpu(NamedTuple):
    """The job's oldest GPU, which came before Ampere."""

    gpu: Gpu
    capability: Capability
    surely_used: bool

    def lacks(self, need: str, *, certain: bool, effect: str, fix: Fix) -> Finding:
        """Make the finding that the job needs more than this GPU has. `effect` goes on from a sentence about it."""
        has = versions.spell(self.capability)
        return flagged(
            f"{need}; GPU {self.gpu.index} has {has}",
            certain=certain and self.surely_used,
            cause=f"GPU {self.gpu.index} ({self.gpu.name}) has compute capability {has}{effect}",
            fix=fix,
            data={"gpu": self.gpu.index, "capability": has},
        )


@check("precision")
def gpus_support_it(
    job: Job, training: Training, gpus: Gpus, python: PythonEnv | None, script: Script | None
) -> Iterator[Finding]:
    """The GPUs and the installed versions can do bf16, tf32 and flash attention where the job asks for them."""
    if job.accelerator:
        yield not_read(job.accelerator)
    if not uses_gpus(job, script):
        return
    used, settled = judged_gpus(gpus, job, script)
    known = [(gpu.capability, gpu) for gpu in used if gpu.capability]
    if not known:
        if used:
            yield unknown("the GPUs' compute capability is not known")
        return
    capability, oldest = min(known, key=lambda pair: pair[0])

    findings: list[Finding] = []
    if capability < AMPERE:
        all_are_old = all(gpu.capability and gpu.capability < AMPERE for gpu in gpus.devices)
        old = OldGpu(oldest, capability, surely_used=settled or all_are_old)
        findings += _bf16(old, training, python, script)
        findings += _tf32(old, training)
        findings += _flash_attention(old, training, python)
        findings += _deepspeed_fp16(old, job, training, python, script)

    if findings:
        yield from findings
    elif "precision" in training.sources:
        yield passed(f"{oldest.name} supports {training.precision}")
    elif capability < AMPERE:
        yield unknown(f"the precision was not seen, and {oldest.name} has no bf16", fix="pass --precision")
    else:
        yield passed(f"{oldest.name} supports bf16, fp16 and fp32")


known_issues = reporter("precision")


def _bf16(old: OldGpu, training: Training, python: PythonEnv | None, script: Script | None) -> Iterator[Finding]:
    if training.precision != "bf16":
        return
    through_accelerate = training.uses_trainer or (script is not None and script.uses_accelerate)
    asks_torch = through_accelerate and not training.pure
    refused = not versions.TORCH_EMULATES_BF16.holds_for(python)
    if refused:
        effect = "Each rank would stop with a ValueError"
    else:
        effect = "It is emulated, several times slower"
    yield old.lacks(
        "bf16 needs compute capability 8.0",
        certain=refused and asks_torch and training.certain("precision"),
        effect=f", with no bf16 in hardware. {effect}.",
        fix=["Use fp16 in place of bf16:", Edit("precision", "fp16")],
    )


def _tf32(old: OldGpu, training: Training) -> Iterator[Finding]:
    tf32 = training.argument("tf32")
    if tf32 and tf32.value is True:
        yield old.lacks(
            "tf32 needs compute capability 8.0",
            certain=tf32.certain,
            effect=". The Trainer would stop with a ValueError.",
            fix=["Leave tf32 out, or set:", TrainerArgument("tf32", False)],
        )


def _flash_attention(old: OldGpu, training: Training, python: PythonEnv | None) -> Iterator[Finding]:
    served_by_version_1 = old.capability == TURING and not versions.FLASH_ATTENTION_NEEDS_AMPERE.holds_for(python)
    if training.attention != "flash" or served_by_version_1:
        return
    other = "sdpa" if versions.TORCH_SDPA_IS_USABLE.holds_for(python) else "eager"
    yield old.lacks(
        "flash attention needs capability 8.0",
        certain=training.certain("attention"),
        effect='. The model would load, then stop with "only supports Ampere GPUs or newer".',
        fix=["Use torch's own attention:", Edit("attention", other)],
    )


def _deepspeed_fp16(
    old: OldGpu, job: Job, training: Training, python: PythonEnv | None, script: Script | None
) -> Iterator[Finding]:
    if not training.deepspeed or training.precision != "fp16" or old.capability >= VOLTA:
        return
    fix: Fix = ["Train in fp32:", Edit("precision", "fp32")]
    if old.capability[0] == PASCAL_MAJOR:
        if job.env.get(ALLOW_OLD_FP16) == "1":
            return
        fix = ["Train in fp32, or allow it:", Variable(ALLOW_OLD_FP16, 1)]
    refuses = versions.DEEPSPEED_FP16_NEEDS_VOLTA.surely_holds_for(python)
    surely_asked = training.certain("precision") and training.certain("deepspeed")
    yield old.lacks(
        "DeepSpeed's fp16 needs capability 7.0",
        certain=refuses and surely_asked and not may_set(script, ALLOW_OLD_FP16),
        effect='. DeepSpeed would stop with "Type fp16 is not supported on your device".',
        fix=fix,
    )


@check("precision")
def settings_agree(job: Job, training: Training, python: PythonEnv | None, model: Model | None) -> Iterator[Finding]:
    """Report number formats that contradict each other, the weights or the device."""
    fp16 = training.argument("fp16")
    bf16 = training.argument("bf16")
    # Where the script computes both, as from what the GPU supports, one is the opposite of the other.
    one_is_seen = any(each and (each.certain or each.source.asked) for each in (fp16, bf16))
    if fp16 and bf16 and fp16.value is True and bf16.value is True and one_is_seen:
        yield flagged(
            "both fp16 and bf16 are set",
            certain=fp16.certain and bf16.certain,
            cause='The Trainer would stop with "At most one of fp16 and bf16 can be True".',
            fix=["Keep bf16 on Ampere and newer GPUs, and fp16 on older ones:", TrainerArgument("fp16", False)],
        )
    elif job.on_cpu:
        yield from _bf16_on_the_cpu(training, python)
    elif not job.accelerator:  # the rest is about CUDA's kernels and its gradient scaler
        yield from _weights_suit_the_precision(training, python, model)


def _bf16_on_the_cpu(training: Training, python: PythonEnv | None) -> Iterator[Finding]:
    bf16 = training.argument("bf16")
    if not bf16 or bf16.value is not True or not training.uses_trainer:
        return
    cpu_is_meant = training.arguments.get("use_cpu") or training.arguments.get("no_cuda")
    change = versions.BF16_ON_A_CPU_NEEDS_USE_CPU
    if not cpu_is_meant and change.holds_for(python):
        yield flagged(
            "bf16 is set, but there is no GPU",
            certain=bf16.certain and change.surely_holds_for(python),
            cause='The Trainer would stop with "Your setup doesn\'t support bf16/gpu".',
            fix=["Say that the CPU is meant:", TrainerArgument("use_cpu", True)],
        )


def _weights_suit_the_precision(training: Training, python: PythonEnv | None, model: Model | None) -> Iterator[Finding]:
    if model:
        training = training.for_model(model.config)
    if training.deepspeed or not training.certain("weights_dtype") or not training.certain("precision"):
        return
    weights = _loaded_dtype(training, python, model)

    all_in_fp32 = training.precision == "fp32" and weights == "fp32" and training.tuning != "qlora"
    if training.attention == "flash" and all_in_fp32:
        yield flagged(
            "flash attention can't compute in fp32",
            certain=training.certain("attention") and training.uses_trainer and _dtype_is_sure(training, python),
            cause='The first step would stop with "FlashAttention only support fp16 and bf16 data type".',
            fix=["Train in bf16:", Edit("precision", "bf16")],
        )

    mixed_fp16 = training.precision == "fp16" and not training.pure
    scales_gradients = mixed_fp16 and training.strategy == "ddp" and training.uses_trainer
    trains_fp16_weights = weights == "fp16" and training.tuning == "full" and training.certain("tuning")
    if scales_gradients and trains_fp16_weights:
        yield warned(
            "fp16 mixed precision needs fp32 weights, not fp16",
            cause='The model loads in fp16, so the first step would stop with "Attempting to unscale FP16 gradients".',
            fix=["Load it in fp32, or train in bf16:", Edit("weights_dtype", "fp32")],
        )


def _loaded_dtype(training: Training, python: PythonEnv | None, model: Model | None) -> str | None:
    """Return the type that the weights have once they are loaded, if that is known."""
    if training.weights_dtype is None and not versions.DTYPE_IS_AUTO.holds_for(python):
        return "fp32"
    if training.weights_dtype not in (None, "auto"):
        return training.weights_dtype
    if model is None:
        return None
    return model.stored_dtype


def _dtype_is_sure(training: Training, python: PythonEnv | None) -> bool:
    """Say whether the job names a type, or the transformers whose default it takes was seen."""
    return training.weights_dtype is not None or versions.seen_version("transformers", python) is not None
