"""--live with real torch and gloo. A sitecustomize in the job's Python plants each fault in the forked ranks."""

import os
import signal
import sys
import textwrap
import time
from pathlib import Path

import pytest

from preflight.core.findings import Status
from preflight.facts.gpus import Gpu
from preflight.facts.rehearsal import Transport
from preflight.facts.request import Options
from preflight.inspection import prepare
from tests.support.hosts import cluster

BIN = Path(sys.executable).parent
TORCHRUN = [str(BIN / "torchrun"), "--nproc_per_node=3", "--master_port=29611", "train.py"]
PLANT = """
import os, signal, sys, time

def plant():
    import torch, torch.distributed as dist
    def before(name, action):
        real = getattr(dist, name)
        def call(*args, **kwargs):
            action(int(os.environ["RANK"]), *args)
            return real(*args, **kwargs)
        setattr(dist, name, call)
{}

if sys.orig_argv[-1].endswith("ranks.py"):
    os.register_at_fork(after_in_child=plant)
"""
# Runs the NCCL path of the rank program on the CPU, through gloo.
AS_IF_NCCL = """
torch.cuda.set_device = torch.cuda.synchronize = lambda *_: None
for name in ("arange", "zeros"):
    setattr(torch, name, lambda *args, real=getattr(torch, name), device=None, **kwargs: real(*args, **kwargs))
torch.ones = lambda *_, **__: torch.zeros(8, 8)
sys.modules["__main__"].ELEMENTS["nccl"] = 2**16
dist.init_process_group = lambda _, real=dist.init_process_group, **kwargs: real("gloo", **kwargs)
"""


def planted(folder, code=""):
    (folder / "train.py").write_text("")
    (folder / "sitecustomize.py").write_text(PLANT.format(textwrap.indent(textwrap.dedent(code), "    ")))
    return {"PATH": os.environ["PATH"], "PYTHONPATH": str(folder), "GLOO_SOCKET_IFNAME": "lo"}


def rehearse(folder, code="", words=TORCHRUN, nccl=False, timeout=150):
    code = textwrap.dedent(code)
    if nccl:
        code = AS_IF_NCCL + code
    env = planted(folder, code)
    gpus = tuple(Gpu(index=4 + number, name="A100") for number in range(3))
    given = {Transport: Transport(backend="nccl", env=env, gpus=gpus)} if nccl else {}
    options = Options(live=True, only=("collective",), timeout=timeout, python=sys.executable)
    return prepare(words, options, env=env, cwd=folder, given=given).report().findings


def test_a_spot_check_rehearses_on_two_ranks(tmp_path):
    finding = rehearse(tmp_path, words=[])[0]
    assert finding.status is Status.PASS
    assert finding.data["world_size"] == 2 and finding.data["backend"] == "gloo" and finding.data["bus_bandwidth"] > 0


def test_a_slow_rank_is_named(tmp_path):
    delay = "torch.Tensor.__matmul__ = lambda a, b: (time.sleep(0.07 * (os.environ['RANK'] == '2')), a)[1]"
    passed, slow = rehearse(tmp_path, delay)
    assert passed.status is Status.PASS
    assert slow.status is Status.WARN and slow.data["slow_ranks"] == [2]


def test_wrong_results_fail(tmp_path):
    [finding] = rehearse(tmp_path, "before('all_gather', lambda rank, _, own: rank == 1 and own[:3].zero_())")
    assert finding.status is Status.FAIL and finding.data["stage"] == "all-gather"
    assert "wrong result in 3 of 3072 values" in finding.cause


def test_remedies_are_tried_until_one_works(tmp_path):
    [finding] = rehearse(
        tmp_path,
        """
        def crash(rank, *_):
            if rank == 1 and os.environ.get("NCCL_CUMEM_HOST_ENABLE") != "0":
                print("node:1:1 [1] misc/shmutils.cc:1 NCCL WARN cuMem host allocation failed", flush=True)
                os.kill(os.getpid(), signal.SIGSEGV)
        before("all_reduce", crash)
        """,
        nccl=True,
    )
    assert finding.status is Status.FAIL and finding.summary == "rank 1 (GPU 5) failed in all-reduce"
    assert "killed by SIGSEGV after: cuMem host allocation failed" in finding.cause
    assert finding.fix.endswith("must have room for them.\n  export NCCL_CUMEM_HOST_ENABLE=0")


def test_a_hang_names_the_rank_that_the_others_wait_for(tmp_path, monkeypatch):
    monkeypatch.setattr("preflight.cluster.live.rehearsal.LONGEST_STALL", 6)
    monkeypatch.setattr("preflight_checks.collective.HUNG", {"nccl": 4})
    hang = """
        def stack(parts, real=torch.stack):
            if os.environ["RANK"] == "2" and "NCCL_P2P_DISABLE" not in os.environ:
                time.sleep(999)
            return real(parts)
        torch.stack = stack
    """
    [finding] = rehearse(tmp_path, hang, nccl=True)
    assert finding.status is Status.FAIL and finding.summary == "rank 2 (GPU 6) hung in all-gather"
    assert finding.data["remedy"] == "NCCL_P2P_DISABLE=1"


def test_our_own_trouble_is_unknown(tmp_path):
    [finding] = rehearse(tmp_path, "del dist.all_gather")
    assert finding.status is Status.UNKNOWN and "AttributeError" in finding.summary


def test_a_torch_that_does_not_import_is_unknown(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    [finding] = rehearse(tmp_path)
    assert finding.status is Status.UNKNOWN and "libcudnn.so.9" in finding.summary


def test_an_import_that_hangs_ends_within_the_deadline(tmp_path):
    (tmp_path / "torch.py").write_text(
        f"import os, time; open('{tmp_path}/pid', 'w').write(str(os.getpid())); time.sleep(999)"
    )
    [finding] = rehearse(tmp_path, timeout=8)
    assert finding.status is Status.UNKNOWN and "not imported in time" in finding.summary
    assert not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_a_single_rank_is_not_rehearsed(tmp_path):
    assert rehearse(tmp_path, words=[sys.executable, "train.py"])[0].status is Status.SKIP


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_behind(tmp_path, number):
    openmp = "open(f'/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}', 'a')"
    stall = f"{openmp}, open(f'/dev/shm/nccl-{{rank}}', 'w'), time.sleep(999)"
    env = planted(tmp_path, f"import os; before('all_reduce', lambda rank, _: ({stall}))")
    with cluster(1) as [host]:
        shm = Path(f"/proc/{host.pid}/root/dev/shm")
        (shm / "nccl-older").touch()
        process = host.start(
            BIN / "preflight", "check", "--live", "--timeout=300", "--", *TORCHRUN, env=env, cwd=tmp_path
        )
        until(lambda: len(list(shm.glob("nccl-*"))) == 4)
        with (shm / "nccl-of-another-container").open("w"):
            host.signal(process, number)
            assert "Traceback" not in process.communicate()[1]
            until(lambda: not host.processes())
        assert sorted(os.listdir(shm)) == ["nccl-of-another-container", "nccl-older"]
        assert host.sh("ss -Hltn") == ""
