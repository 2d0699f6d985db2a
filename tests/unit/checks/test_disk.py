"""The `disk` check."""

import os

import pytest

from preflight.core.findings import Status
from preflight.facts.disk import Filesystem, OutputDisk
from preflight.facts.training import Fsdp, Training
from preflight.job.edits import write_fix
from tests.support.edits import TRAINER_FLAGS
from tests.support.storage import read, verdict

GB = 10**9


def judge(cwd, free, *, earlier=(), kind="ext4", inodes=10**6, **job):
    """A model of 1B parameters in fp32: 4 GB of weights, and 12 GB a checkpoint."""
    disk = OutputDisk(Filesystem(cwd / "out", "/data", kind, int(free * GB), inodes), earlier)
    return verdict("disk", cwd, given={OutputDisk: disk}, **{"model": "1B", "output_dir": "out"} | job)


@pytest.mark.parametrize(
    ("job", "needed"),
    [
        ({"save_total_limit": 1}, 24),
        ({"save_total_limit": 3}, 48),
        ({"save_total_limit": 1, "arguments": {"load_best_model_at_end": True}}, 36),
        ({"save_total_limit": 3, "earlier": (12 * GB,) * 2}, 24),
        ({"save_total_limit": 1, "earlier": (12 * GB,) * 5}, 12),
        ({"save_total_limit": 1, "save_only_model": True}, 8),
        ({"save_total_limit": 1, "weights_dtype": "bf16"}, 12),
        ({"save_total_limit": 1, "optimizer": "adamw_bnb_8bit"}, 12),
        ({"save_total_limit": 1, "strategy": "fsdp"}, 32),
        ({"save_total_limit": 9, "arguments": {"max_steps": 600}}, 28),
        ({"arguments": {"save_strategy": "epoch"}}, 40),
        ({"arguments": {"save_steps": 0.1}}, 124),
        ({"arguments": {"max_steps": 10_000, "save_steps": 100}}, 1204),
        ({}, 36),
        ({"save_total_limit": 100}, 36),
        ({"save_total_limit": 9, "arguments": {"max_steps": 10_000}}, 120),
        ({"saves_checkpoints": False}, 4),
        ({"uses_trainer": False, "guessed": ["saves_checkpoints"]}, 4),
    ],
)
def test_the_peak(tmp_path, job, needed):
    assert judge(tmp_path, needed, **job).status is Status.PASS
    short = judge(tmp_path, needed - 0.1, **job)
    assert (short.status, short.data["needed"]) == (Status.WARN, needed * GB)


def test_lora_needs_little(tmp_path):
    assert judge(tmp_path, 0.2, tuning="lora").status is Status.PASS


def test_no_room_for_the_weights_alone_fails(tmp_path):
    assert judge(tmp_path, 1.9).status is Status.FAIL


@pytest.mark.parametrize(
    "doubt",
    [
        {"guessed": ["tuning"]},
        {"guessed": ["output_dir"]},
        {"guessed": ["model"]},
        {"saves_checkpoints": False},
        {"kind": "zfs"},
        {"packages": {"transformers": "4.41.2"}},
        {"job": {"nnodes": 2}},
        {"earlier": (12 * GB,)},
    ],
)
def test_any_doubt_makes_it_a_warning(tmp_path, doubt):
    assert judge(tmp_path, 1.9, **doubt).status is Status.WARN


@pytest.mark.parametrize(("free", "settings"), [(40, {"save_total_limit": 2}), (9, {"save_only_model": True})])
def test_the_fix_fits(tmp_path, free, settings):
    finding = judge(tmp_path, free, save_total_limit=5)
    fix = write_fix(finding, None, Training(dialect=TRAINER_FLAGS)).fix
    assert all(f"--{name} {value}" in fix for name, value in settings.items())
    assert judge(tmp_path, free, **{"save_total_limit": 1} | settings).status is Status.PASS


def test_other_nodes_write_only_their_shards(tmp_path):
    job = {"job": {"nnodes": 4, "node_rank": 2}, "save_total_limit": 1}
    sharded = {"strategy": "fsdp", "fsdp": Fsdp(state_dict_type="sharded")}
    assert judge(tmp_path, 1, **job).status is Status.SKIP
    assert judge(tmp_path, 1, **job, **sharded).data["needed"] == 6 * GB
    assert judge(tmp_path, 1, kind="lustre", **job, **sharded).data["needed"] == 24 * GB


def test_a_file_system_without_a_count_of_inodes(tmp_path, monkeypatch):
    ceph = os.statvfs_result((4096, 4096, 2**40, 2**39, 2**39, 1000, -1, -1, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda path: ceph)
    assert verdict("disk", tmp_path, model="1B", output_dir="out").status is Status.PASS


def test_what_is_not_named_is_unknown(tmp_path):
    assert verdict("disk", tmp_path, model="1B").fix == "pass --output-dir"
    assert verdict("disk", tmp_path, output_dir="out").fix == "pass --model"


def test_earlier_checkpoints_are_sized_and_nothing_is_written(tmp_path):
    assert read(OutputDisk, tmp_path, output_dir="new/run").room.free > 0
    assert not os.listdir(tmp_path)
    (tmp_path / "checkpoint-5/global_step5").mkdir(parents=True)
    (tmp_path / "checkpoint-5/global_step5/states.pt").write_bytes(bytes(700))
    (tmp_path / "checkpoint-best").mkdir()
    assert read(OutputDisk, tmp_path, output_dir=".").checkpoints == (700,)


@pytest.mark.parametrize(("folder", "says"), [("file/out", "not a folder"), ("link/out", "link to nothing")])
def test_something_is_in_the_way(tmp_path, folder, says):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("unmounted")
    finding = verdict("disk", tmp_path, output_dir=folder)
    assert finding.status is Status.FAIL and says in finding.cause
