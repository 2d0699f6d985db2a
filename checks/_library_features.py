"""Which parts of the libraries a job reaches. These are features too: see `_features`."""

import math
from collections.abc import Mapping

from packaging.version import Version

from preflight.facts.job import Job
from preflight.facts.model import Model
from preflight.facts.packages import Requirements
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.recipe import Recipe
from preflight.facts.script import Script
from preflight.facts.training import Setting, Training
from preflight.knowledge.versions import release, spell

from ._features import FeatureMatch, surely_if

TORCHVISION_LEAD = 15  # torch 2.N goes with torchvision 0.(N + 15)
GRPO_GENERATIONS = 8  # the default of num_generations
GENERATION_BATCH = ("generation_batch_size", "steps_per_generation")  # either sets it
ON = ("1", "ON", "YES", "TRUE")  # as huggingface_hub reads a variable


def _may_import(script: Script | None, library: str) -> FeatureMatch | None:
    if script is None or library not in script.imports:
        return None
    surely = any(each.module.partition(".")[0] == library for each in script.imported)
    return FeatureMatch(certain=surely and not script.may_shadow_libraries)


def _argument(training: Training, name: str) -> FeatureMatch | None:
    """Match an argument that is set and is not off."""
    setting = training.argument(name)
    if setting is None or str(setting.value).lower() in ("none", "false", ""):
        return None
    return FeatureMatch(setting.certain)


# transformers


def trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    """The Trainer runs the job. Unsloth and a script's own copy of transformers may change what it does."""
    if not training.uses_trainer or "Megatron-LM" in training.unmodelled:
        return None
    if script is None:
        return FeatureMatch(certain=training.certain("uses_trainer") and bool(training.dialect.framework))
    is_stock = not script.may_shadow_libraries and "unsloth" not in script.imports
    return FeatureMatch(certain=training.certain("uses_trainer") and is_stock)


def transformers_model(training: Training, script: Script | None) -> FeatureMatch | None:
    """The job imports transformers' code for models."""
    if script and script.stock_model:
        return FeatureMatch(certain=not script.may_shadow_libraries)
    return trainer(training, script)


def old_unwrap_model(requirements: Requirements) -> FeatureMatch | None:
    return surely_if(requirements.old_unwrap_model)


def plain_optimizer(training: Training) -> FeatureMatch | None:
    """The optimizer has no train() of its own, which a schedule-free one has."""
    return surely_if("schedule_free" not in (training.optimizer or ""))


def resumes(training: Training) -> FeatureMatch | None:
    return _argument(training, "resume_from_checkpoint")


def data_seed(training: Training) -> FeatureMatch | None:
    """The Trainer gets a data_seed. ms-swift always gives it one."""
    return _argument(training, "data_seed") or surely_if(training.dialect.framework == "ms-swift")


def loads_any_pickle(job: Job) -> FeatureMatch | None:
    return surely_if(job.env.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").upper() in (*ON, "Y"))


def ranks_save_checkpoints(job: Job, training: Training) -> FeatureMatch | None:
    return surely_if(job.distributed and training.saves_checkpoints)


def pickled_weights(model: Model, training: Training) -> FeatureMatch | None:
    """The weights are .bin files. The Hub may have a converted copy of its own."""
    if model.format != "bin":
        return None
    return FeatureMatch(certain=model.origin == "folder" and training.seen("model"))


def tensor_parallel_plan(model: Model) -> FeatureMatch | None:
    """The model is of a common type for which transformers has a plan for tensor parallelism."""
    planned = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "phi3")
    return surely_if(model.config.get("model_type") in planned)


def large_local_tokenizer(model: Model) -> FeatureMatch | None:
    """The model is a folder with over 100,000 tokens, which transformers 4.57.2 or an older one wrote."""
    tokens = model.config.get("vocab_size")
    writer = release(str(model.config.get("transformers_version")))
    is_large = isinstance(tokens, int) and tokens > 100_000
    return surely_if(model.origin == "folder" and is_large and writer and writer <= Version("4.57.2"))


