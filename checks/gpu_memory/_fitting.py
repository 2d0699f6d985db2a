"""A job that fits as it was read. It passes only if that doesn't rest on a favourable guess."""

from preflight.core.findings import Finding, passed, unknown
from preflight.facts.workload import Workload
from preflight.memory.estimate import gpu_need
from preflight.memory.room import is_spread, least_free, share
from preflight.memory.unfavourable import deciding_guesses, without

from .._memory import resting_on
from ._demand import GpuDemand

USUAL_TOKENS = 2048  # a job whose length was not seen passes only if this many would fit
USUAL_BATCH = 8  # the Trainer's default; likewise for a job whose batch was not seen


def fitting(demand: GpuDemand) -> Finding:
    """Pass the job, unless a guessed saving, or a length or a batch that was not seen, decides."""
    workload = demand.workload
    if warning := _only_if_guessed_right(demand):
        return warning
    if workload.training.seq_len is None:
        tokens = min(workload.shape.context or USUAL_TOKENS, USUAL_TOKENS)
        if _expected(workload.with_training(seq_len=tokens)) > demand.free:
            return unknown(f"short sequences fit, but not {tokens} tokens", fix="pass --seq-len")
    if _batch_is_unseen(workload) and _expected(workload.with_training(micro_batch=USUAL_BATCH)) > demand.free:
        return unknown(f"a micro batch of 1 fits, but not one of {USUAL_BATCH}", fix="pass --micro-batch")
    where = "over the GPUs" if is_spread(workload) else "per GPU"
    return passed(f"{share(demand.need.free.expected, demand.free)} {where}", notable=True)


def _only_if_guessed_right(demand: GpuDemand) -> Finding | None:
    def free(reading: Workload) -> int:
        return least_free(demand.job, reading, demand.gpus, demand.memory, demand.holders) or 0

    fields = deciding_guesses(demand.workload, lambda reading: _expected(reading) - free(reading))
    if not fields:
        return None
    costly = without(demand.workload, fields)
    summary = share(_expected(costly), free(costly))
    return resting_on(demand.workload, fields, summary, 'expect "CUDA out of memory"')


def _batch_is_unseen(workload: Workload) -> bool:
    """Tell whether a micro batch of 1 only stands in for one that the command doesn't show."""
    if workload.described or workload.training.micro_batch != 1:
        return False
    source = workload.training.sources.get("micro_batch")
    return source is None or (source.kind == "guess" and not source.asked)


def _expected(workload: Workload) -> int:
    return gpu_need(workload, with_low=False).free.expected
