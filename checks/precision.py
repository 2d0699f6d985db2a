"""precision: number formats and attention kernels, against the GPUs and each other."""

from collections.abc import Iterator

from preflight.core.edits import Edit, Fix
from preflight.core.findings import Finding, flagged, passed, unknown, warned
from preflight.core.plugins import check
from preflight.core.text import dotted
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.python import PythonEnv
from preflight.facts.script import Script
from preflight.facts.training import Training

from ._gpus import judged_gpus, may_set, not_read, uses_gpus

AMPERE = (8, 0)  # the first with bf16, tf32 and FlashAttention 2
TURING = (7, 5)  # FlashAttention 1 runs on it
EMULATES_BF16 = (2, 3)  # from this torch on, is_bf16_supported() counts emulation [torch/cuda/__init__.py]
LOADS_AS_STORED = (5,)  # from this transformers on, the default dtype is the checkpoint's
DEEPSPEED_FP16 = (7, 0)  # [DeepSpeed 0.15 to 0.20, accelerator/cuda_accelerator.py]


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
    oldest = min((gpu for gpu in used if gpu.capability), key=lambda gpu: gpu.capability or AMPERE, default=None)
    if oldest is None or oldest.capability is None:
        if used:
            yield unknown("the GPUs' compute capability is not known")
        return
    old = oldest.capability < AMPERE
    settled |= all(gpu.capability and gpu.capability < AMPERE for gpu in gpus.devices)
    findings = list(_on_old_gpu(oldest, settled, job, training, python, script)) if old else []
    if old and not findings and "precision" not in training.sources:
        findings = [unknown(f"the precision was not seen, and {oldest.name} has no bf16", fix="pass --precision")]
    supported = training.precision if "precision" in training.sources else "bf16, fp16 and fp32"
    yield from findings or [passed(f"{oldest.name} supports {supported}")]


def _on_old_gpu(
    gpu: Gpu, settled: bool, job: Job, training: Training, python: PythonEnv | None, script: Script | None
) -> Iterator[Finding]:
    capability = gpu.capability or AMPERE
    has = f"GPU {gpu.index} ({gpu.name}) has compute capability {dotted(capability)}"
    data = {"gpu": gpu.index, "capability": dotted(capability)}
    if training.precision == "bf16":
        torch = python and python.version("torch")
        asks = not training.pure and (training.uses_trainer or bool(script and script.uses_accelerate))
        refused = bool(torch and torch < EMULATES_BF16)
        effect = "Each rank would stop with a ValueError" if refused else "It is emulated, several times slower"
        yield flagged(
            f"bf16 needs compute capability 8.0; GPU {gpu.index} has {dotted(capability)}",
            certain=refused and asks and settled and training.certain("precision"),
            cause=f"{has}, with no bf16 in hardware. {effect}.",
            fix=f"Use fp16 in place of bf16:\n  {_fp16(training)}",
            data=data,
        )
    if (tf32 := training.argument("tf32")) and tf32.value is True:
        yield flagged(
            f"tf32 needs compute capability 8.0; GPU {gpu.index} has {dotted(capability)}",
            certain=settled and tf32.certain,
            cause=f"{has}. The Trainer would stop with a ValueError.",
            fix="Leave tf32 out, or set:\n  " + ("--tf32 False" if tf32.source.where[:2] == "--" else "tf32: false"),
            data=data,
        )
    flash = python.version("flash-attn") if python else None
    served_by_flash_1 = capability == TURING and flash is not None and flash < (2,)
    if training.attention == "flash" and not served_by_flash_1:
        yield flagged(
            f"flash attention needs capability 8.0; GPU {gpu.index} has {dotted(capability)}",
            certain=settled and training.certain("attention"),
            cause=f'{has}. The model would load, then stop with "only supports Ampere GPUs or newer".',
            fix=_other_attention(training, python),
            data=data,
        )
    waived = capability[0] == 6 and job.env.get("DS_ALLOW_DEPRECATED_FP16") == "1"
    if training.deepspeed and training.precision == "fp16" and capability < DEEPSPEED_FP16 and not waived:
        recent = ((python and python.version("deepspeed")) or ()) >= (0, 15)
        surely_asked = training.certain("precision") and training.certain("deepspeed")
        yield flagged(
            f"DeepSpeed's fp16 needs capability 7.0; GPU {gpu.index} has {dotted(capability)}",
            certain=settled and recent and surely_asked and not may_set(script, "DS_ALLOW_DEPRECATED_FP16"),
            cause=f'{has}. DeepSpeed would stop with "Type fp16 is not supported on your device".',
            fix="Train in fp32"
            + (", or allow it:\n  export DS_ALLOW_DEPRECATED_FP16=1" if capability[0] == 6 else "."),
            data=data,
        )


