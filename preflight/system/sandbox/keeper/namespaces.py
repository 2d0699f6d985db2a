"""Confines the command in namespaces, where its writes seem to work and then vanish."""

import contextlib
import os

from . import linux, network, processes, seccomp
from .filesystem import Mirror
from .messages import SandboxPlan, StartOrder
from .way import Way

CLONE_NEWNS = 0x00020000
CLONE_NEWIPC = 0x08000000
CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000


class Namespaces(Way):
    def __init__(self, plan: SandboxPlan) -> None:
        super().__init__(plan)
        is_privileged = bool(linux.capabilities() >> linux.CAP_SYS_ADMIN & 1)
        self.mirror = Mirror(plan, is_privileged)
        if not is_privileged:
            _enter_user_namespace()
        linux.call("unshare", CLONE_NEWPID)

    def build(self) -> dict[str, object]:
        addresses = network.own_addresses()
        linux.call("unshare", CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWIPC)
        if self.plan.loopback:
            network.bring_up(addresses)
        self.mirror.build()
        self.mirror.add_line("/etc/hosts", network.hosts_line(addresses))
        self.mirror.add_line("/etc/passwd", self.plan.account)
        self.mirror.enter()
        linux.drop_privileges()
        with contextlib.suppress(OSError):
            seccomp.refuse(seccomp.KEYRING_CALLS)
        read_only = self.mirror.read_only
        is_refused = any(f"{self.mirror.cwd}/".startswith(f"{folder}/") for folder in read_only)
        return {"writes_vanish": not is_refused, "read_only": tuple(read_only), "left_open": ()}

    def spawn(self, launch: StartOrder) -> int:
        return processes.spawn(launch, self.plan)

    def is_full(self) -> bool:
        return self.mirror.is_full()


def _enter_user_namespace() -> None:
    """Gain the right to make the other namespaces, and stay the same user."""
    user, group = os.geteuid(), os.getegid()
    linux.call("unshare", CLONE_NEWUSER)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
