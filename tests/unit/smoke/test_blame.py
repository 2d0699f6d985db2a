"""Which of our changes an error may depend on."""

from types import SimpleNamespace

import pytest

from preflight.facts.smoke import Batch, Crash, Diagnosis, StackFrame
from preflight.smoke import blame
from preflight.smoke.hook.plan import Plan

EVERY_CHANGE = dict.fromkeys(blame.MAY_CAUSE, ("changed",))
ATTEMPT = SimpleNamespace(
    changes=EVERY_CHANGE,
    refused=(),
    overflowed=False,
    displaced=frozenset(),
    output="",
    launch=SimpleNamespace(plan=Plan()),
)


def crash(error, code="run()", owner="user", path="/job/train.py", stage="training", function="main", **fields):
    kinds, _, message = error.partition(": ")
    frames = (StackFrame(path, 7, function, code, owner),)
    return Crash(kinds=tuple(kinds.split()), message=message, frames=frames, stage=stage, **fields)


def in_library(error, **fields):
    return crash(error, code="raise error", owner="library", path="/env/site-packages/peft/x.py", **fields)


@pytest.mark.parametrize(
    "error",
    [
        crash("TypeError: __init__() got an unexpected keyword argument 'device_map'"),
        crash("AttributeError: 'Args' object has no attribute 'output_dir'", stage="end"),
        crash("KeyError: 'labl'", code="batch['labl'].cuda()"),
        crash("ModuleNotFoundError ImportError: No module named 'peft'"),
        in_library("ValueError: Target modules {'qkv'} not found in the base model"),
        in_library("ValueError: ds train_micro_batch_size_per_gpu=8 vs hf per_device_train_batch_size=2"),
        in_library("ValueError: `fp16.auto_cast` not found in kwargs", function="fill_match"),
        in_library("IndexError: index out of range in self", batch=Batch(2, 9, highest_id=50, embedding_rows=50)),
    ],
    ids=lambda error: error.error,
)
def test_an_error_of_the_jobs_own(error):
    attempt = SimpleNamespace(**vars(ATTEMPT) | {"changes": EVERY_CHANGE.keys() - {"steps"}})
    assert blame.obstacle(attempt, error, Diagnosis(), runs_here=True) == ""
    assert blame.suspects(attempt, error, Diagnosis()) == []


@pytest.mark.parametrize(
    ("error", "suspect"),
    [
        (crash("RuntimeError: mat1 and mat2 shapes cannot be multiplied"), "miniature"),
        (crash("ValueError: too narrow", code="raise ValueError('too narrow')"), "miniature"),
        (crash("AssertionError", code="assert world == 8"), "ranks"),
        (in_library("ValueError: num_samples should be a positive integer"), "rows"),
        (crash("FileNotFoundError OSError: out/checkpoint-500", stage="end"), "steps"),
        (crash("KeyError: 'eval_loss'", code="log_history[3]['eval_loss']", stage="end"), "steps"),
        (in_library("RuntimeError: expected scalar type BFloat16"), "stand-in"),
    ],
)
def test_an_error_that_may_be_ours(error, suspect):
    assert suspect in blame.suspects(ATTEMPT, error, Diagnosis())


@pytest.mark.parametrize(
    "error",
    [
        crash("URLError OSError: <urlopen error [Errno 101] Network is unreachable>"),
        crash("PermissionError OSError: /data"),
        crash("TypeError: no such thing", owner="hook"),
        crash("RuntimeError: Found no NVIDIA driver"),
        crash("KeyError: 'SLURM_PROCID'"),
        crash("FileNotFoundError OSError: No such file or directory: '/local_nvme/job/rows'"),
    ],
    ids=lambda error: error.error,
)
def test_an_error_of_the_surroundings(error):
    assert blame.obstacle(ATTEMPT, error, Diagnosis(), runs_here=False)


def test_the_hook_is_not_blamed_for_a_call_that_it_passes_on():
    error = crash("TypeError: unexpected keyword argument", code="return original(*args, **kwargs)", owner="hook")
    assert blame.obstacle(ATTEMPT, error, Diagnosis(), runs_here=True) == ""
