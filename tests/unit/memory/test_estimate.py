"""The estimate against what was traced and measured, and the rules that keep it from stopping a sound job."""

import statistics
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from packaging.version import Version

from preflight.core.text import GiB, MiB
from preflight.facts.model import Model
from preflight.facts.training import Fsdp
from preflight.memory import host
from preflight.memory.estimate import CONTEXT, gpu_need, host_need
from preflight.memory.favourable import LEAST
from preflight.memory.setup import setup_of
from tests.support.any_workload import JOBS
from tests.support.workloads import lightning, loaded, model_of, rows, traced, traced_zero, workload, zero

LLAMA = 6_738_415_616


def errors(pairs):
    return [abs(estimate / measured - 1) for estimate, measured in pairs]


def per_parameter(amount):
    return pytest.approx(amount * LLAMA, rel=0.03)


def test_agrees_with_the_traces():
    traces = rows("traces")
    found = errors((gpu_need(traced(row)).allocated, row["peak"]) for row in traces)
    assert len(traces) >= 60 and len({row["model"] for row in traces}) >= 6
    assert statistics.median(found) <= 0.01 and max(found) <= 0.1


def test_a_classifier_is_sized_as_surely_as_a_language_model():
    for row in rows("classifiers"):
        need = gpu_need(traced(row))
        assert 0.98 <= need.allocated / row["peak"] <= 1.35, row
        assert need.free.high <= 1.25 * need.allocated + 3 * GiB, row  # with no second set of activations


def test_agrees_with_deepspeed():
    found = errors((gpu_need(traced_zero(row)).allocated, row["peak"]) for row in rows("zero"))
    assert max(found) <= 0.03


def test_published_ddp_and_zero_runs():
    (ddp, ddp_peak), (sharded, peak) = (
        (gpu_need(lightning(row)), row["allocated_mib"] * MiB) for row in rows("lightning")
    )
    assert ddp.allocated == pytest.approx(ddp_peak, rel=0.05)
    assert sharded.free.low < peak < sharded.free.high


def test_low_is_never_above_a_traced_peak():
    for job, row in [
        *((traced(row), row) for row in rows("traces") + rows("classifiers")),
        *((traced_zero(row), row) for row in rows("zero")),
    ]:
        assert gpu_need(job).free.low - CONTEXT.low <= row["peak"], row


@pytest.mark.parametrize("row", rows("loads"), ids=lambda row: "-".join(map(str, list(row.values())[:4])))
def test_agrees_with_real_loads(row):
    assert host.one_load(setup_of(loaded(row))) == pytest.approx(row["peak"], rel=0.1, abs=sum(row["shards"]) / 20)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"optimizer": "adamw_torch"}, 10),
        ({"optimizer": "adamw_torch_fused"}, 8),
        ({"optimizer": "adamw_torch", "torch": (2, 0, 1)}, 12),
        ({"optimizer": "adamw_torch_fused", "weights_dtype": "fp32"}, 16),
        ({"optimizer": "adamw_torch_fused", "ranks": 2}, 10),
        ({"optimizer": "adamw_bnb_8bit"}, 6),
        ({"optimizer": "paged_adamw_32bit"}, 4),
        ({"optimizer": "adamw_torch_fused", "objective": "dpo"}, 10),
        ({"optimizer": "adamw_torch", "strategy": "fsdp", "ranks": 4, "nodes": 2}, 20 / 8),
        ({"optimizer": "adamw_torch", "strategy": "fsdp", "ranks": 4, "nodes": 2, "fsdp": Fsdp(sharding="hybrid")}, 5),
        ({"tuning": "qlora"}, 0.71),
    ],
)
def test_bytes_per_parameter_in_the_optimizer_step(settings, size):
    assert gpu_need(workload(**settings)).phases["optimizer step"] == per_parameter(size)


def test_a_sequence_limit_counts_in_low_only_when_batches_reach_it():
    job = {"tuning": "lora", "micro_batch": 8, "seq_len": 4096}
    limit, packed = gpu_need(workload(**job)).free, gpu_need(workload(**job, packed=True)).free
    assert limit.expected == packed.expected > 100 * GiB
    assert limit.low < 14 * GiB and packed.low > 100 * GiB
    assert gpu_need(workload(**job, packed=True, **zero(2))).free.low < 14 * GiB


