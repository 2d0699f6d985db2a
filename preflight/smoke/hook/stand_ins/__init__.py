"""Lets a job that was written for GPUs run on CPUs. Each stand-in records what was therefore not tried."""

from __future__ import annotations

import os

from ..patching import after_import
from ..plan import PLAN
from . import attention, cuda, distributed, kernels, tensors, trainers, zero


def install() -> None:
    if PLAN.device != "cpu":
        return
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    after_import("torch", cuda.patch)
    after_import("torch", tensors.patch)
    after_import("flash_attn.flash_attn_interface", attention.patch)
    distributed.install()
    kernels.install()
    trainers.install()
    zero.install()
