"""Every row of the known issues can fire, and its cure clears it. Features are tried on scripts that are read."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from preflight.cluster.codec import field_names
from preflight.core.edits import AccelerateKey, DeepSpeedKey, Edit, TrainerArgument, Variable
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.job import AccelerateSettings, Program
from preflight.facts.model import Model
from preflight.facts.nccl import NcclLibrary, NcclSearch, NcclSettings
from preflight.facts.packages import Requirements
from preflight.facts.python import Package, PythonEnv, Torch
from preflight.facts.training import DeepSpeed, Dialect, Fsdp, Setting, Source, Training
from preflight.knowledge.issues import ISSUES
from preflight.knowledge.issues.row import Found, Install
from preflight.probes.packages import requirements
from preflight_checks._issues import evaluate, reporter
from tests.support.judging import JOB, SCRIPT
from tests.support.scripts import HEAD, LOAD, TRAIN, Project

BUCKET = "zero_optimization.stage3_prefetch_bucket_size"
LIBRARIES = frozenset(("trl", "datasets", "diffusers", "vllm", "torchaudio"))
# What a job needs for each feature, beyond what `world_of` gives to all.
NEEDS = {
    "accumulates_sharded_gradients": {"strategy": "zero2", "gradient_accumulation": 2},
    "adapted_twice": {"adapted_twice": "train.py:1"},
    "adapter_under_the_trainers_scheduler": {"tuning": "lora"},
    "axolotl_orpo": {"framework": "axolotl", "objective": "orpo"},
    "best_model_by_a_logged_metric": {"metric_for_best_model": "mean_token_accuracy"},
    "bitsandbytes": {"tuning": "qlora"},
    "config_filled_by_accelerate": {"uses_trainer": False, "reader": "accelerate"},
    "data_seed": {"data_seed": 1},
    "device_map": {"device_map": "auto"},
    "download_without_hf_transfer": {"HF_HUB_ENABLE_HF_TRANSFER": "1", "origin": "hub"},
    "dpo_or_grpo_trainer": {"trainer": "trl.DPOTrainer"},
    "dpo_trainer": {"trainer": "trl.DPOTrainer"},
    "eight_bit_weights": {"tuning": "qlora", "quantization_bits": 8},
    "evaluates_before_training": {"early_evaluation": "train.py:1"},
    "flash_attention_2": {"attention": "flash"},
    "forced_offload_optimizer": {"zero_optimization.offload_optimizer.device": "cpu"},
    "fp8": {"mixed_precision": "fp8"},
    "fractional_auto_bucket": {BUCKET: "auto"},
    "fractional_bucket": {BUCKET: 1.5},
    "fsdp_1": {"strategy": "fsdp"},
    "fsdp_2": {"strategy": "fsdp", "fsdp": Fsdp(version=2)},
    "generating_trainer": {"trainer": "trl.GRPOTrainer"},
    "grouped_gemm": {"moe_grouped_gemm": True},
    "grpo_trainer": {"trainer": "trl.GRPOTrainer"},
    "liger": {"use_liger_kernel": True},
    "liger_loss": {"use_liger_loss": True},
    "llama_factory_with_gpt_oss": {"framework": "llama-factory", "model_type": "gpt_oss"},
    "lora": {"tuning": "lora"},
    "low_cpu_mem_usage": {"low_cpu_mem_usage": True},
    "merging_trainer": {"trainer": "trl.OnlineDPOTrainer"},
    "one_device_for_every_rank": {"fixed_device": "train.py:1"},
    "orpo_trainer": {"trainer": "trl.ORPOTrainer"},
    "own_optimizer": {"own_optimizer": "train.py:1", "reader": "deepspeed"},
    "ppo_or_rloo_trainer": {"trainer": "trl.PPOTrainer"},
    "preference_trainer": {"trainer": "trl.KTOTrainer"},
    "prepares_several_models": {"models_prepared_together": "train.py:1"},
    "quantizes_on_one_device": {"tuning": "qlora", "fixed_device_map": "train.py:1"},
    "qwen_vl": {"model_type": "qwen2_5_vl"},
    "resumes": {"resume_from_checkpoint": "out/checkpoint-5"},
    "script_applies_liger": {"applies_liger": True, "arguments_complete": True},
    "script_loads_4_bits": {"tuning": "qlora", "values": {"quantization_bits": None}},
    "sft_dpo_or_grpo_trainer": {"trainer": "trl.SFTTrainer"},
    "sft_trainer": {"trainer": "trl.SFTTrainer"},
    "shards_gradients": {"strategy": "zero2"},
    "swift_splits_the_model": {"framework": "ms-swift", "unmodelled": ("a model split across GPUs",)},
    "torchaudio_of_another_cuda": {"torchaudio": "2.5.1", "built_for": (11, 8)},
    "torchvision_of_another_cuda": {"torchvision": "0.20.1", "built_for": (11, 8)},
    "uneven_evaluation_groups": {"num_generations": 8, "per_device_eval_batch_size": 1, "eval_strategy": "steps"},
    "uneven_training_groups": {"num_generations": 8, "per_device_train_batch_size": 1},
    "ungathered_adapter": {"tuning": "lora", "zero_optimization.stage": 3},
    "unsloth": {"imports": {"unsloth"}},
    "verl": {"framework": "verl"},
    "zero3": {"strategy": "zero3"},
}
# The cures that are not one edit or one range of versions.
CURES = {
    "fsdp-2-evaluates-before-training": {"early_evaluation": None},
    "fsdp-with-4-bit-weights-as-integers": {"workarounds": frozenset({"quant_storage"})},
    "nccl-of-cuda-13-before-turing": {"nccl-cuda": "12.8"},
    "one-device-for-every-rank": {"fixed_device": None},
    "quantised-model-on-one-device": {"fixed_device_map": None},
    "several-models-in-one-prepare": {"reader": None},
    "torchaudio-of-another-cuda": {"built_for": (12, 4)},
    "torchaudio-of-another-torch": {"torchaudio": "2.0.2"},
    "torchvision-of-another-cuda": {"built_for": (12, 4)},
    "torchvision-of-another-torch": {"torchvision": "0.15.2"},
    "trl-merges-a-partitioned-adapter": {"adapted_twice": None},
    "trl-refuses-a-second-adapter": {"adapted_twice": None},
}


def version_in(wanted):
    """A version at an edge of the range."""
    specifiers = SpecifierSet(wanted)
    for specifier in sorted(specifiers, key=lambda each: Version(each.version)):
        *head, last = Version(specifier.version).release
        for numbers in ((*head, last), (*head, last - 1), (*head, last + 1), (0, 9)):
            version = ".".join(map(str, numbers))
            if min(numbers) >= 0 and specifiers.contains(version):
                return version
    raise AssertionError(f"no version is {wanted}")


def numbers(version):
    return (*Version(version).release, 0)


def world_of(issue):
    world = {"uses_trainer": True, "reader": "trainer", "origin": "folder", "built_for": (12, 4)}
    world |= {"driver": "570.86", "nccl": "2.27.5", "nccl-cuda": "12.4", "torch-cuda": "12.4"}
    for feature in issue.features:
        world |= NEEDS.get(feature, {})
    return world | {package: version_in(wanted) for package, wanted in issue.versions.items()}


def deepspeed_of(world):
    config = {}
    for key in (key for key in world if key.startswith(("zero_", "optimizer"))):
        *sections, name = key.split(".")
        table = config
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = world[key]
    return DeepSpeed(config=config, zero_init=True, reader=world["reader"])


def facts_of(world, issue):
    def fields_of(fact):
        return {name: value for name, value in world.items() if name in field_names(fact)}

    given = {name: Setting(value, Source("flag")) for name, value in world.items()}
    settings = dict.fromkeys(Training.__dataclass_fields__, Setting(None, Source("flag")))
    training = Training(**fields_of(Training) | {"deepspeed": deepspeed_of(world)}, settings=settings)
    training = replace(training, arguments=world, given=given, dialect=Dialect(**fields_of(Dialect)))
    installed = (*issue.versions, *world.keys() & {"torchvision", "torchaudio"})
    packages = {name: Package(world[name]) for name in installed}
    variables = {name: str(value) for name, value in world.items() if name.isupper() and value}
    accelerate = AccelerateSettings(mixed_precision=world.get("mixed_precision"))
    capability = divmod(max(issue.gpus or [89]), 10)
    cards = tuple(Gpu(index=index, name="NVIDIA GeForce RTX 4090", capability=capability) for index in range(4))
    config = {"hidden_size": 4096, "vocab_size": 128256, "transformers_version": "4.43.0"}
    config["model_type"] = world.get("model_type", "llama")
    builds = dict.fromkeys(("torchvision", "torchaudio"), world["built_for"])
    script = {name: value for name, value in fields_of(SCRIPT).items() if name != "deepspeed"}
    script["arguments"] = given
    library = NcclLibrary(version=numbers(world["nccl"])[:3], cuda=numbers(world["nccl-cuda"])[:2])
    return {
        "cuda": CudaDriver(version=(13, 0), error=0),
        "gpus": Gpus(devices=cards, driver=world["driver"], cuda=(13, 0)),
        "job": replace(JOB, nproc_per_node=3, env=variables, accelerate=accelerate, program=Program(script="train.py")),
        "model": Model(name="model", origin=world["origin"], config=config, format="bin"),
        "python": PythonEnv(executable=Path("py"), prefix=Path("/env"), python=(3, 11), packages=packages),
        "requirements": Requirements(present=frozenset(packages), cuda_builds=builds, old_unwrap_model=True),
        "script": SCRIPT._replace(**{"imports": LIBRARIES} | script),
        "search": NcclSearch(library=library),
        "settings": NcclSettings(values=variables),
        "torch": Torch(version="2.5.1", folder=Path("torch"), cuda=numbers(world["torch-cuda"])[:2]),
        "training": training,
    }


def cure_of(issue):
    """What the fix's first choice changes."""
    if issue.id in CURES:
        return CURES[issue.id]
    changes = {}
    for step in issue.fix:
        if isinstance(step, Install):
            changes[step.package] = version_in(step.wanted)
        elif isinstance(step, AccelerateKey | DeepSpeedKey | Edit | TrainerArgument | Variable):
            changes[step.name] = step.value.default if isinstance(step.value, Found) else step.value
        elif changes:
            break
    return changes


