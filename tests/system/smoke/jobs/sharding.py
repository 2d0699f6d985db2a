"""Takes a step under each way of sharding, as a script for eight GPUs would. Its ranks come from torchrun."""

import os
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=torch.device(f"cuda:{rank}"))
rows = torch.ones(2, 8, device=rank, dtype=torch.bfloat16)


def step(model):
    optimizer = torch.optim.AdamW(model.parameters())
    model(rows).sum().backward()
    optimizer.step()


step(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(rank), [rank], rank))

first = FullyShardedDataParallel(
    torch.nn.Linear(8, 8), device_id=rank, sync_module_states=True, mixed_precision=MixedPrecision(torch.bfloat16)
)
step(first)
assert sum(parameter.numel() for parameter in first.parameters()) == 36
assert first.state_dict()["weight"].shape == (8, 8)

mesh = init_device_mesh("cuda", (8,))
second = fully_shard(torch.nn.Linear(8, 8).cuda(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
step(second)
assert second.weight.to_local().shape == (4, 8)

config = {
    "train_batch_size": 16,
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 1,
    "fp16": {"enabled": True},
    "optimizer": {"type": "Adam", "params": {"lr": 0.1}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}},
}
layer = torch.nn.Linear(8, 8)
engine = deepspeed.initialize(model=layer, model_parameters=layer.parameters(), config=config)[0]
before = layer.weight.detach().clone()
engine.backward(engine(rows).sum())
engine.step()
assert not torch.equal(layer.weight, before)

engine.save_checkpoint("earlier", client_state={"step": 7})
for path in Path("earlier").rglob("*.pt"):
    os.utime(path, (0, 0))  # as if the real job had saved it
assert engine.load_checkpoint("earlier")[1]["step"] == 7

try:
    deepspeed.initialize(model=torch.nn.Linear(8, 8), config=config | {"train_batch_size": 12})
except AssertionError as error:
    print("refused:", error)
dist.barrier(device_ids=[rank])
dist.destroy_process_group()
