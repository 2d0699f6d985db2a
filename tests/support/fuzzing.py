"""A project with one file of each kind that preflight reads, and seeded damage to it.

python -m tests.support.fuzzing FIRST_SEED COUNT    a longer campaign than the tests'
"""

import json
import random
import shlex
import sys
import tempfile
from pathlib import Path

import yaml

from preflight.core.text import GiB
from preflight.facts.gpus import Driver, Gpu, Gpus
from preflight.facts.processes import Processes
from preflight.facts.request import Options
from preflight.inspection import prepare
from preflight.report import FORMATS
from tests.support.running import BIN
from tests.support.storage import write_model

TRAINER = {"model_name_or_path": "model", "output_dir": "out", "bf16": True, "per_device_train_batch_size": 2,
           "gradient_accumulation_steps": 4, "gradient_checkpointing": True, "optim": "adamw_torch", "save_steps": 10,
           "save_total_limit": 2, "report_to": "none", "deepspeed": "ds.json", "dataloader_num_workers": 2}  # fmt: skip
FLAGS = " ".join(f"--{name} {value}" for name, value in TRAINER.items())
DOCUMENTS = {
    "ds.json": {
        "bf16": {"enabled": "auto"}, "fp16": {"enabled": False}, "train_batch_size": 64, "gradient_clipping": 1.0,
        "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4,
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}, "scheduler": {"type": "WarmupLR", "params": {}},
        "zero_optimization": {
            "stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "reduce_bucket_size": 5e8,
            "offload_param": {"device": "nvme", "nvme_path": "out"}, "stage3_max_live_parameters": 1e9,
            "stage3_gather_16bit_weights_on_model_save": True, "overlap_comm": True,
        },
    },
    "fsdp.json": {"transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"], "cpu_ram_efficient_loading": True,
                  "version": 2, "activation_checkpointing": True, "state_dict_type": "FULL_STATE_DICT"},
    "accelerate.yaml": {
        "compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_processes": 8, "num_machines": 1,
        "machine_rank": 0, "mixed_precision": "bf16", "gpu_ids": "all", "main_process_port": 29611, "use_cpu": False,
        "main_process_ip": "127.0.0.1", "rdzv_backend": "static", "same_network": True,
        "fsdp_config": {"fsdp_version": 1, "fsdp_sharding_strategy": "FULL_SHARD", "fsdp_offload_params": False,
                        "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "fsdp_state_dict_type": "FULL_STATE_DICT"},
    },
    "zero.yaml": {
        "distributed_type": "DEEPSPEED", "num_processes": 8, "num_machines": 1, "mixed_precision": "bf16",
        "deepspeed_config": {"zero_stage": 3, "offload_optimizer_device": "cpu", "zero3_init_flag": True,
                             "gradient_accumulation_steps": 1, "deepspeed_hostfile": "hostfile",
                             "deepspeed_multinode_launcher": "standard"},
    },
    "factory.yaml": TRAINER | {"stage": "sft", "do_train": True, "finetuning_type": "lora", "lora_rank": 8,
                               "lora_target": "all", "cutoff_len": 1024, "quantization_bit": 4, "flash_attn": "fa2"},
    "trl.yaml": TRAINER | {"use_peft": True, "lora_r": 8, "lora_target_modules": ["q_proj"], "max_length": 512,
                           "env": {"A": "1"}, "dataset_name": "data.json", "torch_dtype": "bfloat16"},
    "swift.yaml": {"model": "model", "train_type": "lora", "lora_rank": 8, "target_modules": ["all-linear"],
                   "deepspeed": "zero2", "max_length": 512, "ENV": {"NPROC_PER_NODE": 8}, "dataset": ["data.json"]},
    "axolotl.yaml": {"base_model": "model", "adapter": "qlora", "load_in_4bit": True, "lora_r": 8, "bf16": "auto",
                     "lora_target_modules": ["q_proj"], "sequence_len": 512, "micro_batch_size": 1, "plugins": ["a"],
                     "datasets": [{"path": "data.json"}], "fsdp": ["full_shard"], "optimizer": "adamw_bnb_8bit",
                     "fsdp_config": {"offload_params": True}, "output_dir": "out", "flash_attention": True},
    "tune.yaml": {"model": {"_component_": "torchtune.models.llama2.lora_llama2_7b", "lora_rank": 8,
                            "lora_attn_modules": ["q_proj"]}, "tokenizer": {"max_seq_len": 512}, "batch_size": 2,
                  "checkpointer": {"checkpoint_dir": "model", "output_dir": "${output_dir}"}, "output_dir": "out",
                  "optimizer": {"_component_": "torch.optim.AdamW"}, "dtype": "bf16", "loss": {"_component_": "a.b"}},
    "litgpt.yaml": {"checkpoint_dir": "model", "devices": 8, "num_nodes": 1, "precision": "bf16-true", "lora_r": 8,
                    "train": {"micro_batch_size": 1, "max_seq_length": 512, "global_batch_size": 8}, "out_dir": "out"},
    "adapter/adapter_config.json": {"base_model_name_or_path": "model", "r": 8, "target_modules": ["q_proj"]},
}  # fmt: skip
TEXTS = {
    "hostfile": "localhost slots=8\nother slots=8\n",
    ".deepspeed_env": "NCCL_DEBUG=INFO\nNCCL_SOCKET_IFNAME=lo\n",
    ".nccl.conf": "NCCL_BUFFSIZE=4194304\nNCCL_P2P_DISABLE=1\nNCCL_SOCKET_IFNAME=^docker,lo\n",
    "data.json": "[]",
    "helper.py": "import train\nRANK = 8\n",
    "train.py": """import torch, helper
from dataclasses import dataclass
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

@dataclass
class Own:
    model_name_or_path: str = "model"
    model_max_length: int = 512

def main():
    own, args = HfArgumentParser((Own, TrainingArguments)).parse_args_into_dataclasses()
    model = AutoModelForCausalLM.from_pretrained(own.model_name_or_path, torch_dtype=torch.bfloat16)
    model = get_peft_model(model, LoraConfig(r=helper.RANK * 2, target_modules=["q_proj"], lora_alpha=16))
    trainer = Trainer(model=model, args=args)
    trainer.train()
    if args.local_rank == 0:
        torch.save(model.state_dict(), f"{args.output_dir}/last.pt")

if __name__ == "__main__":
    main()
""",
}
TORCHRUN = f"torchrun --nproc_per_node 8 --master_port 29611 train.py {FLAGS}"
DEEPSPEED = "deepspeed --hostfile hostfile --master_addr 127.0.0.1 train.py"
# Each file, and a line that reads it.
LINES = {
    **dict.fromkeys(("ds.json", "train.py", "helper.py", ".nccl.conf"), TORCHRUN),
    **dict.fromkeys(("model/config.json", "model/model.safetensors.index.json"), TORCHRUN),
    "model/model-00001-of-00002.safetensors": TORCHRUN,
    "adapter/adapter_config.json": "torchrun --nproc_per_node 8 train.py --model_name_or_path adapter",
    "fsdp.json": "torchrun --nproc_per_node 8 train.py --fsdp full_shard --fsdp_config fsdp.json",
    "hostfile": DEEPSPEED,
    ".deepspeed_env": DEEPSPEED,
    "accelerate.yaml": "accelerate launch --config_file accelerate.yaml train.py",
    "zero.yaml": "accelerate launch --config_file zero.yaml train.py",
    "factory.yaml": "llamafactory-cli train factory.yaml",
    "trl.yaml": "trl sft --config trl.yaml",
    "swift.yaml": "swift sft --config swift.yaml",
    "axolotl.yaml": "axolotl train axolotl.yaml",
    "tune.yaml": "tune run --nproc_per_node 8 lora_finetune_distributed --config tune.yaml",
    "litgpt.yaml": "litgpt finetune_lora --config litgpt.yaml",
}
VARIABLES = ["CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_BUFFSIZE", "NCCL_IB_HCA", "NCCL_P2P_LEVEL", "NNODES",
             "NCCL_MAX_NCHANNELS", "OMP_NUM_THREADS", "MASTER_PORT", "MASTER_ADDR", "WORLD_SIZE", "NPROC_PER_NODE",
             "NODE_RANK", "PET_NNODES", "HF_HOME", "SLURM_NTASKS", "SLURM_JOB_NODELIST", "PYTHONPATH", "CUDA_HOME",
             "HF_ENDPOINT", "HTTPS_PROXY"]  # fmt: skip
