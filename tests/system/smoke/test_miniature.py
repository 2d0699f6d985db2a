"""The miniature and the stand-ins, against the real libraries. The scripts in `jobs/` make the assertions."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.smoke import hook
from preflight.smoke.hook.plan import Plan

JOBS = Path(__file__).parent / "jobs"
# Only these two parts of the hook: the others would cut the scripts' steps short.
SITECUSTOMIZE = """
from preflight_hook import miniature, stand_ins
stand_ins.install()
miniature.install()
"""


def run_hooked(folder, *argv, **plan):
    """Run Python in a folder, and return its output and the events that the hook recorded."""
    shutil.copytree(Path(hook.__file__).parent, folder / "site/preflight_hook")
    (folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE)
    (folder / "events").mkdir()
    environment = os.environ | Plan(scratch=str(folder), **plan).to_environment()
    environment |= {"PYTHONPATH": str(folder / "site"), "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    done = subprocess.run([sys.executable, *argv], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line for path in (folder / "events").iterdir() for line in path.read_text().splitlines()]
    return done.stdout, [json.loads(line) for line in lines]


def not_tried(events):
    return {event["what"] for event in events if event["kind"] == "not-tried"}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    pytest.importorskip("peft")
    return run_hooked(tmp_path_factory.mktemp("job"), JOBS / "miniatures.py", real_model_limit=200_000)


def test_every_way_to_load_a_model_works(loaded):
    output, events = loaded
    assert json.loads(output.splitlines()[-1])["errors"] == {}
    assert [event for event in events if event["kind"] == "hook-error"] == []


def test_a_model_is_recorded_as_it_was_asked_for(loaded):
    _, events = loaded
    model, counts = (event for event in events if event.get("name") == "qlora")
    assert (model["dtype"], model["attention"]) == ("bfloat16", "flash_attention_2")
    assert model["quantization"]["load_in_4bit"]
    assert model["config"]["hidden_size"] == 512
    layer = 2 * 512 * 512 + 2 * 512 * 256 + 3 * 512 * 1408 + 2 * 512
    assert model["parameters"] == 3 * layer + 2 * 300 * 512 + 512
    assert counts["trainable"] == 3 * 4 * ((512 + 512) + (1408 + 512))


def test_each_stand_in_says_what_was_not_tried(loaded):
    _, events = loaded
    expected = {"CUDA", "flash attention", "quantisation", "fp16 arithmetic", "torch.compile", "the real weights"}
    assert not_tried(events) >= expected


def test_a_script_for_eight_gpus_shards_on_two_cpu_ranks(tmp_path):
    pytest.importorskip("deepspeed")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    output, events = run_hooked(tmp_path, *launcher, JOBS / "sharding.py", ranks=2, job_ranks=8)
    assert "12 != 2 * 1 * 8" in output
    assert not_tried(events) >= {"NCCL", "a device mesh of 8 ranks", "the optimizer DeepSpeedCPUAdam"}
    assert "the checkpoint's shards" in not_tried(events)
