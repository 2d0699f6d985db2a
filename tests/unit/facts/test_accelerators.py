from pathlib import Path

import pytest

from preflight.facts.accelerators import other_accelerator
from preflight.facts.gpus import Gpus
from preflight.facts.python import Package, PythonEnv, Torch
from tests.support.judging import machine


@pytest.mark.parametrize(
    ("build", "package", "gpus", "expected"),
    [
        ({}, "numpy", Gpus(other="AMD GPUs"), None),  # a laptop's graphics, under a CPU job
        ({}, "torch-npu", Gpus(), "Ascend NPUs"),
        ({"cuda": (12, 4)}, "torch-xla", Gpus(), "XLA devices"),
        ({"cuda": (12, 4)}, "torch-xla", machine(), None),
        ({"cuda": (12, 4)}, "numpy", Gpus(other="AMD GPUs"), None),
        ({"cuda": (12, 4)}, "numpy", Gpus(other="Jetson GPUs"), "Jetson GPUs"),
        ({"hip": "6.2"}, "numpy", Gpus(), "AMD GPUs"),
    ],
)
def test_what_the_job_would_train_on(build, package, gpus, expected):
    python = PythonEnv(executable=Path("python"), prefix=Path(), python=(3, 11), packages={package: Package("1")})
    assert other_accelerator(python, Torch(version="2.5.1", folder=Path(), **build), gpus) == expected