@pytest.mark.parametrize(("reentrant", "peak"), [(True, 18869192), (False, 14909128)])
def test_fsdp_1_keeps_the_inputs_of_old_reentrant_checkpoints(reentrant, peak):
    """These two were traced on transformers 4.46.3, whose checkpoints are outside the units."""
    row = next(row for row in rows("traces") if row["seed"] == 71)
    row |= {
        "precision": "fp32",
        "pure": False,
        "weights_dtype": "fp32",
        "attention": "flash",
        "use_reentrant": reentrant,
    }
    row |= {"micro_batch": 4, "seq_len": 128, "gradient_accumulation": 1}
    row["config"] |= {"vocab_size": 100, "num_hidden_layers": 16}
    assert gpu_need(traced(row)._replace(transformers=Version("4.46.3"))).allocated == pytest.approx(peak, rel=0.05)


def test_a_large_evaluation_batch_sets_the_peak():
    assert gpu_need(workload("qwen2.5-0.5b", eval_batch=16)).phase == "evaluation"


def test_a_fused_loss_spares_the_logits():
    plain, fused = (gpu_need(workload("qwen2.5-0.5b", micro_batch=8, fused_loss=each)) for each in (False, True))
    assert plain.parts["logits"] == 12 * 8 * 1024 * 151936
    assert fused.allocated < plain.allocated - 0.9 * plain.parts["logits"]


def test_a_bare_size_has_a_wider_range():
    known = gpu_need(workload(tuning="lora", micro_batch=4, packed=True)).free
    sized = workload(Model(name="7B", origin="size", parameters=LLAMA), tuning="lora", micro_batch=4, packed=True)
    assert gpu_need(sized).free.low < known.low and gpu_need(sized).free.high > known.high


ONE_RANK_LOADS = {"strategy": "fsdp", "fsdp": Fsdp(cpu_ram_efficient_loading=True)}


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"transformers": (4, 46, 3), "weights_dtype": None}, 8 * 4),
        ({"transformers": (4, 46, 3), **ONE_RANK_LOADS}, 2),
        ({"transformers": (5, 27, 1), **ONE_RANK_LOADS}, 8 * 2),
        ({"transformers": (5, 27, 1), "weights_dtype": "auto", **ONE_RANK_LOADS}, 0),
        ({"transformers": (5, 8, 0), "weights_dtype": "auto", **ONE_RANK_LOADS}, 7 * 2),
        ({"device_map": "device"}, 0),
        (zero(3), 0),
    ],
)
def test_host_bytes_per_parameter_while_eight_ranks_load(settings, size):
    assert host.loading(setup_of(workload(ranks=8, **settings))) == per_parameter(size)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"offload": "optimizer", **zero(2)}, 16),
        ({"offload": "all", **zero(3)}, 18),
        ({"offload": "all", "nodes": 2, **zero(3)}, 9),
        ({"offload": "all", **zero(3, offload_optimizer={"device": "nvme"})}, 2),
        ({"offload": "all", "strategy": "fsdp"}, 16),
        ({"offload": "all", "strategy": "fsdp", "tuning": "lora"}, 2),
    ],
)
def test_host_bytes_per_parameter_with_offload(settings, size):
    assert host.offloaded(setup_of(workload(ranks=4, **settings)))[0] == per_parameter(size)


@given(JOBS, st.sets(st.sampled_from([*LEAST, "strategy", "offload", "fsdp", "optimizer", "seq_len", "attention"])))
@example(workload(model_of("llama-2-7b", stored_dtype="bf16"), tuning="lora", micro_batch=32, packed=True), {"tuning"})
def test_a_doubt_never_raises_low(job, guessed):
    settings = {name: each for name, each in job.training.settings.items() if name not in guessed}
    doubted = job._replace(training=replace(job.training, settings=settings))
    for sure, unsure in zip(
        (gpu_need(job).free, *host_need(job)), (gpu_need(doubted).free, *host_need(doubted)), strict=True
    ):
        assert unsure.low - GiB / 8 <= sure.low <= sure.expected <= sure.high
