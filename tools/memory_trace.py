"""Traces the peak of live tensors in real transformers models, to hold the estimate to. Needs no GPU.

    python tools/memory_trace.py > tests/data/memory/traces.jsonl
    python tools/memory_trace.py --classifiers --first 1000 --count 22 > tests/data/memory/classifiers.jsonl

Each setting trains for two steps on fake CPU tensors, which have sizes but no data. DDP and FSDP 1 can't run on those,
so they get a narrow model of real tensors. Other ranks are a fake process group. Where the CPU would keep other
tensors than CUDA does (dropout, attention, the optimizer's default), CUDA's way is patched in.
"""

import argparse
import contextlib
import functools
import gc
import json
import random
import weakref
from pathlib import Path

import peft
import torch
import torch.distributed as dist
import transformers
from torch._subclasses import FakeTensorMode
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MODELS = json.loads((Path(__file__).parent.parent / "tests/data/memory/configs.json").read_text())
TRACED = "llama-2-7b llama-3.2-1b mistral-7b qwen2.5-0.5b qwen3-8b gemma-2-2b phi-3-mini opt-6.7b gpt2 pythia-1.4b"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
OPTIMIZERS = {
    "adamw_torch": functools.partial(torch.optim.AdamW, foreach=True),
    "adamw_torch_fused": functools.partial(torch.optim.AdamW, fused=True),
    "sgd": functools.partial(torch.optim.SGD, foreach=True),
    "adafactor": functools.partial(transformers.Adafactor, lr=1e-3, scale_parameter=False, relative_step=False),
}


class LiveBytes(TorchDispatchMode):
    """Sums the storages that are alive after each operation."""

    def __init__(self):
        super().__init__()
        self.sizes, self.total, self.peak = {}, 0, 0

    def see(self, storage):
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self.forget, key)
        self.total += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.total)

    def forget(self, key):
        self.total -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = function(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.see(tensor.untyped_storage())
        return result

    @contextlib.contextmanager
    def watching(self):
        """FSDP frees its copies by resizing their storage, which is no operation."""
        resize = torch.UntypedStorage.resize_
        torch.UntypedStorage.resize_ = lambda storage, size: (resize(storage, size), self.see(storage))[0]
        try:
            with self:
                yield
        finally:
            torch.UntypedStorage.resize_ = resize


def causal_attention(module, query, key, value, mask, scaling=None, **_):
    """CUDA's fused kernels keep neither a mask nor what was dropped."""
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, key, value, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2).contiguous(), None


def cuda_dropout(values, p=0.5, training=True, inplace=False):
    return torch.native_dropout(values, p, True)[0] if p and training else values


def build(setting, fake):
    config = transformers.AutoConfig.for_model(**MODELS[setting["model"]] | setting["config"], use_cache=False)
    attention = "eager" if setting["attention"] == "eager" else "causal"
    kind = transformers.AutoModelForCausalLM
    if is_classifier(setting):
        kind = transformers.AutoModelForSequenceClassification
        config.pad_token_id = 0
    with torch.device("meta"):
        model = kind.from_config(config, dtype=DTYPES[setting["weights_dtype"]], attn_implementation=attention)
        if setting["gradient_checkpointing"]:
            model.gradient_checkpointing_enable({"use_reentrant": setting["use_reentrant"]})
        if setting["tuning"] == "lora":
            targets = setting["lora_targets"]
            targets = "all-linear" if targets == ["all-linear"] else targets or None
            model = peft.get_peft_model(model, peft.LoraConfig(r=setting["lora_rank"], target_modules=targets))
    upcast = setting["strategy"] == "fsdp" and not setting["pure"]  # as accelerate does
    made = {}
    with fake:
        for module in model.modules():
            for name, old in list(module._parameters.items()):
                if old is not None:
                    dtype = torch.float32 if upcast and old.requires_grad else old.dtype
                    new = torch.nn.Parameter(torch.zeros(old.shape, dtype=dtype), old.requires_grad)
                    module._parameters[name] = made.setdefault(old, new)
            for name, old in list(module._buffers.items()):
                module._buffers[name] = torch.zeros(old.shape, dtype=old.dtype)
    for module in model.modules():
        module.training = not hasattr(module, "layerdrop")  # OPT would draw a number, which a fake tensor lacks
    return model


def distribute(model, setting):
    ranks, mixed = setting["ranks"], DTYPES[setting["precision"]] if not setting["pure"] else None
    if ranks == 1:
        return model
    if setting["strategy"] == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
        model.register_comm_hook(None, noop_hook)  # the fake group returns nothing to average
        return model
    layers = [module for module in model.modules() if isinstance(module, transformers.GradientCheckpointingLayer)]
    full = setting["sharding"] == "full"
    if setting["fsdp_version"] == 2:
        options = {"mesh": setting["mesh"], "mp_policy": fsdp.MixedPrecisionPolicy(mixed, mixed)}
        for layer in layers:
            fsdp.fully_shard(layer, reshard_after_forward=full, **options)
        return fsdp.fully_shard(model, **options)
    adapters = [module for module in model.modules() if setting["tuning"] == "lora" and is_adapter(module)]
    return fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: module in layers or module in adapters),
        sharding_strategy=fsdp.ShardingStrategy["FULL_SHARD" if full else "SHARD_GRAD_OP"],
        mixed_precision=fsdp.MixedPrecision(mixed, mixed, mixed),
        device_id=torch.device("cpu"),
    )


