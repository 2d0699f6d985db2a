"""The sandbox, as root and as a user, with namespaces and without. All happens on a host of the test's own."""

import contextlib
import ctypes
import json
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import preflight
from tests.support import confined
from tests.support.hosts import PATH, cluster

USER, LAB = 4321, 4400
WORK = "/mnt/lab/ann/work"

DRIVER = """
import json, os, sys
from pathlib import Path
from preflight.core.plugins import Unavailable
from preflight.system.sandbox import Sandbox

try:
    sandbox = Sandbox(Path.cwd(), **json.loads(sys.argv[1]))
except Unavailable as error:
    sys.exit(print(json.dumps({"unavailable": error.reason})))
with sandbox:
    sandbox.start(sys.argv[3:], os.environ | {"SCRATCH": str(sandbox.scratch)})
    if sandbox.wait(float(sys.argv[2])) is None:
        sandbox.kill()
    seen = {"code": sandbox.poll(), "output": sandbox.output.read_text(), "scratch": os.listdir(sandbox.scratch)}
    print(json.dumps(seen | sandbox.protection._asdict() | {"full": sandbox.overflowed, "refused": sandbox.refused}))
"""
# As on a cluster: root owns the top, the lab's group owns the project, and another filesystem is mounted inside it.
FILES = f"""
mount -t tmpfs -o mode=755 tmpfs /mnt
mkdir -p {WORK}/out/checkpoint '{WORK}/odd, name: x' /mnt/home/.cache /mnt/lab/other
mkdir -m 1777 /mnt/tmp
cd {WORK}
mount -t tmpfs tmpfs 'odd, name: x'
for file in notes out/checkpoint/weights 'odd, name: x/rows' /mnt/home/.cache/token /dev/shm/staged; do
    echo real > "$file"
done
chown -R {USER}:{USER} /mnt/lab/ann /mnt/home /dev/shm/staged
chgrp {LAB} /mnt/lab/ann . out out/checkpoint
"""
ACCIDENTS = """
echo small > out/checkpoint/weights; mkdir out/checkpoint/new; echo more >> notes; chmod 0 notes
touch -d 2001-01-01 out
echo small > odd*/rows; rm ~/.cache/token; mv out/checkpoint out/old; ln notes $SCRATCH/link; echo more >> $SCRATCH/link
ln -s "$PWD/out" $SCRATCH/way-out; chmod 700 $SCRATCH/way-out; echo 1 > /dev/shm/new; echo small > /dev/shm/staged
python -c 'import os; os.truncate("/dev/shm/staged", 0)'
python -c 'import os; os.open("/dev/shm/staged", os.O_RDONLY | os.O_TRUNC)'
python -c 'import os; os.setxattr("out", "user.mark", b"1")'
python -c 'import os; os.fchmod(os.open("out", os.O_RDONLY), 0o777)'
rm -rf /dev/shm/* /mnt/lab/ann/work/* /mnt/home
"""
SERVICES = """
import select, socket
kinds = [(socket.AF_INET, socket.SOCK_STREAM, ("", 8000)), (socket.AF_INET, socket.SOCK_DGRAM, ("", 8001))]
kinds += [(socket.AF_UNIX, socket.SOCK_STREAM, name) for name in ("/mnt/tmp/daemon", "\\0daemon", "daemon")]
servers = [socket.socket(family, kind) for family, kind, _ in kinds]
for server, (_, kind, address) in zip(servers, kinds):
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
print("ready", flush=True)
input()
print(len(select.select(servers, [], [], 0)[0]))
"""
CALLS = """
import contextlib, socket, sys
for host in sys.argv[1:]:
    with contextlib.suppress(OSError):
        socket.create_connection((host, 8000), 1)
    with contextlib.suppress(OSError):
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"1", (host, 8001))
    with contextlib.suppress(OSError):
        socket.socket(type=socket.SOCK_DGRAM).sendmsg([b"1"], [], 0, (host, 8001))
for name in ("/mnt/tmp/daemon", "\\0daemon", "daemon"):
    with contextlib.suppress(OSError):
        socket.socket(socket.AF_UNIX).connect(name)
print("tried")
"""
RANKS = """
import multiprocessing, os, shutil, socket, subprocess, sys, tempfile
server = socket.create_server(("", 0))
for host in ("localhost", socket.gethostname(), sys.argv[1]):
    socket.create_connection((host, server.getsockname()[1]), 1)
with multiprocessing.Pool(1) as pool, multiprocessing.Manager() as manager:
    assert pool.map(abs, manager.list([-1])) == [1]
worker = subprocess.Popen(["sleep", "99"], start_new_session=True)
os.killpg(worker.pid, 15)
assert worker.wait() == -15
assert subprocess.check_output([shutil.copy2("/bin/echo", tempfile.mkdtemp()), "1"]) == b"1\\n"
"""
LINGERS = "setsid sleep 9001 & (sleep 9002 &); "


