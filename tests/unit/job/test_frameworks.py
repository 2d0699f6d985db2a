"""Each framework's line, read to the job and the training that it would start."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.findings import warned
from preflight.core.plugins import Unavailable
from preflight.facts.request import Environ
from preflight.job.context import Context
from preflight.job.edits import write_fix
from preflight.job.frameworks.descriptors import FRAMEWORKS
from preflight.job.frameworks.settings import Settings
from tests.support.edits import spelt
from tests.support.frameworks import FILES, read, write_files
from tests.support.running import ROOT


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path)


# A line, then fields of its Job and its Training, written without spaces.
CASES = """
llamafactory-cli train lf.yaml
  => nproc_per_node=8 master_port=None tuning=lora micro_batch=8 seq_len=2048 gradient_checkpointing=True
  device_map=device weights_dtype=bf16 data_files=()
CUDA_VISIBLE_DEVICES=3 lmf train lf.yaml finetuning_type=full
  => nproc_per_node=1 rendezvous=none tuning=full weights_dtype=fp32 precision=bf16
NNODES=2 NODE_RANK=1 MASTER_ADDR=n0 MASTER_PORT=7 lmf train lf.yaml deepspeed=z3.json
  => nnodes=2 node_rank=1 master_addr=n0 master_port=7 strategy=zero3 device_map=None
RDZV_ID=a MIN_NNODES=1 MAX_NNODES=3 MASTER_PORT=7 lmf train lf.yaml
  => min_nodes=1 nnodes=3 rendezvous=c10d master_port=7
python -u -m llamafactory.cli train --model_name_or_path org/m --stage dpo --pref_loss simpo --quantization_bit 8
  --pure_bf16
  => objective=orpo tuning=qlora quantization_bits=8 pure=True
OUT=/o lmf train lf.yaml 'output_dir=${oc.env:OUT}/${stage}' flash_attn=fa2
  => output_dir=/o/sft attention=flash
USE_RAY=1 lmf train lf.yaml
  => nproc_per_node=None unmodelled=('Ray',)
USE_V1=1 lmf sft --model org/m --peft_config.name lora
  => model=org/m tuning=lora micro_batch=1
torchrun --nproc_per_node 2 src/train.py lf.yaml
  => model=org/m tuning=lora master_port=29500
torchrun custom.py lf.yaml cutoff_len=99
  => seq_len=99
axolotl train ax.yml
  => nproc_per_node=8 master_port=29500 tuning=full strategy=ddp precision=bf16 weights_dtype=bf16 seq_len=4096
axolotl train --num-processes 2 --main-process-port=7 ax.yml --micro-batch-size=3 --fp16 --adapter qlora
  => nproc_per_node=2 master_port=7 micro_batch=3 precision=fp16 tuning=qlora
axolotl train ax.yml --launcher torchrun -- --nnodes 2 --nproc_per_node 4 --rdzv_endpoint n0:7
  => world_size=8 rendezvous=c10d master_port=7
axolotl train ax.yml --float16 --bf16 false --base-model 007
  => precision=fp16 pure=True model=007
axolotl train ax.yml --no-accelerate
  => nproc_per_node=1
axolotl train ax_fsdp.yml -- --num_processes 4
  => nproc_per_node=4 strategy=fsdp offload=all seq_len=512
accelerate launch -m axolotl.cli.train ax.yml --deepspeed z3.json --sequence_len 8
  => strategy=zero3 seq_len=8
trl sft --config trl.yaml --max_length 64 --fp16
  => nproc_per_node=2 tuning=lora lora_rank=16 seq_len=64 precision=fp16 micro_batch=8
trl dpo --model_name_or_path org/m --accelerate_config zero3 --num_processes 4
  => nproc_per_node=4 strategy=zero3 objective=dpo
accelerate launch trl/scripts/grpo.py --model_name_or_path org/m --use_vllm
  => objective=grpo unmodelled=('vLLM',)
tune run --nproc_per_node 4 lora_finetune_distributed --config tune.yaml root=/x
  => nproc_per_node=4 master_port=None model=/x/m strategy=fsdp tuning=qlora pure=True
  lora_targets=('q_proj','o_proj')
tune run lora_finetune_single_device --config tune.yaml optimizer=bitsandbytes.optim.PagedAdamW8bit
  tokenizer.max_seq_len=None
  => strategy=ddp optimizer=paged_adamw_8bit seq_len=None
tune run --nnodes 2 --rdzv_backend c10d --rdzv_endpoint n0:7 full_dpo_distributed --config llama3_1/8B_full_dpo
  batch_size=3
  => nnodes=2 master_port=7 tuning=full objective=dpo micro_batch=3 model=None