@pytest.mark.parametrize("issue", ISSUES, ids=lambda issue: issue.id)
def test_a_row_fires_and_its_cure_clears_it(issue):
    world = world_of(issue)
    finding = evaluate(issue, facts_of(world, issue))
    assert finding
    assert not re.search(r"[{}]", finding.summary)
    assert issue.confirmed or finding.status.value == "warn"
    assert evaluate(issue, facts_of(world | cure_of(issue), issue)) is None


DDP = """
import os, torch
from transformers import AutoModel
torch.distributed.init_process_group("nccl")
rank = int(os.environ["LOCAL_RANK"])
model = AutoModel.from_pretrained("a/b")
{}
model = torch.nn.parallel.DistributedDataParallel(model)
"""


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("model.to('cuda:0')", True),
        ("model.cuda()", True),
        ("model.to(torch.device('cuda'))", True),
        ("torch.cuda.set_device(0); model.cuda()", True),
        ("torch.cuda.set_device(rank); model.cuda()", False),
        ("model.to(torch.device('cuda', rank))", False),
        ("model.to(f'cuda:{rank}')", False),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = str(rank); model.cuda()", False),
        ("import helpers; helpers.set_up(); model.cuda()", False),
        ("model.to('cpu')", False),
    ],
)
def test_one_device_for_every_rank(tmp_path, line, warns):
    project = Project(tmp_path, helpers="1.0").read(DDP.format(line))
    assert bool(project.judge(reporter("gpu-count"))) == warns


