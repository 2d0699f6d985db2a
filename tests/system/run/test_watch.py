"""`run --watch` changes nothing for the job."""

import contextlib
import fcntl
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil
import pytest

PIPE = subprocess.PIPE
WATCH = (
    "import os, sys; from preflight.run.watch import watch; {}; sys.exit(watch(sys.argv[1:], dict(os.environ), None))"
)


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
@pytest.mark.parametrize("ignored", ["", "INT HUP"], ids=["plain", "as-under-nohup-in-the-background"])
def test_each_signal_arrives_once(send, ignored):
    caller = ["sh", "-c", f'trap "" {ignored}; exec "$@"', "sh"] if ignored else []
    numbers = [signal.SIGINT, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGTERM]
    job = python(
        "import os, signal, sys\n"
        f"for number in {list(map(int, numbers))}: signal.signal(number, lambda n, _: os.write(1, b'%d\\n' % n))\n"
        "print('ready'); sys.stdin.read()"
    )
    with started([*caller, *watching(*job)]) as watcher:
        assert watcher.stdout.readline() == b"ready\n"
        for number in numbers:
            send(watcher.pid, number)
            assert int(watcher.stdout.readline()) == number
            time.sleep(0.1)
        watcher.stdin.close()
        assert watcher.stdout.read() == b""


def test_ctrl_c_lets_torchrun_end_its_ranks(tmp_path):
    (tmp_path / "train.py").write_text("import os, time; os.write(1, b'ready\\n'); time.sleep(300)")
    torchrun = Path(sys.executable).with_name("torchrun")
    job = [torchrun, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", tmp_path / "train.py"]
    with started(watching(*job)) as watcher:
        assert [watcher.stdout.readline() for _ in range(2)] == [b"ready\n"] * 2
        family = psutil.Process(watcher.pid).children(recursive=True)
        os.killpg(watcher.pid, signal.SIGINT)
        assert b"after a request to stop" in watcher.communicate(timeout=120)[1]
        assert list(filter(is_running, family)) == []


def reporting(*numbers):
    """A job that prints its pid, and then each of these signals as it comes."""
    return python(
        "import os, signal, sys\n"
        f"for number in {list(map(int, numbers))}: signal.signal(number, lambda n, _: os.write(1, b'%d\\n' % n))\n"
        "os.write(1, b'%d\\n' % os.getpid()); sys.stdin.read()"
    )


def remaining_output(watcher):
    time.sleep(0.6)  # longer than a signal is held back
    return watcher.communicate(timeout=60)[0]


def await_status(pid, status):
    until = time.monotonic() + 30
    while psutil.Process(pid).status() != status:
        assert time.monotonic() < until
        time.sleep(0.02)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_unusual_signals_arrive_once_too(send):
    numbers = [signal.SIGCONT, signal.SIGTSTP, signal.SIGURG, signal.SIGPROF, signal.SIGRTMIN + 3]
    with started(watching(*reporting(*numbers))) as watcher:
        watcher.stdout.readline()
        time.sleep(0.3)
        for number in numbers:
            send(watcher.pid, number)
            assert int(watcher.stdout.readline()) == number
        assert remaining_output(watcher) == b""


def test_a_signal_to_us_and_then_to_the_group_is_not_repeated():
    with started(watching(*reporting(signal.SIGTERM))) as watcher:  # as timeout(1) sends it
        watcher.stdout.readline()
        time.sleep(0.3)
        os.kill(watcher.pid, signal.SIGTERM)
        time.sleep(0.02)
        os.killpg(watcher.pid, signal.SIGTERM)
        assert remaining_output(watcher) == b"15\n"


def test_a_signal_by_command_line_arrives_once():
    with started(watching(*reporting(signal.SIGTERM), "train.py")) as watcher:  # as pkill -f sends it
        watcher.stdout.readline()
        time.sleep(0.3)
        top = psutil.Process(watcher.pid)
        for process in [each for each in (top, *top.children()) if "train.py" in each.cmdline()]:
            process.terminate()
        assert remaining_output(watcher) == b"15\n"


def test_a_job_that_makes_its_own_group_still_gets_the_groups_signal():
    job = reporting(signal.SIGINT)
    job[-1] = "import os; os.setpgid(0, 0)\n" + job[-1]
    with started(watching(*job)) as watcher:
        watcher.stdout.readline()
        time.sleep(0.3)
        os.killpg(watcher.pid, signal.SIGINT)
        assert remaining_output(watcher) == b"2\n"


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_job_is_suspended_and_resumed_with_us(send):
    with started(watching(*reporting()), start_new_session=False, preexec_fn=os.setpgrp) as watcher:
        pids = [int(watcher.stdout.readline()), watcher.pid]
        time.sleep(0.3)
        for number, status in ((signal.SIGTSTP, psutil.STATUS_STOPPED), (signal.SIGCONT, psutil.STATUS_SLEEPING)):
            send(watcher.pid, number)
            for pid in pids:
                await_status(pid, status)


def test_a_stopped_shells_child_is_named_and_gets_no_signal():
    with started(watching("sh", "-c", '"$@"; exit', "sh", *reporting(signal.SIGTERM))) as watcher:
        pid = int(watcher.stdout.readline())
        watcher.terminate()
        assert watcher.wait(60) == -signal.SIGTERM
        assert is_running(psutil.Process(pid))
        output, errors = watcher.communicate()
    assert output == b""
    assert b"1 process outlived the job" in errors
    assert f"pid {pid} ".encode() in errors


def test_a_save_can_still_print_after_a_signal_to_every_process():
    saver = "trap '' TERM; echo ready; read line; echo saved"
    with started(watching("sh", "-c", 'sh -c "$0"; exit', saver)) as watcher:  # as a scheduler or systemd sends it
        watcher.stdout.readline()
        time.sleep(0.3)
        top = psutil.Process(watcher.pid)
        for process in (top, *top.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        watcher.wait(60)
        assert watcher.communicate(b"\n")[0] == b"saved\n"


@pytest.mark.parametrize(("full", "other"), [("stdout", "stderr"), ("stderr", "stdout")])
def test_lost_output_is_reported(full, other):
    job = python(f"import sys; sys.{full}.write('x' * 2**20)")
    with open("/dev/full", "w") as device:
        done = subprocess.run(watching(*job), **{full: device, other: PIPE})
    assert done.returncode == 0
    assert b"1 MiB of the job's output was lost: No space left on device" in getattr(done, other)


@pytest.mark.parametrize("options", [[], ["--watch"]])
@pytest.mark.parametrize("ignored", ["PIPE XFSZ INT", "XFSZ", "HUP"])
def test_ignored_signals_the_mask_and_descriptors_are_inherited(ignored, options):
    def seen_by_job(*prefix):
        script = f"""trap '' {ignored}; exec 7</dev/null <&-
            "$@" grep -E '^Sig(Blk|Ign)' /proc/self/status; "$@" ls /proc/self/fd; exit"""
        return subprocess.check_output(
            ["bash", "-c", script, "bash", *prefix],
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2]),
        )

    assert seen_by_job(sys.executable, "-m", "preflight", "run", *options, "--only", "cpu", "--") == seen_by_job()