def swift_splits_the_model(job: Job, training: Training) -> FeatureMatch | None:
    """Each of swift's ranks has several GPUs, so it loads with device_map="auto"."""
    splits = training.dialect.framework == "ms-swift" and "a model split across GPUs" in training.unmodelled
    return surely_if(splits and job.distributed)


def download_without_hf_transfer(job: Job, python: PythonEnv, model: Model) -> FeatureMatch | None:
    asked = job.env.get("HF_HUB_ENABLE_HF_TRANSFER", "").upper() in ON
    return surely_if(asked and model.origin == "hub" and "hf-transfer" not in python.packages)


# PEFT and TRL


def peft(training: Training, script: Script | None) -> FeatureMatch | None:
    """The job imports PEFT. The Trainer does so wherever it is installed."""
    return trainer(training, script) or _may_import(script, "peft")


def lora(training: Training, script: Script | None) -> FeatureMatch | None:
    """PEFT adds an adapter to weights that are not quantised."""
    if training.tuning != "lora" or not peft(training, script):
        return None
    return FeatureMatch(training.seen("tuning"))


def trl(training: Training, script: Script | None) -> FeatureMatch | None:
    if training.dialect.framework == "trl":
        return FeatureMatch(certain=True)
    return _may_import(script, "trl")


def _trl_trainer(training: Training, script: Script | None, *objectives: str) -> FeatureMatch | None:
    """Match one of TRL's trainers as it ships. Unsloth and the other frameworks mend them for themselves."""
    if training.dialect.framework == "trl":
        return surely_if(training.objective in objectives)
    names = [f"trl.{objective}trainer" for objective in objectives]
    if script is None or str(script.trainer).lower() not in names or "unsloth" in script.imports:
        return None
    return trainer(training, script)


def sft_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "sft")


def preference_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "dpo", "kto", "orpo")


def dpo_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "dpo")


def grpo_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "grpo")


def dpo_or_grpo_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "dpo", "grpo")


def sft_dpo_or_grpo_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "sft", "dpo", "grpo")


def orpo_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "orpo")


def ppo_or_rloo_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "ppo", "rloo")


def generating_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    return _trl_trainer(training, script, "grpo", "ppo", "rloo", "onlinedpo")


def merging_trainer(training: Training, script: Script | None) -> FeatureMatch | None:
    """The trainer merges the adapter that a model has, before it adds that of `peft_config`."""
    return _trl_trainer(training, script, "dpo", "onlinedpo")


def uneven_training_groups(
    job: Job, training: Training, python: PythonEnv, recipe: Recipe | None, script: Script | None
) -> FeatureMatch | None:
    """GRPO generates for a batch that holds no whole number of groups."""
    version = python.settled("trl")
    if version is None or _is_set_too_late(script, "gradient_accumulation_steps"):
        return None
    sizes = ["per_device_train_batch_size"]
    if version >= Version("0.17"):
        sizes.append("gradient_accumulation_steps")
    return _if_groups_are_uneven(job, training, recipe, script, sizes, unless=GENERATION_BATCH)


def uneven_evaluation_groups(
    job: Job, training: Training, recipe: Recipe | None, script: Script | None
) -> FeatureMatch | None:
    """GRPO evaluates on a batch that holds no whole number of groups."""
    strategy = training.argument("eval_strategy")
    evaluates = strategy is not None and strategy.certain and strategy.value in ("steps", "epoch")
    if not evaluates or _is_set_too_late(script, "eval_strategy"):
        return None
    sizes = ["per_device_eval_batch_size"]
    return _if_groups_are_uneven(job, training, recipe, script, sizes, unless=("num_generations_eval",))


