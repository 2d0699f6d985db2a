"""Debian's sshd and Slurm, started on the hosts of `tests.support.hosts`. They end with those hosts.

Each function gives the environment for clients. Keys, sockets and state are in a folder of the test's own.
"""

import os
import subprocess
import time

from tests.support.hosts import PATH

SSH = ("sshd", "ssh", "ssh-keygen")
SLURM = ("munged", "slurmctld", "slurmd", "srun", "sbatch")

SSHD_CONFIG = """
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PasswordAuthentication no
StrictModes no
PidFile none
SetEnv HOME={folder}
"""
SSH_CONFIG = """
IdentityFile {folder}/key
IdentitiesOnly yes
UserKnownHostsFile {folder}/known_hosts
KexAlgorithms curve25519-sha256
"""
SLURM_CONFIG = """
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName={nodes} {hardware}
PartitionName=all Nodes=ALL Default=YES
"""
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def wait_for(condition, what, seconds=90):
    until = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < until, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


def start_sshd(hosts, folder):
    (folder / "bin").mkdir(parents=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "known_hosts").write_text("* " + (folder / "key.pub").read_text())
    (folder / "sshd_config").write_text(SSHD_CONFIG.format(folder=folder))
    (folder / "ssh_config").write_text(SSH_CONFIG.format(folder=folder))
    (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {folder}/ssh_config "$@"\n')
    (folder / "bin/ssh").chmod(0o755)
    for host in hosts:
        host.sh(f"mount -t tmpfs run /run; mkdir /run/sshd; /usr/sbin/sshd -f {folder}/sshd_config")
    for host in hosts:
        wait_for(lambda host=host: host.sh("ss -Hltn sport = 22"), f"sshd on {host.name}")
    return {"PATH": f"{folder}/bin:{PATH}", "HOME": str(folder)}


def start_slurm(controller, nodes, folder, settings="", hardware="CPUs=2"):
    folder.mkdir(parents=True, exist_ok=True)
    names = ",".join(node.name for node in nodes)
    (folder / "slurm.conf").write_text(
        SLURM_CONFIG.format(folder=folder, controller=controller.name, nodes=names, hardware=hardware) + settings
    )
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # the one that works without systemd
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    env = {"PATH": PATH, "HOME": str(folder), "SLURM_CONF": str(folder / "slurm.conf")}
    for host in {controller, *nodes}:  # Slurm must not find this machine's cgroups, or its D-Bus
        host.sh("mount -t tmpfs run /run; mount -t tmpfs cgroup /sys/fs/cgroup")
    files = (f"--{name}={folder}/munge.{name.removesuffix('-file')}" for name in ("socket", "key-file", "seed-file"))
    controller.start("munged", "--foreground", "--force", "--pid-file=/run/munged.pid", *files, env=env, **QUIET)
    wait_for((folder / "munge.socket").exists, "munged")
    controller.start("slurmctld", "-D", env=env, cwd=folder, **QUIET)
    wait_for(lambda: controller.sh("ss -Hltn sport = 6817"), "slurmctld")
    for node in nodes:
        node.start("slurmd", "-D", env=env, cwd=folder, **QUIET)
    idle = ["sinfo", "--noheader", "--Node", "--partition=all", "--format=%t"]
    wait_for(lambda: controller.run(*idle, env=env).stdout.split() == ["idle"] * len(nodes), "idle nodes")
    return env
