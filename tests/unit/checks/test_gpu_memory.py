"""The `gpu-memory` check."""

from dataclasses import replace
from pathlib import Path

import pytest

from preflight.core.findings import Status
from preflight.core.text import GiB
from preflight.facts.gpus import Gpu, Gpus, GpuUser
from preflight.facts.job import AccelerateSettings
from preflight.facts.processes import GpuHolders, Leftover, Processes
from preflight.facts.training import DeepSpeed, Setting, Source
from preflight_checks.gpu_memory import free_memory
from tests.support.memory import HOLDER, LORA, cards, job, on_gpus, on_host, ram, saving, with_source
from tests.support.workloads import workload, zero


@pytest.mark.parametrize(("size", "status"), [(24, Status.PASS), (15, Status.WARN), (12, Status.FAIL)])
def test_a_gpu_is_roomy_tight_or_too_small(size, status):
    assert on_gpus(workload(**LORA), cards(size, total=size)).status is status


def test_a_smaller_batch_keeps_the_global_batch():
    finding = on_gpus(workload(**LORA, micro_batch=48, gradient_accumulation=2), cards(24, total=24))
    assert "\n  --per_device_train_batch_size 8\n  --gradient_accumulation_steps 12" in finding.fix


def test_a_guess_only_warns_and_is_named():
    finding = on_gpus(workload(guessed=["tuning"]), cards(24, total=24))
    assert finding.status is Status.WARN and "--tuning" in finding.fix


def test_an_unseen_length_is_unknown_where_it_matters():
    work = workload(tuning="lora", micro_batch=2, seq_len=None, guessed=["seq_len"])
    assert on_gpus(work, cards(24, total=24)).fix == "pass --seq-len"
    assert on_gpus(work, cards(80)).status is Status.PASS


def test_another_job_is_named_and_free_gpus_are_offered():
    finding = on_gpus(workload(**LORA), cards(2, 80), holders=GpuHolders((HOLDER,)))
    assert (finding.status, finding.fault, finding.transient) == (Status.FAIL, "environment", True)
    assert "python old.py" in finding.cause and "CUDA_VISIBLE_DEVICES=1" in finding.fix


def test_only_a_leftover_that_has_the_gpu_open_is_cleaned():
    processes = Processes(leftovers=(Leftover(process=HOLDER, kind="rank"),))
    sure = on_gpus(workload(**LORA), cards(2), holders=GpuHolders((HOLDER,)), processes=processes)
    namesake = on_gpus(workload(**LORA), cards(2), holders=GpuHolders(), processes=processes)
    assert sure.fault == "node" and "preflight clean" in sure.fix
    assert namesake.fault == "environment" and "clean" not in namesake.fix


def test_waiting_does_not_help_a_job_that_is_too_large():
    finding = on_gpus(workload(), cards(2, total=24))
    assert (finding.fault, finding.transient) == ("job", False) and "is held by" in finding.cause


def test_a_sibling_task_is_no_obstacle():
    siblings = GpuHolders((HOLDER._replace(sibling=True),))
    assert on_gpus(workload(**LORA), cards(2), holders=siblings, per_task=True).status is Status.PASS
    assert on_gpus(workload(**LORA), cards(2), per_task=True).status is Status.WARN


def test_mixed_gpus_in_an_unknown_order_only_warn():
    mixed = Gpus(
        devices=(
            Gpu(index=0, name="new", capability=(8, 9), total=8 * GiB, free=8 * GiB),
            replace(cards(80).devices[0], index=1, name="old"),
        )
    )
    assert on_gpus(workload(**LORA), mixed).status is Status.WARN
    assert on_gpus(workload(**LORA), mixed, env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}).status is Status.FAIL


def test_a_spread_model_has_all_the_gpus():
    work = workload("llama-13b", **LORA, device_map="auto")
    assert on_gpus(work, cards(24, 24, total=24)).status is Status.PASS
    assert on_gpus(work, cards(24, total=24)).status is Status.FAIL


def test_unified_memory_is_the_hosts():
    gpus = Gpus(devices=(Gpu(index=0, unified=True),))
    assert [on_gpus(workload(**LORA), gpus, memory=ram(size)).status for size in (120, 10)] == [
        Status.PASS,
        Status.FAIL,
    ]


def test_tensor_parallelism_is_no_false_stop():
    work = workload("llama-2-70b", ranks=8, **LORA, unmodelled=("tensor parallelism",))
    assert on_gpus(work, cards(*[80] * 8)).status is Status.UNKNOWN


def test_with_no_model_a_full_gpu_warns_a_job_but_not_an_admin():
    assert [each.status for each in free_memory(job(), None, cards(2), None, None)] == [Status.WARN]
    assert [each.status for each in free_memory(None, None, cards(2), None, None)] == [Status.PASS]
    assert free_memory(job(), None, cards(40), None, None) == []


def test_accelerate_is_told_in_its_own_words():
    settings = AccelerateSettings(file=Path("ds.yaml"), distributed_type="DEEPSPEED")
    built_by_accelerate = zero(2)["deepspeed"]._replace(reader="accelerate")
    work = workload(ranks=8, gradient_checkpointing=True, strategy="zero2", deepspeed=built_by_accelerate)
    assert "\n  zero_stage: 3  # in ds.yaml" in on_gpus(work, cards(*[32] * 8, total=32), accelerate=settings).fix