def _if_groups_are_uneven(
    job: Job,
    training: Training,
    recipe: Recipe | None,
    script: Script | None,
    sizes: list[str],
    unless: tuple[str, ...],
) -> FeatureMatch | None:
    """Match a batch, the product of the ranks and of `sizes`, that num_generations doesn't divide.

    Each argument of `unless`, if it is set, takes the place of one of those numbers.
    """
    given, complete = _grpo_settings(recipe, script)
    deciding = ("num_generations", *sizes, *unless)
    is_abbreviated = any(name.startswith(word) for word in given.keys() - deciding for name in deciding)
    counts_its_ranks = script is not None and "WORLD_SIZE" in script.environment
    if given.keys() & unless or is_abbreviated or counts_its_ranks:
        return None
    generations = _count(given.get("num_generations"))
    if "num_generations" not in given and complete:
        generations = GRPO_GENERATIONS
    factors = {name: _count(training.argument(name)) for name in sizes}
    factors["ranks"] = job.world_size or 0
    batch = math.prod(factors.values())  # 0 where one of them was not seen
    if not generations or batch % generations == 0:
        return None

    per_device = factors[sizes[0]]
    step = generations // math.gcd(generations, batch // per_device)
    found = {
        "batch": batch,
        "generations": generations,
        "factors": " x ".join(f"{number} ({name})" for name, number in factors.items()),
        "whole": max(per_device // step, 1) * step,
    }
    is_elastic = job.min_nodes < job.nnodes
    # An argument that was not seen, such as generation_batch_size, may set the batch.
    return FeatureMatch(complete and not is_elastic, found)


def _grpo_settings(recipe: Recipe | None, script: Script | None) -> tuple[Mapping[str, Setting], bool]:
    """Return what GRPO's config is given, and whether that is surely all. `trl rloo` has other defaults."""
    if script:
        return script.arguments, script.arguments_complete
    if recipe and recipe.handover and recipe.handover.receiver == "trl grpo":
        return recipe.handover.settings, recipe.handover.complete
    return {}, False


def _is_set_too_late(script: Script | None, name: str) -> bool:
    """Whether the script sets an argument anew, which GRPOConfig reads only when it is made."""
    return script is not None and name in script.reassigned


def _count(setting: Setting | None) -> int:
    """Return a value that is surely a positive whole number, or 0."""
    if setting and setting.certain and isinstance(setting.value, int) and 0 < setting.value < 2**31:
        return setting.value
    return 0


def best_model_by_a_logged_metric(training: Training) -> FeatureMatch | None:
    setting = training.argument("metric_for_best_model")
    if setting and str(setting.value).removeprefix("eval_") in ("mean_token_accuracy", "entropy"):
        return FeatureMatch(setting.certain, {"metric": setting.value})
    return None


# Other libraries


def datasets(training: Training, script: Script | None) -> FeatureMatch | None:
    """The job imports datasets. The Trainer does so wherever it is installed."""
    return trainer(training, script) or _may_import(script, "datasets")


def script_imports_datasets(script: Script) -> FeatureMatch | None:
    return _may_import(script, "datasets")


def diffusers(script: Script) -> FeatureMatch | None:
    return _may_import(script, "diffusers")


def verl(training: Training) -> FeatureMatch | None:
    return surely_if(training.dialect.framework == "verl")


def vllm(training: Training, script: Script | None) -> FeatureMatch | None:
    if "vLLM" in training.unmodelled:
        return FeatureMatch(certain=False)
    return _may_import(script, "vllm")


def liger(training: Training, script: Script | None) -> FeatureMatch | None:
    asked = _argument(training, "use_liger_kernel") or _argument(training, "enable_liger_kernel")
    return asked or _may_import(script, "liger_kernel")


def liger_loss(training: Training) -> FeatureMatch | None:
    return _argument(training, "use_liger_loss")


def script_applies_liger(training: Training, script: Script) -> FeatureMatch | None:
    """The script has Liger patch the model, and surely doesn't tell the trainer."""
    is_told = _argument(training, "use_liger_kernel") or _argument(training, "use_liger")
    return surely_if(script.applies_liger and training.arguments_complete and not is_told)


def qwen_vl(model: Model) -> FeatureMatch | None:
    return surely_if(model.config.get("model_type") in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"))


def llama_factory_with_gpt_oss(training: Training, model: Model) -> FeatureMatch | None:
    return surely_if(training.dialect.framework == "llama-factory" and model.config.get("model_type") == "gpt_oss")


def axolotl_orpo(training: Training) -> FeatureMatch | None:
    return surely_if(training.dialect.framework == "axolotl" and training.objective == "orpo")


def unsloth(training: Training, script: Script) -> FeatureMatch | None:
    """Unsloth patches a Trainer that runs the job."""
    return surely_if(training.uses_trainer and "unsloth" in script.imports)


def bitsandbytes(training: Training) -> FeatureMatch | None:
    """The job runs bitsandbytes' kernels."""
    quantizes = training.tuning == "qlora" and training.seen("tuning")
    return surely_if(quantizes or (training.optimizer or "").startswith(("paged_", "adamw_bnb", "adamw_8bit")))


def bitsandbytes_library_is_chosen(job: Job) -> FeatureMatch | None:
    return surely_if(job.env.get("BNB_CUDA_VERSION"))


def grouped_gemm(training: Training) -> FeatureMatch | None:
    return _argument(training, "moe_grouped_gemm")


def fp8(job: Job) -> FeatureMatch | None:
    return surely_if(job.accelerate and job.accelerate.mixed_precision == "fp8")


# Packages that are compiled against torch


def torchvision(training: Training, script: Script | None) -> FeatureMatch | None:
    """The job imports torchvision. transformers does so wherever it is installed."""
    return transformers_model(training, script) or _may_import(script, "torchvision")


def torchaudio(script: Script) -> FeatureMatch | None:
    return _may_import(script, "torchaudio")


def torchvision_of_another_torch(python: PythonEnv, requirements: Requirements) -> FeatureMatch | None:
    return _of_another_torch("torchvision", 0, TORCHVISION_LEAD, python, requirements)


def torchaudio_of_another_torch(python: PythonEnv, requirements: Requirements) -> FeatureMatch | None:
    return _of_another_torch("torchaudio", 2, 0, python, requirements)


def _of_another_torch(
    name: str, major: int, lead: int, python: PythonEnv, requirements: Requirements
) -> FeatureMatch | None:
    """Compare the numbers of two releases, where the package's metadata has not told of the conflict already."""
    torch, package = python.settled("torch"), python.settled(name)
    if torch is None or package is None or torch.major != 2:
        return None
    # NVIDIA's images and nightly builds pair other numbers, and are built together.
    if any(Version(python.packages[each].version).is_prerelease for each in ("torch", name)):
        return None
    if any((unmet.owner, unmet.name) == (name, "torch") for unmet in requirements.unmet):
        return None
    if (package.major, package.minor) == (major, torch.minor + lead):
        return None
    return FeatureMatch(
        certain=True, found={"matching": f"=={major}.{torch.minor + lead}.*", "same_torch": f"torch=={torch}"}
    )


def torchvision_of_another_cuda(python: PythonEnv, torch: Torch, requirements: Requirements) -> FeatureMatch | None:
    return _of_another_cuda("torchvision", python, torch, requirements)


def torchaudio_of_another_cuda(python: PythonEnv, torch: Torch, requirements: Requirements) -> FeatureMatch | None:
    return _of_another_cuda("torchaudio", python, torch, requirements)


def _of_another_cuda(name: str, python: PythonEnv, torch: Torch, requirements: Requirements) -> FeatureMatch | None:
    built_for = requirements.cuda_builds.get(name)
    if python.may_change or not built_for or not torch.cuda or built_for[0] == torch.cuda[0]:
        return None
    index = f"https://download.pytorch.org/whl/cu{torch.cuda[0]}{torch.cuda[1]}"
    found = {"built_for": spell(built_for), "torch_cuda": spell(torch.cuda), "index": index}
    return FeatureMatch(certain=True, found={**found, "same_release": f"=={python.installed(name)}"})