ODD = [None, True, False, 0, -1, 3, 1.5, 10**30, 10**400, 1e999, float("nan"), "", "auto", "8", "1e9", "-",
       "²", "a\0b", "\ud800", "\n", "x" * 5000, "${a}", "{", "~x", "//[",
       [], [None], [[1]], [{}], {}, {"a": {}}, {1: 2}]  # fmt: skip
JUNK = [b"", b"\0", b"\xff", b"\xef\xbb\xbf", b"\r", b"\t", b"\n", b'"', b"'''", b"/*", b"{", b"[", b": ", b"- ", b"? ",
        b"!!int ", b"!!timestamp ", b"!!set ", b"!!bool ", b"!!binary ", b"&a ", b"*", b"<<: ", b"9" * 5000, b"-", b"=",
        b"None", b"[1]"]  # fmt: skip


def write_project(folder):
    write_model(folder / "model")
    (folder / "adapter").mkdir()
    for name, text in (TEXTS | {name: _dump(name, document) for name, document in DOCUMENTS.items()}).items():
        (folder / name).write_text(text)


def _dump(name, document):
    return json.dumps(document, indent=1) if name.endswith(".json") else yaml.safe_dump(document)


def _with_odd_value(value, chance):
    if not isinstance(value, dict) or not value or chance.random() < 0.03:
        return chance.choice(ODD)
    key = chance.choice(list(value))
    return {**value, key: _with_odd_value(value[key], chance)}