@pytest.mark.parametrize(
    ("second", "found"),
    [("Critic()", True), ("torch.nn.Linear(2, 1)", True), ("torch.optim.AdamW([])", False), ("load()", False)],
)
def test_models_in_one_prepare(tmp_path, second, found):
    script = f"""
        import accelerate, torch, transformers
        class Critic(torch.nn.Module):
            pass
        accelerate.Accelerator().prepare(transformers.AutoModel.from_pretrained("a/b"), {second})
    """
    assert bool(Project(tmp_path).read(script).script.models_prepared_together) == found


@pytest.mark.parametrize(("line", "statuses"), [("", ["fail"]), ("transformers.HybridCache = None\n", [])])
def test_a_script_that_works_around_an_issue_is_left_alone(tmp_path, line, statuses):
    project = Project(tmp_path, transformers="5.0.0", peft="0.17.1", accelerate="1.12.0", torch="2.9.0")
    findings = project.read(HEAD, line, LOAD, TRAIN).judge(reporter("packages"))
    assert [finding.status.value for finding in findings] == statuses


@pytest.mark.parametrize(
    ("torch", "torchvision", "warns"),
    [("2.5.1", "0.19.1", True), ("2.5.1", "0.20.1+cu124", False), ("2.6.0a0+df5bbc0", "0.20.0a0", False)],
)
def test_torchvision_beside_torch(tmp_path, torch, torchvision, warns):
    project = Project(tmp_path, torch=torch, torchvision=torchvision).read(HEAD, LOAD, TRAIN)
    assert bool(project.judge(reporter("packages"), requirements=Requirements())) == warns


@pytest.mark.parametrize(("keywords", "fails"), [("", True), (", keep_torch_compile=True", False)])
def test_accelerates_unwrap_model_is_read(tmp_path, keywords, fails):
    project = Project(tmp_path, transformers="4.52.4", torch="2.6.0").read(HEAD, LOAD, TRAIN)
    project.write(project.site / "accelerate/accelerator.py", f"def unwrap_model(self, model{keywords}): ...")
    assert bool(project.judge(reporter("packages"), requirements=requirements(project.python))) == fails


@pytest.mark.parametrize(("tag", "warns"), [("cu118", True), ("cu121", False), ("cpu", False)])
def test_torchvisions_cuda_is_read(tmp_path, tag, warns):
    project = Project(tmp_path, torchvision="0.20.1").read(HEAD, LOAD, TRAIN)
    project.write(project.site / "torchvision/version.py", f"__version__ = '0.20.1+{tag}'")
    torch = Torch(version="2.5.1", folder=Path("torch"), cuda=(12, 4))
    assert bool(project.judge(reporter("packages"), requirements=requirements(project.python), torch=torch)) == warns
