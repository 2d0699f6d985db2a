"""What a job does, as the rows of `preflight.knowledge.issues` name it.

Each public function is a feature. Like a check, it asks for facts by their types. It returns None if the job lacks the
feature, which is also so when a fact that it can't do without is missing. `_library_features` has more.
"""

from typing import Any, NamedTuple

from preflight.facts import rtx40
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpus
from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.nccl import NcclSearch, NcclSettings
from preflight.facts.packages import FLASH_PROVIDERS, Requirements
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.knowledge import versions

from . import _gpus

PREFETCH_BUCKET = "zero_optimization.stage3_prefetch_bucket_size"
GATHER_KEYS = (
    "zero_optimization.stage3_gather_16bit_weights_on_model_save",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save",
    "zero_optimization.gather_16bit_weights_on_model_save",
)


class FeatureMatch(NamedTuple):
    """That a job was seen to have a feature, surely or not."""

    certain: bool
    found: dict[str, Any] | None = None  # values for the row's words and its fix


def surely_if(condition: object) -> FeatureMatch | None:
    if condition:
        return FeatureMatch(certain=True)
    return None


# Libraries


def accelerate(training: Training | None, script: Script | None) -> FeatureMatch | None:
    """The job runs through accelerate, by itself or under the Trainer."""
    by_trainer = training is not None and training.uses_trainer
    by_script = script is not None and script.uses_accelerate
    return surely_if(by_trainer or by_script)


def deepspeed(job: Job, training: Training | None) -> FeatureMatch | None:
    """The launcher or the job imports DeepSpeed."""
    if job.launcher.imports_deepspeed:
        return FeatureMatch(certain=True)
    if training and training.deepspeed:
        return FeatureMatch(certain=training.certain("deepspeed"))
    return None


def script_imports_deepspeed(script: Script) -> FeatureMatch | None:
    return surely_if("deepspeed" in script.imports)


def flash_attention_2(job: Job, training: Training, requirements: Requirements) -> FeatureMatch | None:
    """The job asks for flash attention, and only flash-attn can give it."""
    providers = requirements.present.intersection(FLASH_PROVIDERS)
    has_a_program = job.program.script or job.framework
    if has_a_program and training.attention == "flash" and providers == {"flash-attn"}:
        return FeatureMatch(certain=training.certain("attention"))
    return None


# Loading the model


def device_map(training: Training) -> FeatureMatch | None:
    return surely_if(training.device_map and training.certain("device_map"))


def low_cpu_mem_usage(training: Training) -> FeatureMatch | None:
    return surely_if(training.low_cpu_mem_usage and training.certain("low_cpu_mem_usage"))


def partitioned_load(training: Training, script: Script) -> FeatureMatch | None:
    """ZeRO-3 partitions the model as it loads."""
    if not training.deepspeed or script.early_load:
        return None
    return surely_if(training.deepspeed.zero_init and training.certain("deepspeed"))


# DeepSpeed's config


def config_filled_by_trainer(training: Training) -> FeatureMatch | None:
    return surely_if(_is_filled_in(training) and training.uses_trainer)


def config_filled_by_accelerate(training: Training) -> FeatureMatch | None:
    return surely_if(_is_filled_in(training) and not training.uses_trainer)


def _is_filled_in(training: Training) -> bool:
    return training.deepspeed is not None and training.deepspeed.reader in ("trainer", "accelerate")


def own_optimizer(training: Training, script: Script) -> FeatureMatch | None:
    """The script hands deepspeed.initialize an optimizer that is not DeepSpeed's."""
    return surely_if(training.deepspeed and training.deepspeed.reader == "deepspeed" and script.own_optimizer)


def forced_offload_optimizer(training: Training, script: Script) -> FeatureMatch | None:
    """The optimizer is offloaded, and the config neither names one nor allows a foreign one.

    It asks for the script because one that was not read may bring DeepSpeed's own.
    """
    used = training.deepspeed
    if used is None or "optimizer" in used.config or used.get("zero_force_ds_cpu_optimizer") is False:
        return None
    if used.get("zero_optimization.offload_optimizer.device") not in ("cpu", "nvme"):
        return None
    return FeatureMatch(certain=training.certain("deepspeed"))


