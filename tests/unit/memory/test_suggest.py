"""The changes with which a job would fit."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.edits import Edit
from preflight.core.text import GiB
from preflight.facts.job import Job, Launcher
from preflight.memory.budget import MemoryBudget, fits, whole_budget
from preflight.memory.suggest import suggestions
from tests.support.any_workload import JOBS
from tests.support.workloads import model_of, workload, zero


@settings(max_examples=40)
@given(JOBS, st.sampled_from([16, 80]), st.sampled_from([32, 512]))
def test_suggestions_fit_and_those_that_change_the_result_come_last(job, gpu, ram):
    room = whole_budget(gpu * GiB, ram * GiB)
    offered = [] if fits(job, room) else list(suggestions(job, Job(launcher=Launcher(name="torchrun")), room))
    assert all(each.gpu < room.gpu and each.host < room.host for each in offered)
    assert [each.changes_result for each in offered] == sorted(each.changes_result for each in offered)


def offered(job, budget):
    return list(suggestions(job, Job(launcher=Launcher(name="torchrun")), budget))


def test_more_nodes_are_offered_only_if_each_has_the_ram():
    job = workload("llama-2-70b", ranks=8, gradient_checkpointing=True, **zero(3))
    roomy, tight = (offered(job, whole_budget(80 * GiB, ram * GiB)) for ram in (512, 8))
    assert any(each.more_gpus for each in roomy)
    assert not tight


@pytest.mark.parametrize(("ram", "sharded"), [(512, False), (64, True)])
def test_sharding_comes_with_sharded_saves_where_a_gathered_one_would_not_fit(ram, sharded):
    job = workload(model_of("llama-2-7b", stored_dtype="bf16"), ranks=8, transformers="4.46.3")
    first = offered(job, whole_budget(40 * GiB, ram * GiB))[0]
    assert Edit("strategy", "fsdp") in first.edits
    assert (Edit("state_dict_type", "sharded") in first.edits) == sharded


def test_a_split_batch_is_offered_once():
    job = workload(tuning="lora", gradient_checkpointing=True, micro_batch=48, gradient_accumulation=2)
    first, *others = offered(job, MemoryBudget(gpu=24 * GiB))
    assert first.edits == (Edit("micro_batch", 8), Edit("gradient_accumulation", 12))
    assert not any(Edit("micro_batch", 8) in each.edits for each in others)