NPROC_PER_NODE=8 swift sft --model org/m --model_name bot --deepspeed zero3_offload --torch_dtype float32
  => master_port=29500 model=org/m strategy=zero3 offload=all precision=fp16 tuning=lora model_hub=ModelScope
swift rlhf swift.yaml --rlhf_type kto --max_length 7 --use_hf true
  => nproc_per_node=8 objective=kto seq_len=7 strategy=zero3 model_hub=None
swift sft --config swift.yaml --max_length 7
  => seq_len=1024
NPROC_PER_NODE=8 swift sft --model_id_or_path org/m --sft_type full --batch_size 2 --deepspeed default-zero2
  => model=org/m tuning=full micro_batch=2 strategy=zero2
NPROC_PER_NODE=8 swift pt --model org/m --fsdp fsdp2
  => strategy=fsdp tuning=lora
NPROC_PER_NODE=2 swift sft --model org/m
  => nproc_per_node=2 unmodelled=('amodelsplitacrossGPUs',)
deepspeed --module openrlhf.cli.train_dpo --pretrain org/m --bf16 --adam_offload --lora_rank 4
  => strategy=zero2 offload=optimizer tuning=lora micro_batch=8 seq_len=512 objective=dpo
deepspeed --module openrlhf.cli.train_sft --model.model_name_or_path org/m --ds.zero_stage 3 --ds.param_dtype fp16
  --train.micro_batch_size 2 --train.batch_size 256
  => model=org/m strategy=zero3 precision=fp16 micro_batch=2 seq_len=2048
torchrun --nproc_per_node 4 finetuning.py --enable_fsdp --use_peft --quantization 4bit --model_name org/m
  => strategy=fsdp tuning=qlora micro_batch=4 seq_len=4096 packed=True
python -m llama_recipes.finetuning --model_name org/m --use_fp16 --batching_strategy=padding
  => strategy=ddp precision=fp16 packed=False
litgpt finetune --config lit.yaml --devices 4
  => nproc_per_node=4 master_port=None model=org/m tuning=lora strategy=fsdp pure=True micro_batch=4
litgpt finetune_lora --devices 4 --config lit.yaml
  => nproc_per_node=2
litgpt finetune --quantize bnb.nf4-dq org/m --precision bf16-true
  => nproc_per_node=1 model=org/m tuning=qlora double_quantization=True
MASTER_PORT=7 litgpt finetune full --checkpoint_dir org/m --devices auto
  => nproc_per_node=8 master_port=7 tuning=full model=org/m
litgpt finetune --config https://example.invalid/lora.yaml
  => nproc_per_node=None
