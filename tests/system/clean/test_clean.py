"""`clean`, only ever in namespaces of its own, where it can see nothing but what the test started."""

import shlex
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from preflight.clean import ending
from preflight.system import proc

NAMESPACES = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"]
PYTHON = shlex.quote(sys.executable)
PRELUDE = f"""
sleep 0.05; mount -t tmpfs none /dev/shm && ip link set lo up || exit
preflight() {{ {PYTHON} -m preflight "$@"; echo "exit=$?"; }}
MARKS="TORCHELASTIC_RUN_ID=none TORCHELASTIC_RESTART_COUNT=0 LOCAL_RANK=0 RANK=0 MASTER_PORT=29500"
await() {{ until [ -s "$1.pid" ]; do sleep 0.05; done; }}
orphan() {{ (env $MARKS setsid {PYTHON} -u rank.py "$@" --local_rank=0 &); await $1; }}
helper() {{ (env $MARKS setsid {PYTHON} -u rank.py "$@" &); await $1; }}
state() {{ for n; do grep -qs 'State:.[^Z]' /proc/$(cat $n.pid)/status && echo $n alive || echo $n gone; done; }}
"""
RANK = """
import os, signal, socket, sys
name = sys.argv[1]
note = open(name + ".pid", "w")
if name == "listener":
    server = socket.create_server(("", 29500))
    segment = open("/dev/shm/nccl-held", "w")
if "detaches" in sys.argv:
    os.system(f"setsid {sys.executable} -u rank.py helper gpu &")
if "gpu" in sys.argv:
    device = open("/dev/nvidia0", "w")
if "retitled" in sys.argv:
    import setproctitle
    setproctitle.setproctitle("trainer")
if "wiped" in sys.argv:
    import ctypes
    start, end = map(int, open("/proc/self/stat").read().split()[49:51])
    ctypes.memset(start, 0, end - start)
if "loader" in sys.argv:
    open("/proc/self/comm", "w").write("pt_data_worker")
if name == "theirs":
    os.setuid(65534)
print(os.getpid(), file=note, flush=True)
signal.pause()
"""
LAUNCHER = """
import os, subprocess, sys
marks = dict(pair.split("=") for pair in sys.argv[1].split())
if title := os.environ.get("TITLE"):
    import setproctitle
    setproctitle.setproctitle(title)
subprocess.run([sys.executable, "-u", "rank.py", *sys.argv[2:]], env=os.environ | marks, start_new_session=True)
"""
# A /dev of our own, in which a plain file can stand for a GPU.
OWN_DEV = """
mkdir -p dev && mount -t tmpfs none dev && mkdir dev/shm dev/pts || exit
for name in null zero urandom tty; do touch dev/$name; mount --bind /dev/$name dev/$name; done
ln -s /proc/self/fd dev/fd; ln -s pts/ptmx dev/ptmx
mount -t devpts none dev/pts && mount --move dev /dev || exit
"""


@pytest.fixture
def inside(tmp_path):
    if subprocess.run([*NAMESPACES, "true"], capture_output=True).returncode:
        pytest.skip("a PID namespace needs root")
    (tmp_path / "rank.py").write_text(RANK)
    (tmp_path / "torchrun").write_text(LAUNCHER)

    def run(script):
        if "retitled" in script or "TITLE" in script:
            pytest.importorskip("setproctitle")
        words = [*NAMESPACES, "bash", "-c", OWN_DEV + PRELUDE + script + "\ntrue"]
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


def test_an_uploader_that_outlived_its_job_is_listed_and_left(inside):
    said = inside("""
        helper uploader; helper loader; helper holder gpu
        preflight clean --yes; state uploader loader holder
        preflight check --only stale-processes
        """)
    assert "Left alone: pid" in said and "rank.py uploader it holds no GPU" in said
    assert "exit=0 uploader alive loader gone holder gone" in said
    assert "preflight clean" not in said and "no sure leftover" in said