class Machine:
    """A host, a user, and the ways that are refused there."""

    def __init__(self, host, user="root", refused=""):
        self.host = host
        self.prefix = [sys.executable, "-S", confined.__file__, refused]
        if user != "root":
            self.prefix += ["setpriv", f"--reuid={USER}", f"--regid={USER}", f"--groups={LAB}"]
        self.env = {"PATH": f"{Path(sys.executable).parent}:{PATH}", "HOME": "/mnt/home", "TMPDIR": "/mnt/tmp"}

    def start(self, *argv, seconds=60, cwd=WORK, **options):
        driver = [sys.executable, "-c", DRIVER, json.dumps(options), seconds]
        return self.host.start(*self.prefix, *driver, *argv, cwd=cwd, env=self.env)

    def run(self, *argv, **options):
        output, errors = self.start(*argv, **options).communicate(timeout=90)
        assert not errors
        return json.loads(output)

    def bash(self, script, **options):
        return self.run("bash", "-c", script, **options)

    def files(self):
        """Every file's name, size and time of last change of any kind."""
        return self.host.sh("find /mnt/lab /mnt/home /mnt/tmp/* /dev/shm/* -printf '%p %s %C@\\n' 2>&1 | sort")

    def scratch_folders(self):
        return self.host.sh("ls /mnt/tmp").split()


def open_to_all(host, path):
    """Let any user of the host reach a folder that lies in a private one, such as /root."""
    for private in path.parents:
        if host.sh(f"stat -c %A '{private}'")[9] not in "xt":
            host.sh(f"""
                mkdir -p /mnt/kept; mount --rbind '{path}' /mnt/kept; mount -t tmpfs -o mode=755 tmpfs '{private}'
                mkdir -p '{path}'; mount --move /mnt/kept '{path}'
            """)


@pytest.fixture
def hosts():
    with cluster(2) as made:
        made[0].sh(FILES)
        for path in (sys.base_prefix, sys.prefix, Path(preflight.__file__).parent.parent):
            open_to_all(made[0], Path(path).resolve())
        yield made


def without_namespaces(host, user):
    if ctypes.CDLL(None).syscall(confined.LANDLOCK_CREATE_RULESET, None, 0, 1) < 1:
        pytest.skip("needs Landlock")
    return Machine(host, user, refused="namespaces")


@pytest.fixture(params=["root", "user"])
def user(request):
    return request.param


@pytest.fixture(params=["namespaces", "landlock"])
def machine(request, hosts, user):
    if request.param == "landlock":
        return without_namespaces(hosts[0], user)
    return Machine(hosts[0], user)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_no_file_changes(machine):
    before = machine.files()
    seen = machine.bash(ACCIDENTS + "mkdir -p $SCRATCH/closed/in; chmod 0 $SCRATCH/closed; exit 7")
    assert seen["code"] == 7
    assert "closed" in seen["scratch"]
    assert machine.files() == before


