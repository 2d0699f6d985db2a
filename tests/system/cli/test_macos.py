"""The command line where Python has none of Linux's calls, and there is no /proc or /sys."""

import subprocess
import sys

import pytest

from tests.support.running import environment

AS_MACOS = """
import ctypes, fcntl, os, resource, select, signal, socket, subprocess, sys, sysconfig, time
import psutil  # these pick their compiled part by the platform
import urllib.request
sysconfig.get_config_vars()
LINUX_ONLY = {
    os: "O_PATH O_TMPFILE O_NOATIME pidfd_open pipe2 sched_getaffinity memfd_create getxattr waitid unshare",
    fcntl: "F_SETSIG F_SETLEASE F_GETLEASE F_SETPIPE_SZ F_GETPIPE_SZ",
    signal: "SIGPWR SIGRTMIN SIGRTMAX SIGSTKFLT pidfd_send_signal sigtimedwait sigwaitinfo",
    select: "epoll",
    socket: "AF_NETLINK AF_PACKET SO_PEERCRED SO_BINDTODEVICE",
    resource: "prlimit",
    time: "CLOCK_BOOTTIME",
}
for module, names in LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)

def hide_linux(event, details):
    if event in ("open", "os.listdir", "os.scandir") and str(details[0]).startswith(("/proc", "/sys", "/dev/shm")):
        raise FileNotFoundError(2, "No such file or directory", str(details[0]))
    if event == "ctypes.dlsym" and details[1] == "prctl":
        raise AttributeError("prctl")

sys.addaudithook(hide_linux)
sys.platform = "darwin"
from preflight.cli import main
main()
"""


def on_macos(*argv, **options):
    line = [sys.executable, "-c", AS_MACOS, *argv]
    return subprocess.run(line, env=environment(), capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize(
    "rest",
    ["", "--gpus 2x80GiB", "--gpus 2x80GiB --ram 256GiB -- torchrun --nproc_per_node=2 train.py",
     "-- torchrun --nproc_per_node=2 train.py"],
)  # fmt: skip
def test_fit_works(tmp_path, rest):
    (tmp_path / "train.py").touch()
    job = "--model 7B --tuning lora --seq-len 512 --micro-batch 1 --precision bf16 --weights-dtype bf16"
    done = on_macos("fit", "--verbose", "--timeout=60", *job.split(), *rest.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "weights" in done.stdout
    assert "crashed" not in done.stdout


def test_a_rank_for_each_cpu_is_an_unknown_number():
    done = on_macos("fit", "--model=7B", "--", "torchrun", "--nproc_per_node=cpu", __file__)
    assert "pass --nproc-per-node" in done.stdout
    assert "crashed" not in done.stdout


def test_explain_works():
    done = on_macos("explain", "-", input="torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    assert (done.returncode, done.stderr) == (0, "")
    assert "out of memory" in done.stdout


@pytest.mark.parametrize("command", ["check", "run", "clean", "snapshot", "compare", "fleet", "list"])
def test_the_other_commands_say_that_they_need_linux(command):
    done = on_macos(command)
    assert done.returncode == (125 if command == "run" else 2)
    assert done.stderr.startswith(f"preflight: {command} needs Linux")


@pytest.mark.parametrize("argv", [["--help"], ["--version"], ["run", "--help"], ["clean", "--help"]])
def test_help_works(argv):
    done = on_macos(*argv)
    assert (done.returncode, done.stderr) == (0, "")
    assert "preflight" in done.stdout
