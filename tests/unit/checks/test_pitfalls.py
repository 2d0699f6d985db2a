"""Variants and healthy look-alikes of the faults in scenarios/reports.toml."""

import json
import sysconfig
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import pytest

from preflight.facts.model import Model
from preflight.facts.python import Package, PythonEnv, Torch
from preflight.facts.training import Fsdp, Training
from preflight.probes.libraries import flash_attention_build, transformers_code
from preflight_checks.deepspeed_config import zero as deepspeed_setup
from preflight_checks.launch import wrapping
from preflight_checks.packages import clashes as libraries
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project

RANKS = "import os, torch\nimport torch.distributed as dist\nlocal = int(os.environ['LOCAL_RANK'])\n"
LORA = "import peft\nmodel = peft.get_peft_model(model, peft.LoraConfig())\n"
ZERO3 = {"zero_optimization": {"stage": 3}}
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


def with_zero(folder, config, *parts, **stack):
    project = Project(folder, **stack)
    project.write("ds.json", json.dumps(config))
    return project.read(*parts, line="--model_name_or_path org/model --deepspeed ds.json")


def model_of(**config):
    return Model(name="model", origin="config", config=config)


@pytest.mark.parametrize(
    ("use", "nodes", "ranks", "wrong"),
    [
        ("torch.cuda.set_device(dist.get_rank())", 2, 8, True),
        ("torch.cuda.set_device(dist.get_rank())", 2, 1, True),
        ("torch.nn.Linear(1, 1).to(f'cuda:{dist.get_rank()}')", 2, 8, True),
        ("torch.nn.parallel.DistributedDataParallel(None, device_ids=[dist.get_rank()])", 2, 8, True),
        ("torch.cuda.set_device(dist.get_rank())", 1, 8, False),
        ("torch.cuda.set_device(local)", 2, 8, False),
        ("torch.cuda.set_device(dist.get_rank() % 8)", 2, 8, False),
        ("torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())", 2, 8, False),
    ],
)
def test_the_global_rank_as_a_device(tmp_path, use, nodes, ranks, wrong):
    project = Project(tmp_path).read(RANKS, use, nnodes=nodes, min_nodes=nodes, nproc_per_node=ranks)
    assert project.script.global_device == ("train.py:4" if wrong else None)


@pytest.mark.parametrize(
    ("call", "gloo"),
    [("new_group(backend='gloo')", True), ("init_process_group('GLOO')", True), ("new_group([0, 1])", False)],
)
def test_gloo_groups(tmp_path, call, gloo):
    assert Project(tmp_path).read(RANKS, f"dist.{call}").script.gloo_group == gloo


@pytest.mark.parametrize("mark", ["click.command()", "typer.Typer().command()"])
def test_a_command_gets_its_flags(tmp_path, mark):
    body = f"@{mark}\ndef main(start):\n    transformers.AutoModelForCausalLM.from_pretrained(start)\nmain()\n"
    project = Project(tmp_path, click="8.1", typer="0.9").read(
        "import click, typer, transformers\n", body, line="--start a/b"
    )
    assert project.seen("model") == ("a/b", False)


@pytest.mark.parametrize(
    ("keyword", "transformers", "warns"),
    [
        ("low_cpu_mem_usage=True", "4.50.3", True),
        ("low_cpu_mem_usage=True", "4.51.0", False),
        ("device_map={'': 0}", "5.0.0", True),
        ("device_map=None", "4.50.3", False),
    ],
)
def test_what_zero3_refuses_at_the_load(tmp_path, keyword, transformers, warns):
    project = with_zero(
        tmp_path, ZERO3, HEAD, LOAD.replace("path)", f"path, {keyword})"), TRAIN, transformers=transformers
    )
    assert bool(project.judge(deepspeed_setup.zero3_can_load)) == warns


def test_a_load_before_the_arguments_is_not_partitioned(tmp_path):
    script = """
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        model = AutoModelForCausalLM.from_pretrained("a/b", low_cpu_mem_usage=True)
        Trainer(model, TrainingArguments(deepspeed="ds.json")).train()
    """
    project = with_zero(tmp_path, ZERO3, script)
    assert project.training.strategy == "zero3"
    assert not project.judge(deepspeed_setup.zero3_can_load)


@pytest.mark.parametrize(
    ("optimizer", "extra", "warns"),
    [
        ("torch.optim.AdamW([])", {}, True),
        ("torch.optim.AdamW([])", {"zero_force_ds_cpu_optimizer": False}, False),
        ("deepspeed.ops.adam.DeepSpeedCPUAdam([])", {}, False),
        ("None", {}, False),
    ],
)
def test_offload_with_the_scripts_optimizer(tmp_path, optimizer, extra, warns):
    script = f"import deepspeed, torch\ndeepspeed.initialize(model=None, optimizer={optimizer}, config='ds.json')"
    assert bool(with_zero(tmp_path, OFFLOAD | extra, script).judge(deepspeed_setup.offload_has_its_optimizer)) == warns


@pytest.mark.parametrize(("transformers", "warns"), [("4.28.1", True), ("4.31.0", False)])
def test_offload_with_the_trainers_optimizer(tmp_path, transformers, warns):
    project = with_zero(tmp_path, OFFLOAD, TRAINER, transformers=transformers)
    assert bool(project.judge(deepspeed_setup.offload_has_its_optimizer)) == warns


