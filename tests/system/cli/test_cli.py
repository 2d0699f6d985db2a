"""The commands, their exit codes, and what `run` hands to the job."""

import json
import os
import pty
import socket
import subprocess
import threading

import pytest

import preflight as api
from tests.support.running import BIN, PREFLIGHT, environment, findings, preflight


@pytest.fixture
def busy(tmp_path, monkeypatch):
    """A launch whose port is taken. Its torchrun only prints its arguments."""
    (tmp_path / "train.py").touch()
    (tmp_path / "torchrun").write_text('#!/bin/sh\necho LAUNCHED "$@"\n')
    (tmp_path / "torchrun").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server, ["--", "./torchrun", "--master-port", str(server.getsockname()[1]), "train.py", "--lr", "1"]


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        ("check --skip shmm", 2, "no check 'shmm'. Did you mean shm?"),
        ("check --formt json", 2, "--formt"),
        ("check --timeout soon", 2, "--timeout must be a time"),
        ("check --strategy zero4", 2, "--strategy must be one of ddp"),
        ("check --fault node --formt json", 0, "--formt"),
        ("check --format nagios --micro-batch 0", 3, "--micro-batch"),
        ("check --expect-gpus --fault node", 0, "--expect-gpus"),
        ("compare a.json --formt json --fault node", 0, "--formt"),
        ("check --timeout soon python a.py --fault node", 2, "--timeout"),
        ("chek", 2, "chek"),
        ("run", 125, "needs a command"),
        ("run --skip shmm -- true", 125, "shmm"),
        ("run --fault node --skip shmm -- sh -c exit", 0, "shmm"),
        ("run -- no-such-program", 127, "no-such-program"),
        ("run -- /etc/passwd", 126, "permission denied"),
    ],
)
def test_misuse_gets_one_message(words, code, says):
    done = preflight(*words.split())
    assert (done.returncode, done.stderr.count("preflight:")) == (code, 1)
    assert says in " ".join(done.stderr.split())


def test_version_help_and_list():
    assert preflight("--version").stdout == f"preflight {api.__version__}\n"
    assert "Examples:" in preflight("--help").stdout
    assert "preflight run --watch" in preflight("run", "-h").stdout
    listed = json.loads(preflight("list", "--format", "json").stdout)["checks"]
    assert len(listed) == 27
    assert all(each["loaded"] and each["description"] for each in listed)


def test_a_quoted_command_is_one_failure():
    failures = [each for each in findings("launch", "--", "torchrun --nnodes 1 a.py") if each["status"] == "fail"]
    assert [each["summary"] for each in failures] == ["the command is quoted as one word"]


def test_completion():
    env = environment(_PREFLIGHT_COMPLETE="complete_bash", COMP_WORDS="preflight check --skip sh", COMP_CWORD="3")
    assert preflight(env=env).stdout.split() == ["shm"]


def test_what_stops_a_job(busy):
    _, launch = busy
    stopped = preflight("run", "--only=port", *launch)
    assert (stopped.returncode, stopped.stdout) == (125, "")
    assert "--skip port" in stopped.stderr
    assert stopped.stderr.splitlines()[-1].startswith("Not ready: 1 failed")
    assert preflight("check", "--only=port", *launch).returncode == 1
    assert preflight("check", "--only=port", "--warn-only=port", "--fail-on=warn", *launch).returncode == 0
    assert preflight("check", "--only=port", "--fault=node", *launch).returncode == 0
    assert preflight("check", "--only=launch", "--fail-on=unknown", "--", "true").returncode == 1
    assert preflight("run", *launch, env=environment(PREFLIGHT_DISABLE="1")).stdout.startswith("LAUNCHED")
    assert preflight("run", "--only=port", *launch, env=environment(PREFLIGHT_SKIP="port")).returncode == 0


def test_fix_moves_the_port_and_nothing_else(busy):
    _, launch = busy
    done = preflight("run", "--only=port", "--fix", *launch)
    _, flag, *rest = done.stdout.split()
    assert flag.startswith("--master_port=")
    assert rest == ["train.py", "--lr", "1"]
    assert f"--fix: using port {flag.partition('=')[2]}" in done.stderr
    assert preflight("run", "--only=port", "--fix", *launch[:2], "--nnodes=2", *launch[2:]).returncode == 125


def test_wait_retries_only_what_may_pass(busy):
    server, launch = busy
    assert preflight("run", "--wait=10m", "--only=port,launch", *launch[:4], "absent.py").returncode == 125
    words = [PREFLIGHT, "run", "--wait=10m", "--only=port", *launch]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as waiting:
        assert "waiting up to" in waiting.stderr.readline()
        server.close()
        assert waiting.communicate()[0].startswith("LAUNCHED")


INHERITANCE = (
    "cat; env | sort; ls /proc/$$/fd; cat /proc/$$/limits; grep -E '^(Sig[IB]|Umask)' /proc/self/status; exit 7"
)


def test_the_job_inherits_what_it_would_have():
    def through(*wrapper):
        line = ["sh", "-c", 'trap "" HUP; exec 7</dev/null "$@"', "sh", *wrapper, "A=1", "sh", "-c", INHERITANCE]
        done = subprocess.run(line, env={"PATH": "/usr/bin:/bin"}, input="typed\n", capture_output=True, text=True)
        return done.returncode, done.stdout

    assert through(PREFLIGHT, "run", "--") == through("env")
    assert through("env")[0] == 7


def test_output_replaces_the_file(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("old")
    with path.open() as reader:
        assert preflight("check", "--only=port", "--format=json", "--output", path).stdout == ""
        assert reader.read() == "old"
    assert json.loads(path.read_text())["schema"] == 1
    assert os.listdir(tmp_path) == ["report.json"]
    assert preflight("check", "--only=port", "--output", tmp_path / "no/such").returncode == 2
    assert preflight("run", "--only=port", "--output", tmp_path / "no/such", "--", "true").returncode == 0


@pytest.mark.parametrize(("variables", "coloured"), [({"NO_COLOR": ""}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(variables, coloured):
    ours, theirs = pty.openpty()
    subprocess.run([PREFLIGHT, "check", "--only=port"], stdout=theirs, env=environment(TERM="xterm", **variables))
    assert (b"\x1b[" in os.read(ours, 4096)) == coloured
    os.close(ours)
    os.close(theirs)


def test_inspect_from_python(busy):
    _, launch = busy
    reports = []
    thread = threading.Thread(
        target=lambda: reports.append(api.inspect(launch[1:], only=["port"], model="7B", python=BIN / "python"))
    )
    thread.start()
    thread.join()
    (report,) = reports
    assert (report.verdict, report.ready, report.job["model"]) == (api.Status.FAIL, False, "7B")
    assert report.blockers[0].data["holder"]["pid"] == os.getpid()
    with pytest.raises(ValueError, match="skipp"):
        api.inspect(skipp=["port"])