@pytest.mark.parametrize("title", ["", "retitled", "wiped"])
def test_a_live_ranks_helper_is_spared_even_on_a_gpu(inside, title):
    said = inside(f"""
        {PYTHON} torchrun "$MARKS" rank gpu detaches {title} & await rank; await helper
        preflight clean --yes; state rank helper
        """)
    assert "may still be running" in said and said.endswith("exit=0 rank alive helper alive")


@pytest.mark.parametrize("title", ["my experiment", "init_training", "init", "systemd"])
def test_a_launchers_title_does_not_orphan_its_ranks(inside, title):
    said = inside(f"""
        TITLE='{title}' {PYTHON} torchrun "$MARKS" rank gpu & await rank
        preflight clean --yes; state rank
        """)
    assert said == "No leftover ranks. exit=0 rank alive"


def test_an_orphan_that_changed_its_title_is_found(inside):
    said = inside(f"""
        helper rank gpu retitled; helper opaque gpu wiped
        (setsid {PYTHON} rank.py server gpu retitled &); await server
        preflight clean --yes; state rank opaque server
        preflight check --only stale-processes
        """)
    assert "rank.py opaque gpu wiped it changed its title" in said
    assert "exit=0 rank gone opaque alive server alive" in said
    assert "1 orphan with a changed title" in said and "preflight clean" not in said


@pytest.mark.parametrize(
    ("variable", "stopped"),
    [("LSB_JOBID=7", "$!"), ("PBS_JOBID=7.head", "$!"), ("SLURM_JOB_ID=7", "$!"), ("", "$! $(cat listener.pid)")],
)
def test_a_job_that_a_scheduler_suspended_is_spared(inside, variable, stopped):
    said = inside(f"""
        {variable} setsid {PYTHON} torchrun "$MARKS" listener & echo $! > launcher.pid; await listener
        kill -STOP {stopped}; sleep 0.2; preflight clean --yes; state launcher listener
        preflight check --only stale-processes,port -- torchrun --master-port 29500 rank.py
        """)
    assert "may resume it No leftover ranks. exit=0 launcher alive listener alive" in said
    assert "29500 is held" in said and "preflight clean" not in said


def test_batches_of_a_job_in_another_pid_namespace_are_spared(inside):
    said = inside(f"""
        cat > maker.sh <<'END'
echo 5000 > /proc/sys/kernel/ns_last_pid
sleep 60 & touch /dev/shm/torch_$!_1_0; echo $! > maker.pid; wait
END
        unshare --pid --fork --mount-proc bash maker.sh & await maker
        preflight clean --yes
        unshare --pid --fork --mount-proc {PYTHON} -m preflight clean --yes
        ls /dev/shm
        """)
    assert said.startswith("No leftover ranks. exit=0 No leftover ranks. Left alone in /dev/shm")
    assert said.endswith("torch_5001_1_0 torch_5001_1_0")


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
        status = proc.stat(child.pid)
        assert ending.end([SimpleNamespace(pid=child.pid, started=status.started - 1)], grace=0.1) == []
        assert child.poll() is None
        assert ending.end([status], grace=0.1) == []
        assert child.wait() == -signal.SIGKILL


def test_real_ranks_that_changed_their_title_go_with_their_loaders(inside, tmp_path):
    (tmp_path / "retitled.py").write_text(
        "import os, setproctitle, signal, subprocess, sys, torch\n"
        "torch.distributed.init_process_group('gloo')\n"
        "subprocess.Popen([sys.executable, '-u', 'rank.py', 'uploader'], start_new_session=True)\n"
        "setproctitle.setproctitle('trainer')\n"
        "batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1)); next(batches)\n"
        "print(batches._workers[0].pid, file=open('worker.pid', 'w'), flush=True)\n"
        "print(os.getpid(), file=open('rank.pid', 'w'), flush=True); signal.pause()\n"
    )
    said = inside(f"""
        {PYTHON} -m torch.distributed.run --master-port 29500 retitled.py & await rank; await uploader
        kill -KILL $!; wait; preflight clean --yes; state rank worker uploader
        """)
    assert "Ended 2 processes" in said and said.endswith("exit=0 rank gone worker gone uploader alive")
