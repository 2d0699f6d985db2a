"""Variants and healthy look-alikes of the faults in scenarios/reports.toml."""

import pytest

from preflight.probes.libraries import transformers_code
from preflight_checks.launch import wrapping
from preflight_checks.precision import settings_agree
from tests.support.scripts import HEAD, LOAD, TRAIN, Project

RANKS = "import os, torch\nimport torch.distributed as dist\nlocal = int(os.environ['LOCAL_RANK'])\n"
LORA = "import peft\nmodel = peft.get_peft_model(model, peft.LoraConfig())\n"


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


@pytest.mark.parametrize(
    ("head", "call"),
    [
        ("@click.command()\n@click.option('--start')\ndef main(start):", "main()"),
        ("app = typer.Typer()\n@app.command()\ndef main(start: str = ''):", "app()"),
    ],
)
def test_a_command_gets_its_flags(tmp_path, head, call):
    body = f"{head}\n    transformers.AutoModelForCausalLM.from_pretrained(start)\n{call}\n"
    project = Project(tmp_path, click="8.1", typer="0.9").read(
        "import click, typer, transformers\n", body, line="--start a/b"
    )
    assert project.seen("model") == ("a/b", True)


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


@pytest.mark.parametrize(("fp16", "warns"), [("True if old() else False", False), ("True", True)])
def test_two_computed_precisions_are_taken_to_differ(tmp_path, fp16, warns):
    arguments = f"transformers.TrainingArguments(bf16=True if modern() else False, fp16={fp16})"
    project = Project(tmp_path).read(f"import transformers\ntransformers.Trainer(args={arguments}).train()")
    assert bool(project.judge(settings_agree)) is warns
