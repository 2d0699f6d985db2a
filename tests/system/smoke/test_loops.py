"""--smoke on hand-written loops, with real ranks."""

import textwrap

import pytest

from preflight import inspect
from tests.support.running import environment, preflight
from tests.support.smoking import needs_a_sandbox, smoke

LOOP = """\
import os, sys, time
import torch, torch.distributed as dist
dist.init_process_group("nccl")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step(batch):
    model(batch.cuda()).pow(2).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
EIGHT = ("torchrun", "--nproc_per_node=8", "train.py")
TWO = ("torchrun", "--nproc_per_node=2", "train.py")


pytestmark = needs_a_sandbox


def loop(body):
    return LOOP + textwrap.dedent(body)


@pytest.mark.parametrize("refusing", ["", "namespaces"])
def test_a_long_job_on_many_nodes_reaches_its_last_line_and_changes_nothing(tmp_path, refusing):
    (tmp_path / "model.pt").write_text("the real one")
    script = loop("""
        loader = torch.utils.data.DataLoader(torch.randn(5000, 4), batch_size=2)
        for epoch in range(300):
            for batch in loader:
                step(batch)
        os.makedirs("out", exist_ok=True)
        torch.save(model.state_dict(), f"out/{rank}.pt")
        torch.save(model.state_dict(), "model.pt")
        print("the last line, on", dist.get_world_size())
    """)
    nodes = ["--nnodes=4", "--node_rank=3", "--master_addr=node1.invalid"]
    (finding,) = smoke(tmp_path, script, "torchrun", *nodes, *EIGHT[1:], refusing=refusing)
    assert finding["status"] == "pass", finding
    assert any("the last line, on 2" in note for note in finding["notes"])
    assert {"NCCL", "3 other nodes", "later steps"} <= set(finding["data"]["not_tried"])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "train.py"]
    assert (tmp_path / "model.pt").read_text() == "the real one"


def test_a_save_at_step_5000_is_reached(tmp_path):
    script = loop("""
        for number in range(100_000):
            step(torch.randn(2, 4))
            if number and number % 5000 == 0:
                torch.save(model.modul.state_dict(), "model.pt")
    """)
    (finding,) = smoke(tmp_path, script, *EIGHT)
    assert (finding["status"], finding["data"]["place"]) == ("fail", "train.py:15")
    assert "modul" in finding["data"]["error"]


def test_the_longest_row_is_reached(tmp_path):
    script = loop("""
        rows = ["word"] * 3000
        rows[2500] = "a very long row"
        for texts in torch.utils.data.DataLoader(rows, batch_size=2):
            step(torch.randn(2, 4) * max({4: 1}[len(text)] for text in texts))
    """)
    (finding,) = smoke(tmp_path, script, *TWO)
    assert (finding["status"], finding["data"]["error"]) == ("fail", "KeyError: 15")


def test_a_hang_is_named_and_a_wait_for_a_working_rank_is_not(tmp_path):
    script = loop("""
        if rank == 0:
            time.sleep(5)
        dist.barrier()
        if rank == 0:
            dist.all_gather_object([None, None], 1)
        dist.barrier()
    """)
    (finding,) = smoke(tmp_path, script, *EIGHT)
    assert finding["status"] == "fail"
    assert finding["data"]["waits"] == ["train.py:16", "train.py:17"]


def test_an_error_of_our_short_loop_is_undone(tmp_path):
    script = loop("""
        losses = []
        for number in range(40):
            losses.append(step(torch.randn(2, 4)))
        assert len(losses) == 40
    """)
    (finding,) = smoke(tmp_path, script, *TWO)
    assert (finding["status"], finding["data"]["steps"]) == ("pass", 40)


def test_an_assertion_about_the_ranks_is_not_the_jobs_fault(tmp_path):
    (finding,) = smoke(tmp_path, loop("assert dist.get_world_size() == 8"), *EIGHT)
    assert finding["status"] == "unknown"
    assert "2 ranks, not 8" in finding["fix"]


def test_spawned_ranks_whose_gradients_are_cleared_learn_nothing(tmp_path):
    script = textwrap.dedent("""
        import torch
        def work(rank):
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for number in range(1000):
                model(torch.randn(2, 4)).sum().backward()
                optimizer.zero_grad()
                optimizer.step()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work)
    """)
    passed, warning = smoke(tmp_path, script, "python", "train.py")
    assert (passed["status"], warning["status"]) == ("pass", "warn")
    assert "no gradients" in warning["summary"]


def test_deepspeed_may_name_a_gpu_that_is_not_here(tmp_path):
    pytest.importorskip("deepspeed")
    (finding,) = smoke(tmp_path, loop("step(torch.ones(4))"), "deepspeed", "--include=localhost:5", "train.py")
    assert (finding["status"], finding["data"]["ranks"]) == ("pass", 1)


def test_running_out_of_time_is_unknown(tmp_path):
    (finding,) = smoke(tmp_path, "import time; time.sleep(600)", "python", "train.py", timeout=8)
    assert (finding["status"], finding["fix"]) == ("unknown", "raise --timeout")


def test_nothing_runs_without_a_sandbox(tmp_path):
    (finding,) = smoke(tmp_path, "open('ran', 'w')", "python", "train.py", refusing="namespaces,landlock")
    assert finding["status"] == "unknown"
    assert not (tmp_path / "ran").exists()


def test_a_shell_scripts_launch_is_tried(tmp_path):
    (tmp_path / "go.sh").write_text("torchrun --nproc_per_node=8 train.py --epochs 3\n")
    script = "import argparse; argparse.ArgumentParser().parse_args()"
    (finding,) = smoke(tmp_path, script, "bash", "go.sh")
    assert finding["status"] == "fail"
    assert "unrecognized arguments: --epochs 3" in finding["data"]["error"]


def test_run_launches_nothing_after_a_crash(tmp_path):
    (tmp_path / "train.py").write_text("open('ran', 'w'); {}['key']")
    done = preflight("run", "--smoke", "--only=smoke", "--", "python", "train.py", cwd=tmp_path)
    assert done.returncode == 125
    assert "KeyError: 'key'" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_a_projects_settings_cannot_turn_it_on(tmp_path):
    (tmp_path / "train.py").write_text("{}['key']")
    (tmp_path / "preflight.toml").write_text("smoke = true")
    done = preflight("check", "--only=smoke,launch", "--", "python", "train.py", cwd=tmp_path)
    assert done.returncode == 0
    assert "miniature of the model: --smoke" in " ".join(done.stdout.split())


def test_on_a_login_node_the_nodes_checks_are_unknown(tmp_path):
    (tmp_path / "train.py").write_text(loop("step(torch.randn(2, 4))"))
    report = inspect(EIGHT, cwd=tmp_path, env=environment(), smoke=True, offline=True, model="70B")
    statuses = {id: status.value for id, status in report.by_check().items()}
    if "no NVIDIA GPU" not in inspect(only=["gpu-count"]).title:
        pytest.skip("this machine has GPUs")
    assert report.ready
    assert [statuses[id] for id in ("smoke", "gpu-count", "host-memory")] == ["pass", "unknown", "unknown"]