def test_writes_seem_to_work_in_namespaces(hosts, user):
    script = """set -e
        echo small > out/checkpoint/weights; mkdir out/checkpoint/new; echo more >> notes; echo small > odd*/rows
        rm ~/.cache/token; echo more >> /dev/shm/staged; touch /tmp/new
        cat out/checkpoint/weights notes odd*/rows /dev/shm/staged; ls -A ~/.cache
        rm -r out/checkpoint; mkdir out/checkpoint; ls out/checkpoint
    """
    seen = Machine(hosts[0], user).bash(script)
    assert (seen["kind"], seen["writes_vanish"], seen["code"]) == ("namespaces", True, 0), seen["output"]
    assert seen["output"].split() == ["small", "real", "more", "small", "real", "more"]


def test_a_write_that_would_fail_outside_fails_inside(hosts):
    seen = Machine(hosts[0], "user").bash("mkdir /mnt/lab/other/out /mnt/lab/out", paths=["/mnt/lab/other/out"])
    assert seen["output"].count("Permission denied") == 2


def test_what_refuses_an_overlay_is_read_only_and_its_daemons_are_hidden(hosts, user):
    # The kernel stacks no third overlay.
    hosts[0].sh(f"""
        cd /mnt; mkdir one two u1 u2 w1 w2
        mount -t overlay -o lowerdir={WORK},upperdir=u1,workdir=w1 overlay one
        mount -t overlay -o lowerdir=one,upperdir=u2,workdir=w2 overlay two; chmod 777 two
    """)
    services = hosts[0].start(
        sys.executable, "-c", "import os; os.umask(0)" + SERVICES.replace('"daemon"', '"/mnt/two/daemon"'), stdin=-1
    )
    assert services.stdout.readline() == "ready\n"
    script = f"cat notes; echo more >> notes; python -c '{CALLS}'"
    seen = Machine(hosts[0], user).bash(script, cwd="/mnt/two")
    assert (seen["writes_vanish"], seen["read_only"]) == (False, ["/mnt/two"])
    assert seen["output"].startswith("real\n")
    assert seen["output"].endswith("Read-only file system\ntried\n")
    assert services.communicate("\n")[0] == "0\n"


def test_refusals_are_told_without_namespaces(hosts, user):
    script = "mkdir -p out; rm -f absent; echo 1 > out/new; echo 1 > /dev/null; echo 1 > /dev/stdout; kill 1"
    seen = without_namespaces(hosts[0], user).bash(script)
    assert (seen["kind"], seen["writes_vanish"]) == ("landlock", False)
    assert seen["refused"] == [f"a write to {WORK}/out/new", "a signal or a change to process 1"]


def test_no_host_or_daemon_is_reached(machine, hosts):
    program = "import os; os.umask(0)" + SERVICES
    near = hosts[0].start(sys.executable, "-c", program, cwd=WORK, stdin=-1)
    hosts[1].sh("mount -t tmpfs tmpfs /mnt; mkdir /mnt/tmp")
    far = hosts[1].start(sys.executable, "-c", program, cwd="/mnt", stdin=-1)
    assert near.stdout.readline() == far.stdout.readline() == "ready\n"
    seen = machine.run("python", "-c", CALLS, "127.0.0.1", hosts[0].address, hosts[1].address, loopback=True)
    assert seen["output"] == "tried\n"
    assert near.communicate("\n")[0] == far.communicate("\n")[0] == "0\n"


def test_its_own_processes_work_together(machine):
    seen = machine.run("python", "-c", RANKS, machine.host.address, loopback=True)
    assert (seen["code"], seen["output"], seen["refused"]) == (0, "", [])


def test_the_name_resolves_without_a_name_server(hosts):
    hosts[0].etc_hosts.write_text("127.0.0.1 localhost\n")
    seen = Machine(hosts[0], "user").bash("hostname -i; hostname -I; ip -o -4 address show eth0", loopback=True)
    assert seen["output"].count(hosts[0].address) == 3