def _damaged(name, data, chance):
    if name.endswith((".json", ".yaml")) and chance.random() < 0.8:
        document = json.loads(data) if name.endswith(".json") else yaml.safe_load(data)
        for _ in range(chance.choice((1, 2, 3, 6))):
            document = _with_odd_value(document, chance)
        return _dump(name, document).encode()
    at = chance.choice([at for at, byte in enumerate(data[:2000]) if byte in b" =\n:("]) + 1
    return data[:at] + chance.choice(JUNK) + data[at + chance.choice((0, 0, 1, 4, 10**6)) :]


def inspect_here(folder, words):
    """As on a node with eight GPUs, with no other host contacted."""
    cards = tuple(Gpu(index=index, name="A100", total=80 * GiB, free=79 * GiB) for index in range(8))
    given = {Driver: Driver(gpus=Gpus(devices=cards, driver="550.90.07", cuda=(12, 4))), Processes: Processes()}
    env = {"PATH": str(BIN), "HOME": str(folder)}
    return prepare(words, Options(offline=True, timeout=300), env=env, cwd=folder, given=given).report()


def crashes(folder, seed):
    """What crashed, with the damage that this seed stands for."""
    chance = random.Random(seed)
    name = chance.choice(list(LINES))
    words, sound = shlex.split(LINES[name]), (folder / name).read_bytes()
    odd = str(chance.choice(ODD)).replace("\0", "").replace("\ud800", "\udcff")
    if (kind := chance.random()) < 0.15:
        words[chance.randrange(1, len(words))] = odd
    elif kind < 0.3:
        words.insert(0, f"{chance.choice(VARIABLES)}={odd}")
    else:
        (folder / name).write_bytes(_damaged(name, sound, chance))
    try:
        report = inspect_here(folder, words)
    finally:
        (folder / name).write_bytes(sound)
    for format in FORMATS:
        report.render(format, verbose=True)
    signs = ("crashed at", "gave a finding", "did not load")
    return {f"{name}: {each.summary[:200]}" for each in report.findings if any(sign in each.summary for sign in signs)}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        write_project(Path(scratch))
        for seed in range(first, first + count):
            for crash in crashes(Path(scratch), seed):
                print(seed, ascii(crash), flush=True)