"""
HEALTHY = dict(case.split(" => ") for case in CASES.strip().replace("\n  ", " ").splitlines())


@pytest.mark.parametrize(("line", "expected"), HEALTHY.items(), ids=list(HEALTHY))
def test_a_healthy_line(folder, line, expected):
    got = read(line, folder)
    assert got.problems == []
    wanted = dict(word.split("=") for word in expected.split())
    values = {name: getattr(got.job if hasattr(got.job, name) else got.training, name) for name in wanted}
    assert {name: str(value).replace(" ", "") for name, value in values.items()} == wanted


@pytest.mark.parametrize(
    ("line", "versions", "says"),
    [
        ("lmf train gone.yaml", {}, "gone.yaml does not exist"),
        ("lmf train LF.YAML", {}, "doesn't end in .yaml"),
        ("lmf train list.yaml", {}, "holds no settings"),
        ("lmf train twice.yaml", {"llamafactory": "0.9.4"}, "second time on line 2"),
        ("lmf train lf.yaml --cutoff_len 9", {}, "cutoff_len=VALUE"),
        ("lmf train lf.yaml cutoff_len=9", {"llamafactory": "0.9.2"}, "takes nothing after its file"),
        ("NNODES=2 MASTER_ADDR=n0 lmf train lf.yaml", {}, "no MASTER_PORT"),
        ("FORCE_TORCHRUN=1 lmf train lf.yaml", {"gpus": 0}, "export NPROC_PER_NODE=1"),
        ("NPROC_PER_NODE=0,1 lmf train lf.yaml", {}, "unset NPROC_PER_NODE"),
        ("MASTER_PORT= lmf train lf.yaml", {}, "MASTER_PORT can't be"),
        ("CUDA_VISIBLE_DEVICES=0 lmf train lf.yaml deepspeed=z3.json", {}, "FORCE_TORCHRUN=1"),
        ("axolotl train ax.yml --deepspeed gone.json", {}, "gone.json does not exist"),
        ("trl sft --accelerate_config zero4", {}, "neither a file nor"),
        ("tune run --nproc_per_node 2 full_finetune_single_device --config x", {}, "full_finetune_distributed"),
        ("tune run full_finetune_distributed --config x", {}, "--nproc_per_node 8"),
        ("tune run --nnodes 2 --master_addr n0 full_finetune_distributed --config x", {}, "--rdzv_endpoint n0:29400"),
        ("tune run lora_finetune_single_device --config tune.yaml batch_size 2", {}, "not an override"),
        ("tune run lora_finetune_single_device", {}, "no --config"),
        ("NPROC_PER_NODE=3 swift sft --model org/m", {}, "CUDA_VISIBLE_DEVICES=0,1,2 "),
        ("CUDA_VISIBLE_DEVICES=4,5,6,7 NPROC_PER_NODE=2 swift sft --deepspeed zero2", {}, "CUDA_VISIBLE_DEVICES=4,5 "),
        ("litgpt finetune org/m --devices 2 --quantize bnb.nf4", {}, "--devices 1"),
        ("litgpt finetune org/m --devices 0,1", {}, "can't be 0,1"),
    ],
)
def test_what_the_framework_would_refuse(folder, line, versions, says):
    got = read(line, folder, **versions)
    (problem,) = got.problems
    assert problem.certain
    finding = write_fix(warned(problem.summary, fix=problem.fix), got.job, got.training)
    assert says in f"{finding.summary} {finding.fix}"


@pytest.mark.parametrize(
    ("line", "details"),
    [
        ("lmf train twice.yaml", {"llamafactory": "0.9.3"}),
        ("FORCE_TORCHRUN=1 lmf train lf.yaml deepspeed=z3.json", {"gpus": 1}),
        ("lmf train lf.yaml deepspeed=z3.json", {"gpus": None}),
        ("NPROC_PER_NODE=3 swift sft --deepspeed zero2", {"gpus": None}),
        ("SWIFT_SINGLE_DEVICE_MODE=1 NPROC_PER_NODE=3 swift sft --deepspeed zero2", {}),
        ("tune run --nnodes 2 --master_addr n0 full_finetune_distributed --config x", {"torchtune": "0.4.0"}),
        ("SLURM_NTASKS=16 litgpt finetune org/m --devices 8 --num_nodes 2", {}),
    ],
)
def test_look_alikes_are_not_refused(folder, line, details):
    assert read(line, folder, **details).problems == []


@pytest.mark.parametrize(
    "line",
    [
        "torchrun mine.py lf.yaml --finetuning_type lora --enable_fsdp",
        "torchrun train.py lf.yaml",
        "python -m http.server",
        "lmf export lf.yaml",
        "swift build",
        "tune run generate --config tune.yaml",
    ],
)
def test_other_jobs_are_no_frameworks(folder, line):
    got = read(line, folder)
    assert (got.job.framework, got.recipe) == (None, None)


@pytest.mark.parametrize(
    ("line", "field", "spelling"),
    [
        ("lmf train lf.yaml", "seq_len", "cutoff_len: 7  # in lf.yaml"),
        ("lmf train lf.yaml cutoff_len=9", "seq_len", "cutoff_len=7"),
        ("lmf train --model_name_or_path m", "micro_batch", "--per_device_train_batch_size 7"),
        ("axolotl train ax.yml", "micro_batch", "micro_batch_size: 7  # in ax.yml"),
        ("tune run lora_finetune_single_device --config tune.yaml", "seq_len", "tokenizer.max_seq_len=7"),
        ("deepspeed --module openrlhf.cli.train_sft --ds.zero_stage 3", "seq_len", "--data.max_len 7"),
        ("deepspeed --module openrlhf.cli.train_sft", "gradient_checkpointing", "--gradient_checkpointing"),
    ],
)
def test_fixes_are_in_the_frameworks_words(folder, line, field, spelling):
    assert spelt(read(line, folder).training, field, True if field == "gradient_checkpointing" else 7) == spelling


def test_the_launchers_words_are_the_frameworks(folder):
    assert read("lmf train lf.yaml", folder).job.launcher.options["nproc_per_node"].name == "NPROC_PER_NODE"
    assert read("litgpt finetune m", folder).job.launcher.options["nproc_per_node"].name == "--devices"


def test_defaults_follow_the_version(folder):
    assert read("lmf train lf.yaml", folder, llamafactory="0.8.3").training.seq_len == 1024
    assert read("RANK=1 NNODES=2 MASTER_PORT=7 lmf train lf.yaml", folder, llamafactory="0.9.0").job.node_rank == 1
    old, new, unseen = (read("trl sft", folder, **at).training for at in ({"trl": "0.18.0"}, {"trl": "1.9.0"}, {}))
    assert (old.precision, old.gradient_checkpointing, old.fused_loss) == ("fp32", False, False)
    assert (new.precision, new.gradient_checkpointing, new.fused_loss) == ("bf16", True, True)
    assert new.certain("precision")
    assert not unseen.certain("precision")


def test_automatic_precision_is_a_guess_before_ampere(folder):
    assert read("axolotl train ax.yml", folder).training.certain("precision")
    assert not read("axolotl train ax.yml", folder, capability=(7, 0)).training.certain("precision")


def test_a_config_that_torchtune_ships_is_found(folder):
    line = "tune run lora_finetune_single_device --config llama3/8B_qlora"
    assert not read(line, folder).training.certain("tuning")
    (folder / "site/recipes/configs/llama3").mkdir(parents=True)
    (folder / "site/recipes/configs/llama3/8B_qlora.yaml").write_text(FILES["tune.yaml"])
    training = read(line, folder).training
    assert (training.model, spelt(training, "micro_batch", 7)) == ("/models/m", "batch_size=7")


def test_litgpt_finds_its_own_download(folder):
    (folder / "checkpoints/org/m").mkdir(parents=True)
    assert read("litgpt finetune org/m", folder).training.model == "checkpoints/org/m"


def values_of(settings):
    return {name: each.value for name, each in settings.items()}


def test_a_file_as_windows_saves_it(folder):
    (folder / "saved.yaml").write_text(FILES["lf.yaml"], encoding="utf-8-sig", newline="\r\n")
    saved, clean = (read(f"lmf train {name}", folder).recipe for name in ("saved.yaml", "lf.yaml"))
    assert values_of(saved.settings) == values_of(clean.settings)


def test_references_cannot_blow_up(folder):
    lines = ["k0: x", *(f"k{n + 1}: '" + f"${{k{n}}}" * 300 + "'" for n in range(50)), "output_dir: ${k50}", "a: ${a}"]
    (folder / "bomb.yaml").write_text("\n".join(lines))
    assert read("lmf train bomb.yaml", folder).training.output_dir is None


def test_the_manuals_plugin_adds_a_framework(folder, monkeypatch):
    manual = (ROOT / "docs/frameworks.md").read_text()
    (folder / "acme_preflight.py").write_text(manual.partition("```python\n")[2].partition("```")[0])
    (folder / "acme.yaml").write_text("base: org/m\n")
    (info := folder / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[preflight.frameworks]\nacme = acme_preflight\nacme.train = acme_preflight\n"
    )
    monkeypatch.syspath_prepend(folder)
    own = read("acme train acme.yaml", folder)
    assert (own.job.framework, own.job.nproc_per_node, own.training.model) == ("acme", 8, "org/m")
    assert read("torchrun -m acme.train acme.yaml", folder).training.seq_len == 2048


KEYS = st.from_regex(r"[a-z_]{1,8}(\.[a-z_]{1,8})?", fullmatch=True)
VALUES = st.integers(-(10**9), 10**9) | st.booleans() | st.from_regex(r"[a-z]{1,8}/[\w=.-]{0,8}", fullmatch=True)


@given(st.lists(st.tuples(KEYS, VALUES), max_size=6))
def test_flags_and_overrides_give_back_the_last_value_typed(pairs):
    overrides, spaced, joined = (Settings(Context(environ=Environ(cwd=Path()))) for _ in range(3))
    overrides.read_overrides([f"{key}={value}" for key, value in pairs])
    spaced.read_flags([word for key, value in pairs for word in (f"--{key}", str(value))])
    joined.read_flags([f"--{key}={value}" for key, value in pairs])
    assert values_of(overrides.found) == values_of(spaced.found) == values_of(joined.found) == dict(pairs)


STARTS = [[each.commands[0], verb] for each in FRAMEWORKS.values() for verb in each.training_verbs]
STARTS += [["torchrun", "-m", name] for name in ("openrlhf.cli.train_sft", "llama_cookbook.finetuning")]
NAMES = (
    "config deepspeed fsdp fsdp_config devices model base_model adapter stage bf16 dtype launcher lora_rank env ENV "
)
NAMES += "accelerate_config num_processes quantize zero_stage output_dir lora_target optimizer model.lora_attn_modules"
ODD = st.sampled_from(
    [*FILES, "", "--", "0", "-1", "1e400", "null", "true", "[1]", "[a,", '{"a": 1}', "{", "${x}", "{}", "~a"]
)
WORDS = ODD | st.builds(str.format, st.sampled_from(["--{}", "--{}={}", "{}={}"]), st.sampled_from(NAMES.split()), ODD)


@settings(max_examples=500)
@given(st.sampled_from(STARTS), st.lists(WORDS, max_size=5))
def test_any_line_is_read_refused_or_declared_unread(folder, start, words):
    try:
        got = read([*start, *words], folder)
    except Unavailable:
        return
    assert got.job or got.problems
    assert all(spelling.line(1).text for spelling in (got.recipe.dialect.fields.values() if got.recipe else ()))