def test_no_other_process_is_touched_and_none_is_left(machine):
    bystander = machine.host.start(*machine.prefix, "setsid", "-w", "sleep", "9000")
    wait_until(lambda: "sleep 9000" in machine.host.processes())
    pid = machine.host.sh("pgrep -fx 'sleep 9000'").strip()
    accidents = f"kill {pid}; kill -- -{pid}; renice 5 {pid}; pkill sleep; pkill python; kill -9 -1; "
    seen = machine.bash(accidents + LINGERS + "echo done")
    assert seen["output"].endswith("done\n")
    assert bystander.poll() is None
    assert machine.host.sh(f"ps -o ni= {pid}") == machine.host.sh("ps -o ni= 1")
    assert [line for line in machine.host.processes() if not line.endswith("sleep 9000")] == []


def test_kill_ends_everything_and_keeps_the_output(machine):
    seen = machine.bash(LINGERS + "echo begun; sleep 9003", seconds=0.5)
    assert (seen["code"], seen["output"]) == (-signal.SIGKILL, "begun\n")
    assert machine.host.processes() == []


@pytest.mark.parametrize("victims", ["preflight", "all of ours"])
def test_sigkill_leaves_nothing(machine, victims):
    started = machine.start("bash", "-c", LINGERS + "sleep 9003")
    wait_until(lambda: {"sleep 9001", "sleep 9002", "sleep 9003"} <= set(machine.host.processes()))
    [driver] = psutil.Process(started.pid).children()
    killed = [driver]
    if victims == "all of ours":
        [keeper] = driver.children()
        killed += [keeper, *keeper.children()]
    for process in killed[1:]:
        process.suspend()  # so that none outlives another for long enough to act
    for process in killed:  # the driver first, or it would see its keeper die and clean up
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not machine.host.processes())
    if victims == "all of ours":
        assert len(machine.scratch_folders()) == 1
        machine.run("true")
    assert machine.scratch_folders() == []


def test_only_the_folders_of_dead_runs_are_removed(hosts):
    machine = Machine(hosts[0])
    machine.start("sleep", "9003")
    wait_until(lambda: "sleep 9003" in machine.host.processes())
    [live] = machine.scratch_folders()
    hosts[0].sh(f"""
        cd /mnt/tmp; mkdir preflight-sandbox-dead preflight-sandbox-notes; touch preflight-sandbox-notes/lock
        cp {live}/lock preflight-sandbox-dead; ln -s {WORK} preflight-sandbox-dead/scratch
        cp {live}/lock {WORK}; ln -s {WORK} preflight-sandbox-link
    """)
    machine.run("true")
    assert set(machine.scratch_folders()) == {live, "preflight-sandbox-notes", "preflight-sandbox-link"}
    assert hosts[0].sh(f"cat {WORK}/notes") == "real\n"


@pytest.mark.parametrize("folder", ["$SCRATCH", "/dev/shm"])
def test_what_it_may_write_is_bounded(machine, folder):
    script = f"for n in $(seq 40); do head -c 100000 /dev/zero > {folder}/$n; done 2>/dev/null; sleep 9003"
    seen = machine.bash(script, limit=2**20)
    assert seen["full"]
    assert machine.host.sh("ls /dev/shm") == "staged\n"


@pytest.mark.parametrize("gpus", [False, True])
def test_gpus_are_open_only_when_asked_for(machine, gpus):
    machine.host.sh("""
        mkdir /mnt/dev; mount -t tmpfs tmpfs /mnt/dev; mkdir /mnt/dev/shm
        for name in null nvidia0; do mknod -m 666 /mnt/dev/$name c 1 3; done; mount --move /mnt/dev /dev
    """)
    assert (machine.bash("test -c /dev/nvidia0 && echo 1 > /dev/nvidia0", gpus=gpus)["code"] == 0) == gpus


def test_a_missing_program_is_127(machine):
    seen = machine.run("no-such-launcher")
    assert (seen["code"], seen["output"]) == (127, "no-such-launcher: No such file or directory\n")


def test_with_neither_way_nothing_runs(hosts, user):
    machine = Machine(hosts[0], user, refused="namespaces,landlock")
    before = machine.files()
    reason = machine.bash(ACCIDENTS)["unavailable"]
    assert "namespaces can't be used (Operation not permitted)" in reason
    assert "landlock can't be used (Function not implemented)" in reason
    assert machine.files() == before
