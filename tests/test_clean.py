"""`clean`, only ever in namespaces of its own, where it can see nothing but what the test started."""

import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from preflight.clean import ending
from preflight.probes import _proc

NAMESPACES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]
PYTHON = shlex.quote(sys.executable)
PRELUDE = f"""
mount -t tmpfs none /dev/shm && ip link set lo up || exit
preflight() {{ {PYTHON} -m preflight "$@"; echo "exit=$?"; }}
MARKS="TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 LOCAL_RANK=0 RANK=0"
await() {{ until [ -s "$1.pid" ]; do sleep 0.05; done; }}
orphan() {{ (env $MARKS setsid {PYTHON} -u rank.py "$@" &); await $1; }}
state() {{ for n; do grep -qs 'State:.[^Z]' /proc/$(cat $n.pid)/status && echo $n alive || echo $n gone; done; }}
"""
RANK = """
import os, signal, socket, sys
name = sys.argv[1]
note = open(name + ".pid", "w")
if name == "listener":
    server = socket.create_server(("", 29500))
    segment = open("/dev/shm/nccl-held", "w")
if name == "theirs":
    os.setuid(65534)
print(os.getpid(), file=note, flush=True)
signal.pause()
"""


@pytest.fixture
def inside(tmp_path):
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace needs root")
    (tmp_path / "rank.py").write_text(RANK)

    def run(script):
        words = [*NAMESPACES, "bash", "-c", PRELUDE + script + "\ntrue"]
        done = subprocess.run(
            words, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200
        )
        assert "Traceback" not in done.stderr
        return " ".join(done.stdout.split())

    return run


def test_it_ends_leftovers_only_when_told_to(inside):
    said = inside(f"""
        orphan listener
        ({PYTHON} -u rank.py bystander &); await bystander
        preflight clean; preflight clean --dry-run --yes; preflight clean --yes --never-stale 'rank.py listener'
        state listener; echo NOW; preflight clean --yes; state listener bystander
        """)
    before, after = said.split("NOW")
    assert "add --yes. exit=1" in before and "port 29500 exit=1" in before
    assert before.endswith("No leftover ranks. exit=0 listener alive ")
    assert "Ended 1 process. Port 29500: free." in after
    assert after.endswith("nccl-held Removed 1 file. exit=0 listener gone bystander alive")


def test_it_asks_on_a_terminal(inside):
    said = inside(f"""
        orphan rank
        for answer in '' y; do
            echo $answer | {PYTHON} -c 'import pty, sys; pty.spawn([sys.executable, "-m", "preflight", "clean"])'
            state rank
        done
        """)
    assert said.count("End 1 process? [y/N]") == 2
    assert "rank alive" in said and said.endswith("rank gone")


def test_other_users_need_their_flag(inside):
    said = inside("orphan theirs; preflight clean --yes; state theirs; preflight clean --yes --all-users; state theirs")
    assert "exit=1 theirs alive" in said and said.endswith("exit=0 theirs gone")


def test_a_running_torchrun_is_spared_and_a_suspended_one_is_ended(inside):
    said = inside(f"""
        {PYTHON} -m torch.distributed.run --master-port 29500 rank.py rank 2>/dev/null &
        echo $! > launcher.pid; await rank
        preflight clean --yes; state launcher rank
        kill -STOP $!; sleep 0.2; preflight clean --yes; state launcher rank
        """)
    assert said.startswith("No leftover ranks. exit=0 launcher alive rank alive")
    assert "suspended launcher" in said and said.endswith("exit=0 launcher gone rank gone")


def test_only_unused_files_of_the_callers_are_removed(inside):
    mapper = (
        "import ctypes, os, signal; file = os.open('/dev/shm/nccl-mapped', os.O_RDWR);"
        "ctypes.CDLL(None).mmap(None, 4096, 3, 1, file, 0); os.close(file);"
        "print(os.getpid(), file=open('mapper.pid', 'w'), flush=True); signal.pause()"
    )
    said = inside(f"""
        (cd /dev/shm; touch nccl-unused torch_9999_1_0 torch_1_1_0 nccl-open nccl-mapped nccl-theirs data)
        ln -s data /dev/shm/nccl-link
        chown 65534 /dev/shm/nccl-theirs; exec 7</dev/shm/nccl-open
        {PYTHON} -c "{mapper}" & await mapper
        preflight clean --yes --all-users; LC_ALL=C ls /dev/shm
        """)
    assert said.endswith("Removed 2 files. exit=0 data nccl-link nccl-mapped nccl-open nccl-theirs torch_1_1_0")


@pytest.mark.parametrize("pidfd", [True, False])
def test_sigkill_follows_and_a_reused_pid_is_spared(pidfd, monkeypatch):
    if not pidfd:
        monkeypatch.delattr("os.pidfd_open", raising=False)
    with subprocess.Popen(
        ["sh", "-c", "trap '' TERM; echo; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        status = _proc.stat(child.pid)
        assert ending.end([SimpleNamespace(pid=child.pid, started=status.started - 1)], grace=0.1) == []
        assert child.poll() is None
        assert ending.end([status], grace=0.1) == []
        assert child.wait() == -signal.SIGKILL
