"""An edit is written as the job takes it, and a job that takes those lines is read to have the new value."""

import json
import shlex

import pytest
import yaml

from preflight.core.edits import DeepSpeedKey, Edit, TrainerArgument, Variable, texts
from preflight.core.findings import warned
from preflight.facts.job import AccelerateSettings
from preflight.job.edits import can_say, lines_for, write_fix
from tests.support.frameworks import read, write_files
from tests.support.scripts import TRAINER, Project

OWN_FLAGS = """\
import argparse
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1)
options = parser.parse_args()
model = AutoModelForCausalLM.from_pretrained("org/m")
arguments = TrainingArguments(output_dir="out", gradient_accumulation_steps=options.steps)
Trainer(model=model, args=arguments).train()
"""
FSDP, ZERO3 = {"strategy": "fsdp"}, {"strategy": "zero3"}
PLAIN = [{"micro_batch": 3}, {"seq_len": 77}]
TUNINGS = [{"tuning": "lora"}, {"tuning": "qlora"}]
HALVES = [{"precision": "fp16"}, {"precision": "bf16"}]
SHARDED = [FSDP, FSDP | {"offload": "all"}, ZERO3, ZERO3 | {"offload": "all"}]
CHECKPOINTING = [{"gradient_checkpointing": True}]
WORKERS = [{"loader_workers": 2}]
# By line: the changes that it has a way to say.
CHANGES = {
    "lmf train lf.yaml": [*PLAIN, *TUNINGS, *HALVES, *SHARDED, *WORKERS, {"attention": "eager"}],
    "lmf train lf.yaml cutoff_len=9 disable_gradient_checkpointing=true": [*PLAIN, *CHECKPOINTING],
    "lmf train lf.yaml deepspeed=z3.json": [{"strategy": "zero2"}, {"offload": "all"}],
    "axolotl train ax.yml": [*PLAIN, *TUNINGS, *HALVES, *WORKERS, *CHECKPOINTING],
    "axolotl train ax.yml --flash-attention": [{"attention": "sdpa"}],
    "axolotl train ax_fsdp.yml": [{"offload": "none"}],
    "trl sft --model_name_or_path m": [*PLAIN, *TUNINGS, *HALVES, *SHARDED, {"weights_dtype": "bf16"}],
    "trl sft --accelerate_config zero2": [ZERO3, {"offload": "optimizer"}],
    "trl sft --accelerate_config fsdp2": [{"offload": "all"}],
    "NPROC_PER_NODE=8 swift sft --model m --tuner_type full": [*PLAIN, *TUNINGS, FSDP, ZERO3],
    "swift sft swift.yaml": [*PLAIN, {"offload": "all"}],
    "tune run --nproc_per_node 8 lora_finetune_distributed --config tune.yaml": [
        *PLAIN,
        *CHECKPOINTING,
        {"offload": "all"},
        {"weights_dtype": "fp32"},
    ],
    "litgpt finetune --config lit.yaml": [*PLAIN, *HALVES],
    "deepspeed --module openrlhf.cli.train_sft": [*PLAIN, *TUNINGS, *CHECKPOINTING, ZERO3, {"offload": "optimizer"}],
    "deepspeed --module openrlhf.cli.train_sft --ds.zero_stage 1": [*PLAIN, *TUNINGS, ZERO3],
    "torchrun -m llama_cookbook.finetuning": [*PLAIN, *TUNINGS, FSDP, FSDP | {"offload": "all"}],
}


def edits_of(change):
    return [Edit(name, value) for name, value in change.items()]


def paste(lines, argv, folder):
    """Make these lines' changes in the folder's files, and return the new command."""
    for line in lines:
        if line.form == "new file":
            (folder / line.name).write_text(json.dumps(line.value))
        elif line.form in ("yaml key", "json key"):
            path = folder / (line.path or line.where)
            content = section = yaml.safe_load(path.read_text())
            *outer, key = line.name.split(".")
            for name in outer:
                section = section.setdefault(name, {})
            section[key] = line.value
            path.write_text(json.dumps(content))
        else:
            assert line.form in ("flag", "switch", "override", "launcher flag"), line.text
            argv = [*argv, *line.argv]
    return argv


def shown(project, *edits):
    return texts(lines_for(edits, project.job, project.training))


@pytest.mark.parametrize(("line", "change"), [(line, change) for line in CHANGES for change in CHANGES[line]], ids=str)
def test_a_framework_takes_its_lines(tmp_path, line, change):
    folder = write_files(tmp_path)
    before = read(line, folder)
    after = read(paste(lines_for(edits_of(change), before.job, before.training), shlex.split(line), folder), folder)
    assert not after.problems
    assert {name: getattr(after.training, name) for name in change} == change