def fractional_bucket(training: Training) -> FeatureMatch | None:
    """The config gives a prefetch bucket that is no whole number."""
    if training.deepspeed is None:
        return None
    return _if_fractional(training.deepspeed.get(PREFETCH_BUCKET), training.certain("deepspeed"))


def fractional_auto_bucket(training: Training, model: Model) -> FeatureMatch | None:
    """The prefetch bucket is "auto", and this model's would be no whole number unless it is rounded."""
    if training.deepspeed is None or training.deepspeed.get(PREFETCH_BUCKET) != "auto":
        return None
    hidden = model.config.get("hidden_size")
    if not isinstance(hidden, int) or not 0 < hidden < 2**20:
        return None
    return _if_fractional(0.9 * hidden * hidden, training.certain("deepspeed") and training.certain("model"))


def _if_fractional(bucket: object, certain: bool) -> FeatureMatch | None:
    if isinstance(bucket, float) and 0 < bucket < 2**53 and not bucket.is_integer():
        return FeatureMatch(certain, {"bucket": bucket, "whole_bucket": int(bucket)})
    return None


def ungathered_adapter(training: Training) -> FeatureMatch | None:
    """An adapter is trained under ZeRO-3, whose weights are not gathered for a save."""
    used = training.deepspeed
    if used is None or used.strategy != "zero3" or training.tuning == "full":
        return None
    if any(used.get(key) for key in GATHER_KEYS):
        return None
    return surely_if(training.certain("deepspeed") and training.certain("tuning"))


def accumulates_sharded_gradients(training: Training) -> FeatureMatch | None:
    if training.strategy not in ("zero2", "zero3") or training.gradient_accumulation < 2:
        return None
    return FeatureMatch(training.certain("deepspeed") and training.certain("gradient_accumulation"))


def config_has_no_scheduler(training: Training) -> FeatureMatch | None:
    if training.deepspeed is None or "scheduler" in training.deepspeed.config:
        return None
    return FeatureMatch(training.certain("deepspeed"))


def shards_gradients(training: Training) -> FeatureMatch | None:
    return _if_sharded_by(training, "zero2", "zero3")


def zero3(training: Training) -> FeatureMatch | None:
    return _if_sharded_by(training, "zero3")


def _if_sharded_by(training: Training, *strategies: str) -> FeatureMatch | None:
    if training.strategy in strategies:
        return FeatureMatch(training.certain("strategy"))
    return None


def adapter_under_the_trainers_scheduler(training: Training) -> FeatureMatch | None:
    """An adapter is trained under DeepSpeed, whose config names neither an optimizer nor a scheduler."""
    used = training.deepspeed
    if used is None or used.config.keys() & {"optimizer", "scheduler"}:
        return None
    keeps_the_trainers_groups = training.dialect.framework in ("", "trl", "llama-factory")
    return surely_if(keeps_the_trainers_groups and training.tuning != "full" and training.seen("tuning"))


# Scripts that contradict their launch


def several_ranks(job: Job) -> FeatureMatch | None:
    return surely_if(job.distributed)


def fsdp_1(job: Job, training: Training) -> FeatureMatch | None:
    return _if_fsdp(1, job, training)


def fsdp_2(job: Job, training: Training) -> FeatureMatch | None:
    return _if_fsdp(2, job, training)


def _if_fsdp(version: int, job: Job, training: Training) -> FeatureMatch | None:
    """Match FSDP as the Trainer applies it. Code that wraps a model itself may leave any part out."""
    applies = job.distributed and training.uses_trainer and training.strategy == "fsdp"
    return surely_if(applies and training.seen("strategy") and training.fsdp.version == version)


def eight_bit_weights(training: Training) -> FeatureMatch | None:
    return surely_if(_is_quantized_to(8, training))