@pytest.mark.parametrize(
    ("value", "hidden", "transformers", "fails"),
    [
        ("auto", 4096, "4.44.2", True),
        ("auto", 5120, "4.44.2", False),
        ("auto", 4096, "4.45.0", False),
        (3774873.6, 4096, "4.45.0", True),
        (5e8, 4096, "4.44.2", False),
    ],
)
def test_the_prefetch_bucket(tmp_path, value, hidden, transformers, fails):
    config = {"zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": value}}
    project = with_zero(tmp_path, config, TRAINER, transformers=transformers)
    assert bool(project.judge(deepspeed_setup.prefetch_is_whole, model=model_of(hidden_size=hidden))) == fails


@pytest.mark.parametrize(
    ("adapter", "transformers", "warns"), [(LORA, "4.57.1", 1), (LORA, "5.0.0", 0), ("", "4.57.1", 0)]
)
def test_an_adapter_that_is_not_gathered(tmp_path, adapter, transformers, warns):
    project = with_zero(tmp_path, ZERO3, HEAD, LOAD, adapter, TRAIN, transformers=transformers)
    assert len(project.judge(deepspeed_setup.adapter_is_gathered)) == warns


@pytest.mark.parametrize(
    ("stack", "warns"),
    [
        ({"torch": "2.3.1", "numpy": "2.0.0", "deepspeed": "0.14.3"}, True),
        ({"torch": "2.3.1", "numpy": "1.26.4", "deepspeed": "0.14.3"}, False),
        ({"torch": "2.4.0", "numpy": "2.0.0", "deepspeed": "0.14.4"}, False),
    ],
)
def test_names_that_old_deepspeed_imports(tmp_path, stack, warns):
    assert bool(with_zero(tmp_path, ZERO3, TRAINER, **stack).judge(libraries.deepspeed_is_recent_enough)) == warns


def test_the_upgrade_needs_no_pip_where_uv_made_the_environment(tmp_path):
    project = with_zero(tmp_path, ZERO3, TRAINER, torch="2.4.0", deepspeed="0.14.3")
    (finding,) = project.judge(libraries.deepspeed_is_recent_enough, python=replace(project.python, uses_uv=True))
    assert "\n  uv pip install --python " in finding.fix


@pytest.mark.parametrize(
    ("default", "line", "warns"),
    [
        (True, "--gradient_checkpointing", True),
        (True, "--gradient_checkpointing --ddp_find_unused_parameters True", True),
        (True, """--gradient_checkpointing --gradient_checkpointing_kwargs '{"use_reentrant": false}'""", False),
        (True, "--gradient_checkpointing --fsdp full_shard", False),
        (True, "", False),
        (False, "--gradient_checkpointing", False),
    ],
)
def test_lora_with_reentrant_checkpointing(tmp_path, default, line, warns):
    project = Project(tmp_path)
    source = f'def gradient_checkpointing_enable(self):\n    settings = {{"use_reentrant": {default}}}\n'
    project.write(project.site / "transformers/modeling_utils.py", source)
    project.read(HEAD, LOAD, LORA, TRAIN, line=line)
    code = transformers_code(project.python, project.training, None)
    assert bool(project.judge(wrapping.adapters_are_marked_once, code=code)) == warns


@pytest.mark.parametrize(
    ("config", "layers", "unknown", "absent"),
    [
        ({"model_type": "llama"}, ("LlamaDecoderLayer", "Embedding"), None, ()),
        ({"model_type": "gpt_neox"}, ("LlamaDecoderLayer",), None, ("LlamaDecoderLayer",)),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, ("LlamaDecoderLayer",), None, ()),
        ({"model_type": "tomorrow"}, ("TomorrowBlock",), "tomorrow", ()),
        ({"model_type": "tomorrow", "auto_map": {}}, (), None, ()),
        ({"model_type": ["llama"]}, (), None, ()),
    ],
)
def test_against_the_installed_transformers(config, layers, unknown, absent):
    metadata = Path(sysconfig.get_path("purelib"), "transformers.dist-info")
    packages = {"transformers": Package(version("transformers"), metadata)}
    python = PythonEnv(executable=Path(), prefix=Path(), python=(3, 11), packages=packages)
    code = transformers_code(python, Training(fsdp=Fsdp(layers=layers)), model_of(**config))
    assert (code.unknown_type, code.absent_layers) == (unknown, absent)


def test_a_real_extension_of_this_torch_resolves(tmp_path):
    torch = Torch(version=version("torch"), folder=Path(sysconfig.get_path("purelib"), "torch"))
    (tmp_path / "flash_attn_2_cuda.abi3.so").symlink_to(torch.folder / "lib/libtorch_python.so")
    own = tmp_path / "torch/lib"
    own.mkdir(parents=True)
    packages = {"flash-attn": Package("2.8.3", tmp_path / "flash_attn.dist-info")}
    python = PythonEnv(executable=Path(), prefix=Path(), python=(3, 11), packages=packages)

    def unresolved(cpu_library):
        for name, real in {"libc10.so": "libc10.so", "libtorch_cpu.so": cpu_library}.items():
            (own / name).unlink(missing_ok=True)
            (own / name).symlink_to(torch.folder / "lib" / real)
        beside = Torch(version=torch.version, folder=own.parent)
        return flash_attention_build(python, beside, Training(attention="flash"), None).unresolved

    assert unresolved("libc10.so")
    if "+cpu" in torch.version:  # a CUDA build's own extension needs its CUDA libraries too
        assert not unresolved("libtorch_cpu.so")
        (own / "libc10_hip.so").symlink_to(torch.folder / "lib/libtorch_cpu.so")  # where only ROCm's library has them
        assert not unresolved("libc10.so")
