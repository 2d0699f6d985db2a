"""`run --watch` changes nothing for the job."""

import contextlib
import fcntl
import os
import re
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest

from preflight.explain import Log
from preflight.facts.host import Cgroups
from preflight.text import GiB, MiB
from preflight.watch.account import Predicted, diagnose, peak_lines
from preflight.watch.sampler import Peaks, Use, oom_kills

PIPE = subprocess.PIPE
WATCH = "import os, sys; from preflight.watch import watch; {}; sys.exit(watch(sys.argv[1:], dict(os.environ), None))"


def watching(*words, before="pass"):
    return [sys.executable, "-c", WATCH.format(before), *map(str, words)]


def python(code):
    return [sys.executable, "-u", "-c", code]


@contextlib.contextmanager
def started(words, **options):
    options = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "start_new_session": True} | options
    with subprocess.Popen(words, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_input_output_and_exit_code_pass_through():
    data = bytes(range(256)) * 20_000
    done = subprocess.run(watching("sh", "-c", "cat; printf oops >&2; exit 7"), input=data, capture_output=True)
    assert (done.returncode, done.stdout == data) == (7, True)
    assert done.stderr.startswith(b"oops\n\npreflight: the job exited with status 7")


def test_two_streams_to_one_place_keep_their_order():
    job = watching("sh", "-c", "for n in $(seq 300); do echo $n; echo $n >&2; done")
    lines = subprocess.run(job, stdout=PIPE, stderr=subprocess.STDOUT).stdout.split()
    assert lines[:600] == [str(number // 2).encode() for number in range(2, 602)]


def test_a_death_by_signal_is_passed_on():
    assert subprocess.run(watching("sh", "-c", "kill -TERM $$"), capture_output=True).returncode == -signal.SIGTERM


def test_the_job_inherits_what_it_would_have():
    job = ["sh", "-c", "grep -E '^Sig(Blk|Ign)' /proc/self/status; ls /proc/self/fd; env | sort; ulimit -a"]
    caller = ["sh", "-c", 'trap "" HUP; exec 7</dev/null; exec "$@"', "sh"]
    run = [sys.executable, "-m", "preflight", "run", "--watch", "--only", "cpu", "--"]
    assert subprocess.check_output([*caller, *run, *job]) == subprocess.check_output([*caller, *job])


def test_a_closed_stream_stays_closed_and_a_reader_that_leaves_is_noticed():
    closed = subprocess.run(
        ["sh", "-c", 'exec "$@" >&-', "sh", *watching("sh", "-c", "test ! -e /proc/$$/fd/1")], stderr=PIPE
    )
    assert closed.returncode == 0
    with started(watching("yes")) as watcher:
        watcher.stdout.close()
        assert watcher.wait(60) == -signal.SIGPIPE


def test_a_terminal_stays_a_terminal():
    job = python(
        "import os, time\n"
        "print(os.isatty(1), os.isatty(2), os.get_terminal_size(2).columns, end='\\rbar\\n')\n"
        "while os.get_terminal_size(2).columns != 99: time.sleep(0.01)\n"
        "print('resized'); print('read', input())"
    )
    master, slave = os.openpty()
    seen = b""

    def resize(columns):
        fcntl.ioctl(master, termios.TIOCSWINSZ, bytes([24, 0, columns, 0, 0, 0, 0, 0]))

    def expect(text):
        nonlocal seen
        while text not in seen:
            seen += os.read(master, 4096)

    resize(123)
    with started(
        ["setsid", "--ctty", "timeout", "--foreground", "60", *watching(*job)],
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=False,
    ):
        os.close(slave)
        expect(b"True True 123\rbar\r\n")
        resize(99)
        expect(b"resized")
        os.write(master, b"hello\n")
        expect(b"read hello")
        expect(b"exited with status 0")
    os.close(master)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_arrives_once(send):
    numbers = [signal.SIGINT, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGTERM]
    job = python(
        "import os, signal, sys\n"
        f"for number in {list(map(int, numbers))}: signal.signal(number, lambda n, _: os.write(1, b'%d\\n' % n))\n"
        "print('ready'); sys.stdin.read()"
    )
    with started(watching(*job)) as watcher:
        assert watcher.stdout.readline() == b"ready\n"
        for number in numbers:
            send(watcher.pid, number)
            assert int(watcher.stdout.readline()) == number
            time.sleep(0.1)
        watcher.stdin.close()
        assert watcher.stdout.read() == b""


@pytest.mark.parametrize(
    ("send", "number", "shell"), [(os.killpg, signal.SIGINT, ""), (os.kill, signal.SIGTERM, '"$@"; exit')]
)
def test_a_request_to_stop_leaves_no_process(send, number, shell, tmp_path):
    (tmp_path / "train.py").write_text("import os, time; os.write(1, b'ready\\n'); time.sleep(300)")
    job = [
        Path(sys.executable).with_name("torchrun"),
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        tmp_path / "train.py",
    ]
    with started(watching(*(["sh", "-c", shell, "sh"] if shell else []), *job)) as watcher:
        assert [watcher.stdout.readline() for _ in range(2)] == [b"ready\n"] * 2
        family = psutil.Process(watcher.pid).children(recursive=True)
        send(watcher.pid, number)
        assert b"after a request to stop" in watcher.communicate(timeout=120)[1]
        assert list(filter(is_running, family)) == []


def test_a_rank_that_outlives_the_launcher_is_named_and_can_still_write():
    launcher = "exec 3<&0; RANK=5 LOCAL_RANK=1 sh -c 'echo $$; read line <&3; echo $line' & exit 1"
    with started(watching("sh", "-c", launcher)) as watcher:
        pid = int(watcher.stdout.readline())
        assert watcher.wait(60) == 1
        output, errors = watcher.communicate(b"still here\n")
    assert output == b"still here\n"
    assert f"1 rank outlived the launcher: rank 5 (pid {pid})".encode() in errors


def test_the_job_goes_on_when_the_watcher_is_killed():
    with started(watching("sh", "-c", "echo ready; read line; seq 100000; echo $line >&2")) as watcher:
        watcher.stdout.readline()
        watcher.kill()
        watcher.wait()
        output, errors = watcher.communicate(b"finished\n")
    assert (output.split()[-1], errors) == (b"100000", b"finished\n")


@pytest.mark.parametrize(
    "part", ["Log.feed", "Log.close", "Sampler.__init__", "Sampler.start", "Family.look", "sampling_memory"]
)
def test_a_fault_of_ours_does_not_reach_the_job(part):
    before = f"from preflight.watch import observer; observer.{part} = lambda *_: 1 / 0"
    done = subprocess.run(watching("sh", "-c", "seq 50000; exit 3", before=before), capture_output=True)
    assert (done.returncode, len(done.stdout.split())) == (3, 50000)
    assert b"Traceback" not in done.stderr


def test_the_peak_is_measured():
    job = python("import time; block = b'x' * 200 * 2**20; time.sleep(2.5)")
    errors = subprocess.run(watching(*job), capture_output=True, text=True).stderr
    assert 200 <= int(re.search(r"job's RAM +(\d+) MiB", errors)[1]) < 230


def test_peaks_stand_beside_the_predictions():
    peaks = Peaks(job=3 * GiB, gpus={0: Use(70 * GiB, 80 * GiB), 1: Use(20 * GiB, 80 * GiB)})
    assert list(peak_lines(peaks, Predicted(host=4 * GiB, gpu=19 * GiB, gpus=(1,)))) == [
        "peak  job's RAM  3 GiB (predicted 4 GiB)",
        "peak  GPU 1      20 GiB of 80 GiB (predicted 19 GiB)",
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [("memory.events", "oom 9\noom_kill 4\n"), ("memory.oom_control", "oom_kill_disable 0\noom_kill 4\n")],
)
def test_kills_are_counted_in_both_cgroup_versions(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert oom_kills(Cgroups(memory=(tmp_path,))) == 4


def test_measurements_decide_only_what_the_output_leaves_open():
    def told(output, **measured):
        log = Log("-")
        log.feed(output.encode())
        return diagnose(log, 1, Peaks(**measured))

    sigkill = "failed (exitcode: -9) local_rank: 0 (pid: 7) of binary: python"
    kill = {"oom_kills": 1, "last_kill": time.monotonic(), "cgroup": Use(47 * GiB, 48 * GiB)}
    found = told("Loading checkpoint shards: 0%\n" + sigkill, **kill)
    assert found.summary == "the cgroup reached its 48 GiB limit and the kernel killed rank 0"
    assert (found.confidence, found.rank, found.phase) == ("high", 0, "loading")
    assert (told("", **kill).cause, told("KeyError: 1", **kill).cause) == ("host-oom", "script-error")
    assert told(sigkill, oom_kills=0).confidence == "low"
    assert told("ncclSystemError: System call failed", shm=Use(64 * MiB, 64 * MiB)).cause == "shm"
    assert told("", shm=Use(MiB, 64 * MiB)).cause == "unknown"