@pytest.mark.parametrize("change", [*SHARDED, *HALVES, *WORKERS, *CHECKPOINTING, {"micro_batch": 3}], ids=str)
def test_a_script_that_parses_the_trainers_flags_takes_its_lines(tmp_path, change):
    project = Project(tmp_path).read(TRAINER, line="--bf16 True")
    argv = paste(lines_for(edits_of(change), project.job, project.training), ["--bf16", "True"], tmp_path)
    training = project.read(line=shlex.join(argv)).training
    assert {name: getattr(training, name) for name in change} == change


@pytest.mark.parametrize("line", ["trl sft", "trl sft --accelerate_config fsdp1", "axolotl train full_saves.yml"])
def test_a_framework_takes_the_lines_for_sharded_saves(tmp_path, line):
    (tmp_path / "full_saves.yml").write_text("fsdp_config:\n  state_dict_type: FULL_STATE_DICT\n")
    before = read(line, tmp_path)
    change = {"state_dict_type": "sharded"}
    if before.training.strategy != "fsdp":
        change |= FSDP
    argv = paste(lines_for(edits_of(change), before.job, before.training), shlex.split(line), tmp_path)
    assert read(argv, tmp_path).training.fsdp.state_dict_type == "sharded"


def test_a_script_gets_only_the_flags_that_it_declares(tmp_path):
    project = Project(tmp_path).read(OWN_FLAGS)
    assert shown(project, Edit("gradient_accumulation", 4)) == ["--steps 4"]
    assert shown(project, Edit("strategy", "fsdp")) == ['fsdp="full_shard auto_wrap"  # train.py:7']
    assert shown(project, TrainerArgument("ddp_timeout", 9)) == ["ddp_timeout=9  # train.py:7"]


def test_a_script_that_was_not_read_gets_only_the_flags_that_were_typed(tmp_path):
    project = Project(tmp_path).read(line="--batch_size 8")
    assert shown(project, Edit("micro_batch", 2)) == ["--batch_size 2"]
    assert not can_say([Edit("loader_workers", 2)], project.job, project.training)


def test_offload_keeps_the_way_of_sharding(tmp_path):
    project = Project(tmp_path).read(TRAINER, line="--fsdp 'hybrid_shard auto_wrap'")
    assert shown(project, Edit("offload", "all")) == ["--fsdp 'hybrid_shard auto_wrap offload'"]


def test_a_config_that_accelerate_builds_is_changed_in_its_file(tmp_path):
    launch = AccelerateSettings(file=tmp_path / "a.yaml", distributed_type="DEEPSPEED", deepspeed={"zero_stage": 2})
    project = Project(tmp_path).read(TRAINER, accelerate=launch)
    assert shown(project, Edit("strategy", "zero3")) == ["zero_stage: 3  # in a.yaml, under deepspeed_config"]
    assert not can_say([DeepSpeedKey("zero_optimization.overlap_comm", False)], project.job, project.training)


def test_a_preset_of_trls_keeps_the_number_of_ranks_unless_that_changes_too(tmp_path):
    job = read("trl sft", tmp_path, gpus=4)
    assert shown(job, Edit("strategy", "fsdp")) == ["--accelerate_config fsdp2", "--num_processes 4"]
    grown = shown(job, Edit("nproc_per_node", 6), Edit("strategy", "fsdp"))
    assert grown == ["--num_processes 6", "--accelerate_config fsdp2"]


def test_an_older_trl_has_no_presets(tmp_path):
    assert shown(read("trl sft", tmp_path, trl="0.17.0"), Edit("strategy", "fsdp")) == ["--fsdp 'full_shard auto_wrap'"]


def test_a_framework_gets_no_line_of_python(tmp_path):
    job = read("litgpt finetune m", tmp_path)
    for change in ({"weights_dtype": "bf16"}, {"optimizer": "adamw_bnb_8bit"}, {"tuning": "qlora"}):
        assert [line.form for line in lines_for(edits_of(change), job.job, job.training)] == ["prose"]


def test_a_described_job_gets_our_options():
    edits = edits_of({"micro_batch": 2, "gradient_accumulation": 4, "gradient_checkpointing": True})
    assert texts(lines_for(edits, None, None, described=True)) == ["--micro-batch 2", "--gradient-checkpointing"]


def test_prose_parts_the_choices_of_a_fix(tmp_path):
    project = Project(tmp_path).read(TRAINER)
    finding = warned("slow", fix=["Use fewer:", Edit("loader_workers", 2), "Or:", Variable("OMP_NUM_THREADS", 1)])
    written = write_fix(finding, project.job, project.training)
    assert written.fix == "Use fewer:\n  --dataloader_num_workers 2\nOr:\n  export OMP_NUM_THREADS=1"
    assert [len(choice) for choice in written.lines] == [1, 1]
