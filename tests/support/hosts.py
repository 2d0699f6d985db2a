"""Hosts for tests: each has its own network, name, processes, /etc/hosts and /dev/shm, and a bridge joins them.

    with cluster(4) as hosts:
        hosts[1].sh("mount -o remount,size=64m /dev/shm")
        result = hosts[0].run("ping", "-c1", hosts[1].name)

The bridge is in a namespace too, so nothing is added to this machine's network, and there is no route out. Each
namespace is held by a process that waits on a pipe from the test. However the test ends, the pipe closes, and the
kernel kills whatever ran on the hosts. All other files are shared with this machine, as over NFS.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

SUBNET = "10.77.0"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]

# A new sysfs shows the host's own interfaces. The first process ignores SIGCHLD, which reaps orphans.
BOOT = """
hostname "$1"
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/resolv.conf" /etc/resolv.conf
mount -t tmpfs -o size=2g shm /dev/shm
mount --rbind /sys/fs/cgroup "$2/cgroup"
mount -t sysfs sysfs /sys
mount --move "$2/cgroup" /sys/fs/cgroup
ip link set lo up
echo ready
exec env --ignore-signal=CHLD cat
"""


def missing(*programs):
    """Why hosts with these programs can't be made here, or None."""
    if os.geteuid() != 0:
        return "needs root, to make namespaces"
    for program in ("ip", "unshare", "nsenter", *programs):
        if not shutil.which(program, path=PATH):
            return f"needs the program {program}"
    if subprocess.run([*UNSHARE, "true"], capture_output=True, env={"PATH": PATH}).returncode:
        return "needs the right to make namespaces"
    return None


class Host:
    """One machine, whose interface is eth0."""

    def __init__(self, name, address, folder, names):
        self.name, self.address = name, address
        self.etc_hosts = folder / "hosts"  # write to it to change what this host resolves
        (folder / "cgroup").mkdir(parents=True)
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")  # refuses at once
        self.etc_hosts.write_text(names)
        self._started = []
        self._holder = subprocess.Popen(
            [*UNSHARE, "sh", "-ec", BOOT, "boot", name, folder],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            env={"PATH": PATH}, start_new_session=True,
        )  # fmt: skip
        assert (said := self._holder.stdout.readline()) == b"ready\n", f"{name} did not boot: {said}"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid  # its first process, as this machine sees it

    def command(self, *words, cwd=None):
        """The words that run a command on this host."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--ipc", "--mount", "--pid"]
        return [*enter, "env", f"--chdir={cwd or os.getcwd()}", *map(str, words)]

    def start(self, *words, cwd=None, **options):
        """As `subprocess.Popen`, with text pipes for the output unless told otherwise."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._started.append(subprocess.Popen(self.command(*words, cwd=cwd), **pipes | options))
        return self._started[-1]

    def run(self, *words, timeout=120, **options):
        """As `subprocess.run`, with the output captured."""
        process = self.start(*words, **options)
        output, errors = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def sh(self, script):
        """Run a shell script that must succeed, and give its output."""
        result = self.run("sh", "-ec", script, env={"PATH": PATH})
        assert result.returncode == 0, f"{self.name}: {script}: {result.stderr}"
        return result.stdout

    def signal(self, process, number):
        """Signal a command from `start`, whose own pid is that of nsenter."""
        psutil.Process(process.pid).children()[0].send_signal(number)

    def processes(self):
        """The command line of everything alive on this host."""
        found = []
        for folder in Path(f"/proc/{self.pid}/root/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if folder.name != "1" and (words := (folder / "cmdline").read_bytes()):
                    found.append(words.replace(b"\0", b" ").decode(errors="replace").strip())
        return found

    def power_off(self):
        """Kill everything on this host, and take it off the network."""
        if self._holder.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        for process in (*self._started, self._holder):
            with process:
                pass  # closes its pipes, and waits


@contextlib.contextmanager
def cluster(count, name="node{}", needs=()):
    """Hosts node1, node2 ... at 10.77.0.1, 10.77.0.2 ... Skips the test without root or the programs in `needs`."""
    if reason := missing(*needs):
        pytest.skip(reason)
    addresses = {name.format(number): f"{SUBNET}.{number}" for number in range(1, count + 1)}
    names = "127.0.0.1 localhost\n" + "".join(f"{address} {host}\n" for host, address in addresses.items())
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))

        def boot(host, address):
            booted = Host(host, address, folder / host, names)
            stack.callback(booted.power_off)
            return booted

        switch = boot("switch", None)
        switch.sh("ip link add name bridge0 up type bridge")
        hosts = [boot(host, address) for host, address in addresses.items()]
        for number, host in enumerate(hosts):
            cable = f"ip link add name port{number} up master bridge0 type veth peer name eth0 netns {host.pid}"
            subprocess.run(
                ["nsenter", f"--target={switch.pid}", "--net", *cable.split()], check=True, env={"PATH": PATH}
            )
            host.sh(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        yield hosts
