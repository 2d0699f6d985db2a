"""Workloads for the memory tests, and the stored measurements that the estimate is held to."""

import json
from pathlib import Path

from preflight.facts.model import Model
from preflight.facts.training import DeepSpeed, Fsdp, Source, Training
from preflight.facts.workload import Workload
from preflight.knowledge.versions import release
from preflight.model.shape import shape_of

DATA = Path(__file__).parents[1] / "data" / "memory"
CONFIGS = json.loads((DATA / "configs.json").read_text())


def rows(name):
    return [json.loads(line) for line in (DATA / f"{name}.jsonl").read_text().splitlines()]


def model_of(name, config=None, **fields):
    return Model(name=name, origin="config", config=CONFIGS[name] | (config or {}), **fields)


def workload(model="llama-2-7b", *, ranks=1, nodes=1, transformers=None, torch=None, guessed=(), **settings):
    """A Trainer's job in bf16, whose every setting is certain but those in `guessed`."""
    model = model_of(model) if isinstance(model, str) else model
    training = {"precision": "bf16", "weights_dtype": "bf16", "seq_len": 1024, "uses_trainer": True} | settings
    certain = [name for name in Training.__dataclass_fields__ if name not in guessed]
    return Workload(
        model=model,
        shape=shape_of(model),
        training=Training(**training).with_source(Source("flag"), *certain),
        ranks=ranks,
        nodes=nodes,
        transformers=release(transformers),
        torch=release(torch),
    )


def zero(stage, **settings):
    """The settings of a job whose DeepSpeed config has these under zero_optimization."""
    config = {"zero_optimization": {"stage": stage, **settings}}
    return {"strategy": f"zero{stage}", "deepspeed": DeepSpeed(config=config, zero_init=stage == 3)}


def traced_zero(row):
    """The workload of a row of zero.jsonl."""
    settings = {"optimizer": row["optimizer"], "seq_len": row["seq_len"], "packed": True}
    return workload(model_of("llama-2-7b", row["config"]), ranks=2, **zero(row["stage"], **row["sizes"]), **settings)


def lightning(row):
    """The workload of a row of lightning.jsonl: GPT-2 XL on 4 GPUs, with the libraries of August 2022."""
    return workload(
        model_of("gpt2", {"n_embd": 1600, "num_hidden_layers": 48, "n_head": 25}),
        ranks=4,
        transformers=(4, 21, 0),
        torch=(1, 12, 0),
        uses_trainer=False,
        precision="fp16",
        weights_dtype="fp32",
        gradient_checkpointing=True,
        packed=True,
        micro_batch=row["micro_batch"],
        **{**zero(3), "optimizer": "adam_fused"} if row["strategy"] == "zero3" else {},
    )


def loaded(row):
    """The workload of a row of loads.jsonl."""
    files = {"format": row["format"], "shards": tuple(row["shards"]), "stored_dtype": "fp16"}
    return workload(
        Model(name="llama", origin="folder", config=row["config"], **files),
        transformers=row["transformers"],
        weights_dtype=row["weights_dtype"],
        low_cpu_mem_usage=row["low_cpu_mem_usage"],
    )


def traced(row):
    """The workload of a row of traces.jsonl."""
    return workload(
        model_of(row["model"], row["config"]),
        ranks=row["ranks"],
        packed=True,
        fsdp=Fsdp(version=row["fsdp_version"], sharding=row["sharding"]),
        arguments={"gradient_checkpointing_kwargs": {"use_reentrant": row["use_reentrant"]}},
        **{name: row[name] for name in row.keys() & Training.__dataclass_fields__.keys() - {"model"}}
        | {"lora_targets": tuple(row["lora_targets"])},
    )