@check("precision")
def settings_agree(job: Job, training: Training, python: PythonEnv | None, model: Model | None) -> Iterator[Finding]:
    fp16, bf16 = training.argument("fp16"), training.argument("bf16")
    if fp16 and bf16 and fp16.value is True and bf16.value is True:
        yield flagged(
            "both fp16 and bf16 are set",
            certain=fp16.certain and bf16.certain,
            cause='The Trainer would stop with "At most one of fp16 and bf16 can be True".',
            fix="Keep bf16 on Ampere and newer GPUs, and fp16 on older ones:\n  --fp16 False",
        )
        return
    version = python.version("transformers") if python else None
    if job.on_cpu:
        asked = any(training.arguments.get(name) for name in ("use_cpu", "no_cuda"))
        if bf16 and bf16.value is True and training.uses_trainer and not asked and version and version >= (5,):
            cause = 'The Trainer would stop with "Your setup doesn\'t support bf16/gpu".'
            fix = "Say that the CPU is meant:\n  --use_cpu True"
            yield flagged("bf16 is set, but there is no GPU", certain=bf16.certain, cause=cause, fix=fix)
        return
    if job.accelerator:  # the rest is about CUDA's kernels and its gradient scaler
        return
    training = training.for_model(model.config) if model else training
    weights = _loaded_dtype(training, version, model)
    plain = training.certain("weights_dtype") and training.certain("precision") and not training.deepspeed
    if (
        plain
        and training.attention == "flash"
        and training.precision == weights == "fp32"
        and training.tuning != "qlora"
    ):
        yield flagged(
            "flash attention can't compute in fp32",
            certain=training.certain("attention") and training.uses_trainer,
            cause='The first step would stop with "FlashAttention only support fp16 and bf16 data type".',
            fix="Train in bf16:\n  --bf16 True",
        )
    scaled = training.precision == "fp16" and not training.pure and training.strategy == "ddp" and training.uses_trainer
    if plain and scaled and weights == "fp16" and training.tuning == "full" and training.certain("tuning"):
        yield warned(
            "fp16 mixed precision needs fp32 weights, not fp16",
            cause='The model loads in fp16, so the first step would stop with "Attempting to unscale FP16 gradients".',
            fix=["Load it in fp32, or train in bf16:", Edit("weights_dtype", "fp32")],
        )


def _loaded_dtype(training: Training, version: tuple[int, ...] | None, model: Model | None) -> str | None:
    if training.weights_dtype == "auto" or (training.weights_dtype is None and version and version >= LOADS_AS_STORED):
        return model.stored_dtype if model else None
    return training.weights_dtype or ("fp32" if version else None)


def _fp16(training: Training) -> str:
    source = training.sources.get("precision")
    if source and source.kind == "file":
        return f"fp16 for bf16  # in {source.where}"
    if source and source.where == "accelerate launch":
        return "--mixed_precision fp16"
    return f"fp16 for bf16  # {source.where}" if source and source.kind == "script" else "--fp16 True --bf16 False"


def _other_attention(training: Training, python: PythonEnv | None) -> Fix:
    value = "sdpa" if ((python and python.version("torch")) or (2, 1, 1)) >= (2, 1, 1) else "eager"
    return ["Use torch's own attention:", Edit("attention", value)]