def test_a_rank_that_outlives_the_launcher_is_named_and_can_still_write():
    launcher = "exec 3<&0; RANK=5 LOCAL_RANK=1 sh -c 'echo $$; read line <&3; echo $line' & exit 1"
    with started(watching("sh", "-c", launcher)) as watcher:
        pid = int(watcher.stdout.readline())
        assert watcher.wait(60) == 1
        output, errors = watcher.communicate(b"still here\n")
    assert output == b"still here\n"
    assert f"of rank 5, pid {pid} ".encode() in errors


def test_the_job_goes_on_when_the_watcher_is_killed():
    with started(watching("sh", "-c", "echo ready; read line; seq 100000; echo $line >&2")) as watcher:
        watcher.stdout.readline()
        watcher.kill()
        watcher.wait()
        output, errors = watcher.communicate(b"finished\n")
    assert (output.split()[-1], errors) == (b"100000", b"finished\n")


@pytest.mark.parametrize(
    "part", ["Log.feed", "Log.close", "Sampler.__init__", "Sampler.start", "ProcessTree.refresh", "sampling_memory"]
)
def test_a_fault_of_ours_does_not_reach_the_job(part):
    before = f"from preflight.run.watch import observer; observer.{part} = lambda *_: 1 / 0"
    done = subprocess.run(watching("sh", "-c", "seq 50000; exit 3", before=before), capture_output=True)
    assert (done.returncode, len(done.stdout.split())) == (3, 50000)
    assert b"Traceback" not in done.stderr


def test_the_peak_is_measured():
    job = python("import time; block = b'x' * 200 * 2**20; time.sleep(2.5)")
    errors = subprocess.run(watching(*job), capture_output=True, text=True).stderr
    assert 200 <= int(re.search(r"job's RAM +(\d+) MiB", errors)[1]) < 230


def test_a_terminals_keys_reach_the_job_once(tmp_path):
    (tmp_path / "job.sh").write_text("exec " + shlex.join(watching(*reporting(signal.SIGINT, signal.SIGCONT))))
    master, slave = os.openpty()

    def type_and_read(keys, until):
        os.write(master, keys)
        seen = b""
        while not re.search(until, seen):
            assert select.select([master], [], [], 60)[0], seen
            seen += os.read(master, 4096)
        time.sleep(0.6)  # longer than a signal is held back
        return seen

    shell = ["setsid", "--ctty", "bash", "--norc", "--noediting", "+o", "history"]
    with started(shell, stdin=slave, stdout=slave, stderr=slave, start_new_session=False, cwd=tmp_path):
        os.close(slave)
        type_and_read(b"sh job.sh\n", rb"\d+\r\n")
        seen = type_and_read(b"\x03", rb"2\r\n")
        seen += type_and_read(b"\x1a", rb"Stopped")
        seen += type_and_read(b"fg\n", rb"18\r\n")
        seen += type_and_read(b"\x04", rb"exited with status 0")
    os.close(master)
    assert re.findall(rb"(\d+)\r\n", seen.partition(b"preflight:")[0]) == [b"2", b"18"]