def test_offload_is_offered_only_if_the_host_can_take_it():
    work, gpus = workload(ranks=2, gradient_checkpointing=True, **zero(3)), cards(24, 24, total=24)
    assert ["offload" in on_gpus(work, gpus, memory=ram(size)).fix for size in (256, 64)] == [True, False]


def grace_hopper(driver, *users):
    gpu = Gpu(index=0, name="NVIDIA GH200 480GB", total=95 * GiB, free=5 * GiB, users=users)
    return Gpus(devices=(gpu,), driver=driver)


def test_file_cache_in_gpu_memory_gives_way():
    work = workload(**LORA)
    assert on_gpus(work, grace_hopper("570.86.15")).status is Status.PASS
    assert free_memory(job(), None, grace_hopper("570.86.15"), None, None) == []
    older = on_gpus(work, grace_hopper("550.54.15"))
    assert older.status is Status.WARN and "drop_caches" in older.fix
    assert on_gpus(work, grace_hopper("570.86.15", GpuUser(41, 89 * GiB))).status is Status.FAIL


def test_wsl_spills_into_host_ram():
    finding = on_gpus(workload(**LORA), replace(cards(12, total=12), wsl=True))
    assert finding.status is Status.WARN and "WSL" in finding.cause


@pytest.mark.parametrize(
    ("field", "settings", "option"),
    [
        ("tuning", LORA, "--tuning lora"),
        ("strategy", {"ranks": 8, "strategy": "fsdp", "gradient_checkpointing": True}, "--strategy fsdp"),
        ("gradient_checkpointing", {**LORA, "micro_batch": 8}, "--gradient-checkpointing"),
    ],
)
def test_a_favourable_guess_never_makes_a_job_fit(field, settings, option):
    work = workload(**settings)
    gpus = cards(*[32] * work.ranks, total=32)
    guessed = with_source(work, field, Source("guess", "train.py:9"))
    finding = on_gpus(guessed, gpus)
    assert finding.status is Status.WARN and "train.py:9" in finding.cause and finding.fix.endswith(option)
    assert on_gpus(guessed, cards(*[400] * work.ranks, total=400)).status is Status.PASS

    typed = Setting(True, Source("flag", "--lean")).guessed().source
    assert on_gpus(with_source(work, field, typed), gpus).status is Status.PASS


def test_an_unseen_batch_is_unknown_where_it_matters():
    work = workload(tuning="lora", guessed=["micro_batch"])
    assert on_gpus(work, cards(24, total=24)).fix == "pass --micro-batch"


def test_a_model_that_was_only_guessed_fails_nothing():
    work = workload(ranks=8, guessed=["model"])
    assert on_gpus(work, cards(*[24] * 8, total=24)).status is Status.WARN
    assert on_host(work, ram(64)).status is Status.WARN


def test_a_script_may_pick_or_pool_its_gpus():
    assert on_gpus(workload(**LORA, uses_trainer=False), cards(2, 80)).status is Status.WARN
    unread = with_source(workload("llama-13b", **LORA), "device_map", Source("guess", "train.py:9"))
    assert on_gpus(unread, cards(24, 24, total=24)).status is Status.WARN
    assert on_gpus(unread, cards(24, total=24)).status is Status.FAIL


@pytest.mark.parametrize(
    ("feature", "gpu", "load", "save"),
    [
        ("a model split across GPUs", Status.UNKNOWN, Status.FAIL, Status.PASS),
        ("frozen layers", Status.UNKNOWN, Status.FAIL, Status.PASS),
        ("vLLM", Status.FAIL, Status.FAIL, Status.PASS),
        ("Ray", Status.UNKNOWN, Status.UNKNOWN, Status.UNKNOWN),
    ],
)
def test_what_is_not_modelled_silences_only_what_it_affects(feature, gpu, load, save):
    work = workload(ranks=2, unmodelled=(feature,))
    assert on_gpus(work, cards(24, 24, total=24)).status is gpu
    assert on_host(work, ram(16)).status is load
    assert saving(work, ram(500)).status is save


def test_frozen_layers_still_need_their_weights():
    assert on_gpus(workload(unmodelled=("frozen layers",)), cards(8, total=8)).status is Status.FAIL


def test_deepspeeds_16_bit_states_are_no_false_stop():
    config = {"zero_optimization": {"stage": 2}, "bf16": {"bf16_master_weights_and_grads": True}}
    gpus = cards(48, 48, total=48)
    assert on_gpus(workload(ranks=2, **zero(2)), gpus).status is Status.FAIL
    assert on_gpus(workload(ranks=2, strategy="zero2", deepspeed=DeepSpeed(config=config)), gpus).status is Status.WARN


def test_a_change_that_only_fits_the_gpus_says_that_the_ram_is_short():
    work, gpus = workload(**LORA, micro_batch=48), cards(24, total=24)
    assert "would also need more RAM" in on_gpus(work, gpus, memory=ram(1)).fix
    assert "RAM" not in on_gpus(work, gpus, memory=ram(256)).fix
