"""The control groups above this process [kernel admin-guide/cgroup-v1, cgroup-v2]."""

import os
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from preflight.core.plugins import probe
from preflight.facts.host import Cgroups
from preflight.system import proc
from preflight.system.files import read_kernel

UNIFIED = ""  # version 2 lists no controller for its one hierarchy


class CgroupMount(NamedTuple):
    root: str  # the group that is mounted
    point: Path


@probe
def cgroups() -> Cgroups:
    return read_cgroups(read_kernel("/proc/self/cgroup") or "", read_kernel("/proc/self/mountinfo") or "")


def read_cgroups(membership: str, mountinfo: str) -> Cgroups:
    """Find our groups' folders from the text of /proc/self/cgroup and /proc/self/mountinfo."""
    groups = _groups(membership)
    mounts = _mounts(mountinfo)

    def folders(controller: str) -> tuple[Path, ...]:
        key = controller if controller in groups else UNIFIED  # on a hybrid host, version 1 has the controllers
        if key not in groups or key not in mounts:
            return ()
        leaf = _folder_of(groups[key], mounts[key])
        return tuple(folder for folder in (leaf, *leaf.parents) if folder.is_relative_to(mounts[key].point))

    return Cgroups(memory=folders("memory"), cpu=folders("cpu"), pids=folders("pids"))


def _groups(membership: str) -> dict[str, PurePosixPath]:
    """Map each controller to our group under it."""
    groups = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            groups[controller] = PurePosixPath(path)
    return groups


def _mounts(mountinfo: str) -> dict[str, CgroupMount]:
    """Map each controller to where its hierarchy is mounted."""
    mounts = {}
    for line in mountinfo.splitlines():
        fields, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind == "cgroup":
            controllers = options.split(",")
        elif kind == "cgroup2":
            controllers = [UNIFIED]
        else:
            continue
        root, point = map(proc.unescape, fields.split(" ")[3:5])
        for controller in controllers:
            mounts[controller] = CgroupMount(root, Path(point))
    return mounts


def _folder_of(group: PurePosixPath, mount: CgroupMount) -> Path:
    """Find a group's folder. For one that lies outside what is mounted, the mount's own stands in."""
    if ".." in str(group):
        return mount.point
    candidates = [mount.point / str(group).lstrip("/")]
    if group.is_relative_to(mount.root):
        candidates.insert(0, mount.point / group.relative_to(mount.root))
    for folder in candidates:
        if os.path.isdir(folder):
            return folder
    return mount.point
