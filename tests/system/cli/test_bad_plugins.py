"""Whatever a plugin does, it is one unknown: the other checks still count, and the job inherits nothing of it."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.running import PREFLIGHT, environment, preflight, wait_for

HEAD = """
import ctypes, os, resource, signal, subprocess, sys, time
from preflight import Finding, Status, Unavailable, check, passed, probe
class Fact: pass
"""
AS_PROBE = "@probe\ndef fact() -> Fact:\n    {}\n@check('odd')\ndef odd(fact: Fact):\n    yield passed('')"
AS_CHECK = "@check('odd')\ndef odd():\n    {}"
HOLD_THE_GIL, SEGFAULT = "ctypes.PyDLL(None).sleep(1000)", "ctypes.string_at(0)"
ENDS = [SEGFAULT, "sys.exit(3)", "os._exit(0)", "raise Unavailable(None, 5)"]
HANGS = ["time.sleep(1000)", HOLD_THE_GIL]
MALFORMED = [
    "yield 'fine'",
    "yield Finding(status='fail', summary='')",
    "yield passed(None)",
    "yield passed('', notes=[1])",
    "yield passed('', fault='mine')",
    "yield passed('', data=[1])",
    "yield passed('', data={(1, 2): 3})",
]


def install(folder, code):
    """The environment in which preflight finds this plugin."""
    (folder / "odd-1.dist-info").mkdir(parents=True)
    (folder / "odd-1.dist-info/entry_points.txt").write_text("[preflight.checks]\ntheirs = odd_plugin\n")
    (folder / "odd_plugin.py").write_text(HEAD + code)
    return environment(PYTHONPATH=str(folder))


@pytest.fixture
def busy():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield ["--", "torchrun", f"--master-port={server.getsockname()[1]}", "train.py"]


@pytest.mark.parametrize(
    ("plugins", "timeout"),
    [
        ([form.format(line) for line in ENDS for form in ("{}", AS_CHECK)], 120),
        ([form.format(line) for line in HANGS for form in ("{}", AS_PROBE)], 8),
        ([AS_CHECK.format(line) for line in MALFORMED], 120),
    ],
    ids=["ends", "hangs", "malformed"],
)
def test_the_busy_port_is_still_found(tmp_path, busy, plugins, timeout):
    def judge(number, code):
        env = install(tmp_path / str(number), code)
        return preflight("check", f"--timeout={timeout}", "--only=port,odd", "--format=json", *busy, env=env)

    with ThreadPoolExecutor(4) as pool:
        for code, done in zip(plugins, pool.map(judge, range(99), plugins), strict=True):
            statuses = sorted(finding["status"] for finding in json.loads(done.stdout)["findings"])
            assert (done.returncode, statuses, done.stderr) == (1, ["fail", "unknown"], ""), code


def test_its_prints_stay_out_of_the_report(tmp_path):
    env = install(
        tmp_path, "print('one')\n" + AS_CHECK.format("os.system('echo two'); yield passed('fine', data={'x': 1e999})")
    )
    done = preflight("check", "--timeout=120", "--only=odd", "--format=json", "--output=/dev/stdout", env=env)
    assert json.loads(done.stdout)["findings"][0]["data"] == {"x": None}
    assert sorted(done.stderr.split()) == ["one", "two"]


def test_an_endless_check_ends(tmp_path):
    env = install(tmp_path, AS_CHECK.format("while True: yield passed('again')"))
    assert "again" in preflight("check", "--timeout=120", "--only=odd", "--verbose", env=env).stdout


MEDDLING = """
os.environ["ADDED"] = "1"; os.chdir("/"); os.umask(0o777); os.nice(3)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99)); os.set_inheritable(os.open("/", 0), True)
ctypes.CDLL(None).signal(signal.SIGUSR2, 1); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(subprocess.Popen(["sleep", "1000"]).pid)
"""
# The shell's own commands, so that it has no child.
STATE = """export; pwd; cd /proc/$$; echo fd/*
while read -r line; do case $line in Sig[BI]*|Umask*|Cpus*) echo $line; esac; done <status
read children <task/$$/children; echo children $children; ulimit -a; nice"""


@pytest.mark.parametrize("flags", [[], ["--watch"], ["--live"]], ids=str)
def test_the_job_inherits_nothing_of_it(tmp_path, flags):
    def through(*wrapper):
        caller = ["env", "--ignore-signal=HUP,INT", "--block-signal=USR1", "prlimit", "--core=5", *wrapper]
        return subprocess.run([*caller, "bash", "-c", STATE], env=env, capture_output=True, text=True, timeout=300)

    env = install(tmp_path, MEDDLING)
    ours = through(PREFLIGHT, "run", "--timeout=120", "--only=port", *flags, "--")
    assert ours.stdout == through().stdout != ""
    (sleeper,) = (int(line) for line in ours.stderr.split("\n") if line.isdigit())
    wait_for(lambda: not any(each.pid == sleeper and each.status() != "zombie" for each in psutil.process_iter()))


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--fail-on=unknown"], 125), (["--skip=odd"], 0)], ids=str)
def test_a_crash_stops_a_launch_only_on_request(tmp_path, flags, code):
    env = install(tmp_path, SEGFAULT)
    assert preflight("run", "--timeout=120", "--only=odd", *flags, "true", env=env).returncode == code


def test_a_bug_in_showing_the_report_loses_no_stop(tmp_path, busy):
    env = install(tmp_path, "import preflight.report\npreflight.report.Report.render = None")
    for command, code in (("run", 125), ("check", 1)):
        done = preflight(command, "--timeout=120", "--only=port", *busy, env=env)
        assert (done.returncode, "not ready" in " ".join(done.stderr.split())) == (code, True)
    assert preflight("check", "--only=port", "--output", tmp_path / "no/such", *busy).returncode == 1