def script_loads_4_bits(training: Training, script: Script) -> FeatureMatch | None:
    """The script quantises to 4 bits, and no argument names their storage. The frameworks set that themselves."""
    if any("quant_storage" in name for name in training.arguments):
        return None
    return surely_if(_is_quantized_to(4, training) and "quantization_bits" in script.values and not script.unread)


def _is_quantized_to(bits: int, training: Training) -> bool:
    is_quantized = training.tuning == "qlora" and training.seen("tuning")
    return is_quantized and training.seen("quantization_bits") and training.quantization_bits == bits


def evaluates_before_training(script: Script) -> FeatureMatch | None:
    return _if_seen_at(script.early_evaluation)


def adapted_twice(script: Script) -> FeatureMatch | None:
    return _if_seen_at(script.adapted_twice)


def _if_seen_at(where: str | None) -> FeatureMatch | None:
    if where:
        return FeatureMatch(certain=True, found={"where": where})
    return None


def prepares_several_models(training: Training, script: Script) -> FeatureMatch | None:
    if not script.models_prepared_together or not training.deepspeed:
        return None
    return FeatureMatch(training.certain("deepspeed"), {"where": script.models_prepared_together})


def one_device_for_every_rank(job: Job, script: Script) -> FeatureMatch | None:
    return _if_ranks_share(script.fixed_device, job, script)


def quantizes_on_one_device(job: Job, training: Training, script: Script) -> FeatureMatch | None:
    if training.tuning != "qlora" or training.strategy != "ddp":
        return None
    return _if_ranks_share(script.fixed_device_map, job, script)


def _if_ranks_share(where: str | None, job: Job, script: Script) -> FeatureMatch | None:
    """Match a line that names one GPU, if that is the same GPU for several ranks."""
    each_sees_its_own = job.per_task or _gpus.may_set(script, _gpus.DEVICES)
    if not where or each_sees_its_own or (job.nproc_per_node or 0) < 2:
        return None
    return FeatureMatch(certain=True, found={"where": where})


# NCCL


def nccl(job: Job | None, script: Script | None) -> FeatureMatch | None:
    """Ranks talk through NCCL."""
    if _gpus.uses_nccl(job, script):
        return FeatureMatch(certain=_gpus.surely_uses_nccl(job, script))
    return None


def nccl_on_a_working_driver(
    search: NcclSearch, gpus: Gpus, torch: Torch, cuda: CudaDriver | None, job: Job | None, script: Script | None
) -> FeatureMatch | None:
    """Ranks talk through NCCL, on a driver that serves torch. If it doesn't, the next torch brings its own NCCL."""
    talking = nccl(job, script)
    served = _gpus.served_cuda(gpus, cuda)
    if not talking or not search.library or not served or not torch.cuda or served[0] < torch.cuda[0]:
        return None
    return FeatureMatch(talking.certain, {"same_nccl": f"=={versions.spell(search.library.version)}"})


def rtx_40_among_several(gpus: Gpus, job: Job, script: Script | None) -> FeatureMatch | None:
    """The machine has several GPUs, and an RTX 40 card among them, whichever the job takes."""
    if rtx40.among_several(gpus) and _gpus.uses_gpus(job, script):
        return FeatureMatch(certain=True, found={"driver": gpus.driver})
    return None


def p2p_off(settings: NcclSettings) -> FeatureMatch | None:
    return surely_if(settings.number("NCCL_P2P_DISABLE") == 1)


def both_p2p_variables(job: Job) -> FeatureMatch | None:
    """Both of the variables that accelerate looks for are set, to whatever value."""
    return surely_if(all(name in job.env for name in rtx40.SWITCHES))


def script_sets_p2p_variables(script: Script) -> FeatureMatch | None:
    if any(name in script.environment for name in rtx40.SWITCHES):
        return FeatureMatch(certain=True)
    if _gpus.may_set(script, *rtx40.SWITCHES):
        return FeatureMatch(certain=False)
    return None


def launcher_turns_p2p_off(job: Job, python: PythonEnv | None) -> FeatureMatch | None:
    return surely_if(job.launcher.sets_rtx40_switches and versions.ACCELERATE_KNOWS_RTX_40.holds_for(python))
