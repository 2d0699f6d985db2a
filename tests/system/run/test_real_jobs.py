"""Real torchrun jobs, on gloo."""

import contextlib
import os
import signal
import subprocess

import pytest

from tests.support.running import BIN, ROOT, environment, findings, free_port, preflight, wait_for

RANK = """\
import os, pathlib, subprocess, sys, time, torch.distributed
torch.distributed.init_process_group("gloo")
daemon = subprocess.run(["sh", "-c", "setsid sleep 300 >/dev/null 2>&1 & echo $!"], capture_output=True, text=True)
worker = os.fork()
if not worker:
    torch.multiprocessing._set_thread_name("pt_data_worker")
else:
    pathlib.Path("pids.tmp" + os.environ["RANK"]).write_text(f"{os.getpid()} {worker} {daemon.stdout}")
    os.rename("pids.tmp" + os.environ["RANK"], "rank" + os.environ["RANK"])
time.sleep(300)
"""


@pytest.fixture
def job(tmp_path):
    """Two ranks, each with a forked worker and a daemon."""
    (tmp_path / "rank.py").write_text(RANK)
    port, pids = free_port(), []
    words = [BIN / "torchrun", "--nproc_per_node=2", f"--master_port={port}", "rank.py"]
    agent = subprocess.Popen(words, cwd=tmp_path, env=environment(), stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: len(list(tmp_path.glob("rank?"))) == 2)
        pids = [list(map(int, path.read_text().split())) for path in tmp_path.glob("rank?")]
        yield agent, port, pids
    finally:
        agent.kill()
        agent.wait()
        for pid in (pid for family in pids for pid in family):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def stale(*options):
    return {pid for finding in findings("stale-processes", *options) for pid in finding["data"].get("pids", ())}


def test_a_job_through_its_life(job, tmp_path):
    agent, port, pids = job
    everyone = {agent.pid, *(pid for family in pids for pid in family)}
    ranks_and_workers = {pid for family in pids for pid in family[:2]}
    second = ["--", "torchrun", "--nproc_per_node=2", f"--master_port={port}", "rank.py"]

    assert not stale() & everyone
    (busy,) = findings("port", *second, cwd=tmp_path)
    assert (busy["status"], busy["data"]["holder"]["pid"]) == ("fail", agent.pid)
    assert "torchrun --nproc_per_node=2" in busy["cause"]
    assert f"--master_port={busy['data']['spare']}" in busy["fix"]

    agent.send_signal(signal.SIGSTOP)
    assert stale() & everyone == {agent.pid, *ranks_and_workers}

    agent.kill()
    agent.wait()
    assert stale() & everyone == ranks_and_workers
    assert not stale("--never-stale", "rank.py") & everyone
    assert findings("port", *second, cwd=tmp_path)[0]["status"] == "pass"


def test_the_example_finetune_runs_to_its_end(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except Exception as error:
        pytest.skip(f"distilgpt2 can't be fetched: {type(error).__name__}")
    launch = ["torchrun", "--nproc_per_node=2", f"--master_port={free_port()}", ROOT / "examples/finetune.py"]
    done = preflight("run", "--", *launch, "--output_dir", tmp_path, "--max_steps=2", timeout=900)
    assert done.returncode == 0, done.stderr
    assert "runs on the CPU" in done.stderr
    assert "train_loss" in done.stdout
    assert (tmp_path / "model.safetensors").exists()
