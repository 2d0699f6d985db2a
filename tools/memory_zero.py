"""Traces real DeepSpeed on two CPU ranks, with the counter of memory_trace.py.

    torchrun --standalone --nproc-per-node 2 tools/memory_zero.py tests/data/memory/zero.jsonl

The model is narrow, and ZeRO's buckets are scaled down with it. Offload can't be told from the rest on a CPU.
"""

import gc
import itertools
import json
import sys

import deepspeed
import torch
import transformers
from memory_trace import MODELS, LiveBytes, causal_attention

NARROW = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 2000,
    "num_hidden_layers": 8,
}
SIZES = {  # a thousandth of the defaults, as the model is a thousandth of a 7B
    "reduce_bucket_size": 500_000,
    "allgather_bucket_size": 500_000,
    "sub_group_size": 1_000_000,
    "stage3_prefetch_bucket_size": 50_000,
    "stage3_max_live_parameters": 1_000_000,
    "stage3_max_reuse_distance": 1_000_000,
    "stage3_param_persistence_threshold": 100,
}


def trace(stage, optimizer, length):
    gc.collect()
    config = transformers.AutoConfig.for_model(**MODELS["llama-2-7b"] | NARROW, use_cache=False)
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, **SIZES},
    }
    live = LiveBytes()
    with live.watching():
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="causal"
        )
        adam = torch.optim.AdamW(model.parameters(), **{"fused" if "fused" in optimizer else "foreach": True})
        engine = deepspeed.initialize(model=model, optimizer=adam, config=settings)[0]
        tokens = torch.randint(2000, (1, length))
        for _ in range(2):
            gc.collect()
            live.peak = 0
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()
    engine.destroy()
    return live.peak


def main():
    transformers.AttentionInterface.register("causal", causal_attention)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
    deepspeed.init_distributed("gloo")
    rows = [
        {"stage": stage, "optimizer": optimizer, "seq_len": length, "peak": trace(stage, optimizer, length)}
        for stage, optimizer, length in itertools.product((1, 2, 3), ("adamw_torch", "adamw_torch_fused"), (32, 512))
    ]
    if torch.distributed.get_rank() == 0:
        with open(sys.argv[1], "w") as file:
            for row in rows:
                print(
                    json.dumps(row | {"deepspeed": deepspeed.__version__, "config": NARROW, "sizes": SIZES}), file=file
                )


if __name__ == "__main__":
    main()
