"""The distributions that a job's imports and settings need."""

from collections.abc import Iterator
from typing import NamedTuple

from preflight.facts.job import Job
from preflight.facts.packages import FLASH_PROVIDERS
from preflight.facts.python import PythonEnv
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.knowledge import versions

SAME_NAME = (
    "accelerate", "bitsandbytes", "click", "datasets", "deepspeed", "diffusers", "einops", "evaluate", "fire",
    "flash_attn", "huggingface_hub", "liger_kernel", "lightning", "matplotlib", "mlflow", "nltk", "numpy", "omegaconf",
    "pandas", "peft", "safetensors", "scipy", "sentencepiece", "tensorboard", "tiktoken", "timm", "tokenizers", "torch",
    "torchaudio", "torchvision", "tqdm", "transformers", "trl", "typer", "tyro", "unsloth", "vllm", "wandb", "xformers",
)  # fmt: skip
# By module, those that we are sure of. Any other name may be the user's own module, and a stranger's on PyPI.
DISTRIBUTIONS = {
    "cv2": "opencv-python",
    "dotenv": "python-dotenv",
    "hydra": "hydra-core",
    "PIL": "pillow",
    "sklearn": "scikit-learn",
    "yaml": "PyYAML",
    **{name: name.replace("_", "-") for name in SAME_NAME},
}
TRACKERS = {"wandb": ("wandb",), "tensorboard": ("tensorboard", "tensorboardx", "tb-nightly")}


class NeededPackage(NamedTuple):
    reason: str
    providers: tuple[str, ...]  # any one will do; the usual one is first
    certain: bool


def needed_by_settings(
    job: Job, training: Training, python: PythonEnv, script: Script | None
) -> Iterator[NeededPackage]:
    if training.deepspeed:
        yield NeededPackage("DeepSpeed's config", ("deepspeed",), training.seen("deepspeed"))
    if job.framework and not training.uses_trainer:
        return  # such a framework brings its own adapters, quantisation and kernels
    if training.attention == "flash" and not job.framework:
        yield NeededPackage("flash attention", FLASH_PROVIDERS, training.seen("attention"))
    if training.tuning == "qlora" and training.seen("tuning"):
        yield NeededPackage("QLoRA", ("bitsandbytes",), not job.framework)
    if training.uses_trainer:
        yield from _needed_by_the_trainer(job, training, python, script)


def _needed_by_the_trainer(
    job: Job, training: Training, python: PythonEnv, script: Script | None
) -> Iterator[NeededPackage]:
    has_adapter = training.tuning != "full" and training.seen("tuning")
    library_adds_it = job.framework or (script is not None and "trl" in script.imports)
    if has_adapter and library_adds_it:
        yield NeededPackage("LoRA", ("peft",), True)

    change = versions.TRAINER_NEEDS_ACCELERATE
    if change.holds_for(python):
        certain = training.certain("uses_trainer") and change.surely_holds_for(python)
        yield NeededPackage("the Trainer", ("accelerate",), certain)

    optimizer = training.optimizer or ""
    is_quantized_or_paged = any(part in optimizer for part in ("8bit", "paged", "bnb"))
    from_torchao = "torch" in optimizer or optimizer.startswith("ao_")
    if is_quantized_or_paged and not from_torchao:
        yield NeededPackage(optimizer, ("bitsandbytes",), training.seen("optimizer"))

    liger = training.argument("use_liger_kernel")
    if liger and liger.value is True:
        yield NeededPackage("use_liger_kernel", ("liger-kernel", "liger-kernel-nightly"), liger.certain)

    for name, providers in TRACKERS.items():
        turned_off = name == "wandb" and job.env.get("WANDB_DISABLED")
        if name in (training.report_to or ()) and not turned_off:
            yield NeededPackage(f"report_to {name}", providers, training.certain("report_to"))
