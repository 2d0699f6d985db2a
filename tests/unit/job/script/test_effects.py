"""Process groups, trackers and variables."""

import pytest

from tests.support.scripts import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("print(1)", (None, False, False)),
        ("import house\nhouse.main()", (None, None, False)),
        ("import runpy\nrunpy.run_module('house')", (None, None, False)),
        ("import torch.distributed as dist\ndist.init_process_group('gloo')", ("gloo", True, True)),
        ("import torch\ntorch.distributed.init_process_group('gloo')\ntorch.ones(1).cuda()", ("gloo", True, False)),
        ("import torch\ntorch.distributed.init_process_group('nccl' if torch.x() else 'gloo')", (None, True, False)),
    ],
)
def test_process_groups(project, body, expected):
    script = project.read(body).script
    assert (script.backend, script.distributed, script.cpu_only) == expected


def test_trackers_and_environment(project):
    script = project.read("import os, wandb\nos.environ['WANDB_MODE'] = 'offline'\nwandb.init()").script
    assert script.trackers == (("wandb", "train.py:3", True, "offline", False),)
    assert script.environment == {"WANDB_MODE": "offline"}