def is_adapter(module):
    """PEFT's policy for FSDP 1 makes a unit of each."""
    return isinstance(module, torch.nn.Linear) and module.weight.requires_grad


def trace(setting):
    """The peak of the second step, when the optimizer has its state."""
    dist.init_process_group("fake", rank=0, world_size=setting["ranks"], store=FakeStore())
    mesh = init_device_mesh("cpu", (setting["ranks"],))
    fake = contextlib.nullcontext() if is_real(setting) else FakeTensorMode(allow_non_fake_inputs=True)
    autocast = setting["precision"] != "fp32" and not setting["pure"]
    live = LiveBytes()
    model = build(setting, fake)
    with fake, live.watching():
        model = distribute(model, setting | {"mesh": mesh})
        for parameter in model.parameters():
            live.see(getattr(parameter, "_local_tensor", parameter).untyped_storage())
        optimizer = OPTIMIZERS[setting["optimizer"]]([each for each in model.parameters() if each.requires_grad])
        tokens = torch.zeros(setting["micro_batch"], setting["seq_len"], dtype=torch.long)
        labels = tokens[:, 0] if is_classifier(setting) else tokens
        for _ in range(2):
            gc.collect()
            live.peak = 0
            for _ in range(setting["gradient_accumulation"]):
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    loss = model(input_ids=tokens, labels=labels).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    dist.destroy_process_group()
    return live.peak


def is_classifier(setting):
    return setting.get("objective") == "classification"


def is_real(setting):
    return setting["ranks"] > 1 and (setting["strategy"] == "ddp" or setting["fsdp_version"] == 1)


def draw(seed):
    """One setting. Most are cut to a few layers, which is quicker and gives what is transient a larger share."""
    pick = random.Random(seed).choice
    precision, pure, weights = pick(
        [("bf16", True, "bf16"), ("bf16", False, "bf16")] * 2
        + [("bf16", False, "fp32")] * 2
        + [("fp32", False, "fp32")]
    )
    strategy, ranks, version = pick(
        [("ddp", 1, 1)] * 6 + [("fsdp", 2, 2), ("fsdp", 8, 2), ("fsdp", 4, 1), ("ddp", 2, 1)]
    )
    models = [*TRACED.split(), "mixtral-8x7b"]
    setting = {
        "model": models[seed % len(models)],
        "config": pick([{"num_hidden_layers": 4}, {"num_hidden_layers": 6}, {"num_hidden_layers": 8}] * 2 + [{}]),
        "ranks": ranks,
        "strategy": strategy,
        "fsdp_version": version,
        "sharding": pick(["full", "full", "grad_op"]),
        "tuning": pick(["full", "lora"]),
        "lora_rank": pick([8, 64]),
        "lora_targets": pick([[], ["all-linear"]]),
        "precision": precision,
        "pure": pure,
        "weights_dtype": weights,
        "optimizer": pick([*OPTIMIZERS] if strategy == "ddp" else ["adamw_torch", "sgd"]),
        "micro_batch": pick([1, 2, 4, 8]),
        "seq_len": pick([512, 1024, 2048, 4096]),
        "gradient_accumulation": pick([1, 1, 2]),
        "gradient_checkpointing": pick([True, False]),
        "use_reentrant": pick([True, False]),
        "attention": pick(["flash", "flash", "eager"]),
    }
    if setting["model"] in ("gpt2", "opt-6.7b"):  # their positions are a table
        setting["seq_len"] = min(setting["seq_len"], 1024)
    if setting["model"] == "mixtral-8x7b":  # grouped products exist only in bf16, and PEFT adapts only attention
        setting |= {"weights_dtype": "bf16", "precision": "bf16", "pure": True, "lora_targets": ["q_proj", "o_proj"]}
    if setting["model"] == "phi-3-mini" and not is_real(setting):  # PEFT has no default for it
        setting["lora_targets"] = setting["lora_targets"] or ["qkv_proj"]
    if is_real(setting):
        narrow = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
        setting["config"] = narrow | {"head_dim": 32, "vocab_size": 1000, "num_hidden_layers": 8}
        setting |= {"model": pick(["llama-2-7b", "qwen3-8b"]), "seq_len": setting["seq_len"] // 32, "lora_rank": 4}
    return setting


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first setting")
    parser.add_argument("--count", type=int, default=132)
    parser.add_argument("--classifiers", action="store_true", help="give the models a classifier's head")
    arguments = parser.parse_args()
    torch.nn.functional.dropout = cuda_dropout
    transformers.AttentionInterface.register("causal", causal_attention)
    transformers.logging.set_verbosity_error()
    for seed in range(arguments.first, arguments.first + arguments.count):
        setting = draw(seed)
        if arguments.classifiers:
            setting["objective"] = "classification"
        print(json.dumps({"seed": seed, **setting, "peak": trace(setting)}), flush=True)


if __name__ == "__main__":
    main()
