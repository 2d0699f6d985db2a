from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.edits import Edit
from preflight.core.text import GiB, MiB
from preflight.facts.host import Host
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.facts.node import SharedMemory
from preflight.facts.training import Training
from preflight_checks._shm import Layout
from preflight_checks.shm import room_in_shm
from tests.support.judging import JOB, SCRIPT, cards, judge, rehearsal, status


@pytest.mark.parametrize(
    ("version", "ranks", "nodes", "nvlink", "least", "most"),
    [
        ((2, 14, 3), 8, 1, True, 32, 32),
        ((2, 14, 3), 2, 1, False, 45, 155),
        ((2, 14, 3), 4, 1, False, 145, 384),
        ((2, 14, 3), 8, 1, False, 308, 841),
        ((2, 27, 5), 8, 1, True, 0, 0),
        ((2, 27, 5), 8, 1, False, 147, 809),
        ((2, 27, 5), 8, 2, True, 32, 252),
        ((2, 31, 0), 8, 1, False, 0, 809),
    ],
)
def test_shm_bounds(version, ranks, nodes, nvlink, least, most):
    layout = Layout(NcclLibrary(version=version), NcclSettings(), cards(ranks, nvlink), (12, 4), ranks, nodes)
    assert (round(layout.least() / MiB), round(layout.most() / MiB)) == (least, most)


NAMES = "P2P_DISABLE P2P_LEVEL SHM_DISABLE CUMEM_ENABLE CUMEM_HOST_ENABLE RUNTIME_CONNECT"

NAMES += " BUFFSIZE MIN_NCHANNELS MAX_NCHANNELS"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    minor=st.integers(7, 33),
    ranks=st.integers(1, 8),
    nodes=st.integers(1, 2),
    values=st.dictionaries(st.sampled_from(NAMES.split()), st.sampled_from(["0", "1", "-1", "8", "x", "", "0x100000"])),
)
def test_the_lower_bound_is_never_above_the_safe_one(minor, ranks, nodes, values):
    chosen = NcclSettings(values={f"NCCL_{name}": value for name, value in values.items()})
    layout = Layout(NcclLibrary(version=(2, minor, 3)), chosen, cards(ranks), (12, 8), ranks, nodes)
    assert 0 <= layout.least() <= layout.most()


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (SCRIPT, "fail"),
        (SCRIPT._replace(environment={"NCCL_SHM_DISABLE": "1"}), "warn"),
        (SCRIPT._replace(backend="gloo"), "pass"),
        (replace(JOB, on_cpu=True), "pass"),
        (replace(JOB, per_task=True), "warn"),
        (replace(JOB, nproc_per_node=None), "unknown"),
        (rehearsal(), "pass"),
        (rehearsal("gloo"), "fail"),
        (rehearsal(stage="init"), "fail"),
    ],
)
def test_small_shm_stops_only_what_is_certain(change, expected):
    assert status(room_in_shm, SharedMemory(total=64 * MiB, free=64 * MiB), change) == expected


@pytest.mark.parametrize(
    ("container", "words"),
    [("kubernetes", "emptyDir"), ("docker", "docker run --shm-size"), ("apptainer", "remount"), (None, "remount")],
)
def test_the_shm_fix_leads_with_what_works_from_inside(container, words):
    (finding,) = judge(room_in_shm, SharedMemory(total=128 * MiB, free=128 * MiB), Host(name="a", container=container))
    assert finding.fix.index("NCCL_SHM_DISABLE=1") < finding.fix.index(words)


@pytest.mark.parametrize("total", [None, GiB])
def test_a_read_only_shm_is_no_pass_even_where_nccl_needs_none(total):
    alone = replace(JOB, nproc_per_node=1)
    assert status(room_in_shm, SharedMemory(total=total, free=total, writable=False), alone, NcclSettings()) == "warn"


def test_the_loaders_fix_is_an_edit_of_the_job():
    hungry = Training(loader_workers=16, micro_batch=64)
    (finding,) = judge(room_in_shm, SharedMemory(total=256 * MiB, free=256 * MiB), hungry)
    assert finding.edits == (Edit("loader_workers", 0),)


def test_hungry_loaders_hide_no_certain_failure_of_nccl():
    hungry = Training(loader_workers=16, micro_batch=64)
    nccl, loaders = judge(room_in_shm, SharedMemory(total=64 * MiB, free=64 * MiB), hungry)
    assert (nccl.status, "NCCL needs" in nccl.summary, loaders.status) == ("fail", True, "warn")
