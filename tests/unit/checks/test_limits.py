from dataclasses import replace

import pytest

from preflight.facts.node import Limits, Rdma, RdmaPort
from preflight_checks.limits import roomy_limits
from tests.support.judging import JOB, TWO_NODES, rehearsal, status


def test_only_a_rehearsal_between_nodes_overrules_memlock():
    facts = TWO_NODES, Rdma(ports=(RdmaPort(device="mlx5_0"),))
    assert status(roomy_limits, *facts, Limits(memlock=65536), rehearsal()) == "warn"
    assert status(roomy_limits, *facts, Limits(memlock=65536), rehearsal(nodes=2)) == "pass"
    assert status(roomy_limits, *facts, Limits(memlock=65536, may_lock=True)) == "pass"


@pytest.mark.parametrize(("used", "expected"), [(0, "pass"), (2000, "warn"), (2046, "fail")])
def test_pids_max(used, expected):
    assert status(roomy_limits, Limits(pids_max=2048, pids_used=used)) == expected


def test_a_running_task_needs_no_room_to_start():
    assert status(roomy_limits, Limits(pids_max=2048, pids_used=2046), replace(JOB, per_task=True)) == "warn"
