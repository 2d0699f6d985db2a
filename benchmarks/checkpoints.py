"""Compares the size that `disk` expects of a checkpoint with what the real Trainer writes, on the CPU.

python benchmarks/checkpoints.py [CASE...]
"""

import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from preflight.facts.model import Model
from preflight.facts.training import DeepSpeed, Fsdp, Source, Training
from preflight.facts.workload import Workload
from preflight.knowledge.versions import release
from preflight.model.shape import shape_of
from preflight_checks.disk._checkpoints import sizes_of

CONFIG = {
    "model_type": "llama", "hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4,
    "num_attention_heads": 4, "vocab_size": 4096,
}  # fmt: skip


def zero(stage, **more):
    config = {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6, **more},
        "bf16": {"enabled": True},
        "train_micro_batch_size_per_gpu": 1,
    }
    return {"strategy": f"zero{stage}", "precision": "bf16", "deepspeed": DeepSpeed(config=config)}


CASES = {
    "fp32": {},
    "bf16": {"weights_dtype": "bf16"},
    "model-only": {"save_only_model": True},
    "adafactor": {"optimizer": "adafactor"},
    "lora": {"tuning": "lora", "lora_rank": 64, "weights_dtype": "bf16"},
    "fsdp-full": {"strategy": "fsdp", "precision": "bf16", "weights_dtype": "bf16"},
    "fsdp-sharded": {"strategy": "fsdp", "precision": "bf16", "fsdp": Fsdp(state_dict_type="sharded")},
    "zero2": zero(2),
    "zero3": zero(3),
    "zero3-gathered": zero(3, stage3_gather_16bit_weights_on_model_save=True),
}


def training_of(case):
    settings = {"weights_dtype": "fp32", "optimizer": "adamw_torch", "uses_trainer": True} | CASES[case]
    return Training(**settings).with_source(Source("flag"), *settings)


def expected(case):
    model = Model(name="tiny", origin="config", config=CONFIG)
    transformers = version("transformers")
    workload = Workload(
        model=model, shape=shape_of(model), training=training_of(case), transformers=release(transformers)
    )
    return sizes_of(workload).checkpoint


def shard_on_the_cpu():
    """The Trainer allows bf16 with DeepSpeed, and accelerate allows FSDP, only on GPUs. Both work over gloo."""
    import transformers.training_args
    from accelerate.state import AcceleratorState, DistributedType

    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    original = AcceleratorState.__init__

    def with_fsdp(state, *arguments, fsdp_plugin=None, **more):
        original(state, *arguments, fsdp_plugin=fsdp_plugin, **more)
        if fsdp_plugin := fsdp_plugin or state.__dict__.get("fsdp_plugin"):
            fsdp_plugin.set_mixed_precision("bf16")
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def train(case, folder):
    """One step, and so one checkpoint."""
    import peft
    import torch
    import transformers

    training = training_of(case)
    if training.strategy != "ddp":
        shard_on_the_cpu()
    more = {"deepspeed": dict(training.deepspeed.config)} if training.deepspeed else {"use_cpu": True}
    if training.strategy == "fsdp":
        kind = f"{training.fsdp.state_dict_type.upper()}_STATE_DICT"
        more |= {"fsdp": True, "fsdp_config": {"state_dict_type": kind}}
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=1, save_steps=1, per_device_train_batch_size=1, report_to="none", disable_tqdm=True,
        optim=training.optimizer, save_only_model=training.save_only_model, bf16=training.precision == "bf16", **more,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIG))
    model.to(torch.bfloat16 if training.weights_dtype == "bf16" else torch.float32)
    if training.tuning == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=training.lora_rank))
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2
    transformers.Trainer(model=model, args=arguments, train_dataset=rows).train()


def written(folder):
    return sum(file.stat().st_size for file in Path(folder, "checkpoint-1").rglob("*") if file.is_file())


def main(cases):
    for case in cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
            command = [sys.executable, *launcher * ("strategy" in CASES[case]), __file__, "--train", case, folder]
            run = subprocess.run(command, capture_output=True, text=True)
            if run.returncode:
                print(f"{case:15} did not run:\n{run.stderr}")
            else:
                real = written(folder)
                print(f"{case:15} written {real:>11,}  expected {expected(case):>11,}  {expected(case) / real:.3f}")


if __name__ == "__main__":
    train(*sys.argv[2:]) if sys.argv[1:2] == ["--train"] else main(sys.argv[1:])
