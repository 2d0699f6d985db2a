"""What one smoke run is to do. preflight writes it into the environment, and every process of the job reads it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

VARIABLE = "_PREFLIGHT_SMOKE"
CPU_RANKS = 2


class Plan(NamedTuple):
    scratch: str = ""  # a folder that every process may write, and that preflight reads
    device: str = "cpu"  # "cuda": the job's own GPUs, NCCL and kernels. "cpu": stand-ins for them
    ranks: int = 1  # in this run
    job_ranks: int | None = None  # in the real job, on all its nodes
    real_model_limit: int = 0  # a model of at most so many parameters, whose weights are here, stays as it is
    cut_rows: bool = True  # and batches, and evaluations
    cut_steps: bool = True
    cores: Sequence[int] = ()  # those that the job may use; empty for all
    port: int = 0  # a free one, for the ranks to meet at
    read_only: Sequence[str] = ()  # the folders in which the sandbox refuses writes, `scratch` aside

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self._asdict())}


PLAN = Plan(**json.loads(os.environ.get(VARIABLE, "{}")))
