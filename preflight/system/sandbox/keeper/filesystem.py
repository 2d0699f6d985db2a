"""Builds a mirror of the machine's files, in which every write goes to memory.

The mirror starts empty, and only overlays, copies and read-only mounts are put in it. So what can't be mirrored is
missing or refuses writes, and is never left writable. A daemon's socket, seen through an overlay, leads nowhere.
"""

import contextlib
import os
import stat
import threading
import time

from . import mounts, places
from .messages import SandboxPlan
from .mounts import MS_NODEV, MS_NOEXEC, MS_NOSUID, is_within
from .way import device_paths

SPECIAL = ("/proc", "/sys", "/dev")  # built apart
MACHINE_SETTINGS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus", "/proc/driver", "/proc/fs")
LOCAL_TYPES = ("ext4", "xfs", "btrfs", "tmpfs", "overlay", "squashfs")  # which can't wait for a server
SERVER_SECONDS = 3.0
SMALL_FILE = 2**18
MOST_COPIES = 100


class Mirror:
    def __init__(self, plan: SandboxPlan, is_privileged: bool) -> None:
        self.plan = plan
        self.is_privileged = is_privileged
        self.cwd = os.path.realpath(plan.cwd)
        self.layers = f"{plan.folder}/layers"
        self.root = f"{self.layers}/root"
        self.read_only: list[str] = []
        likely = places.likely_folders(plan)
        self.premade: list[str] = []
        if not is_privileged:
            self.premade = sorted(places.foreign_folders(likely))
        self.types = mounts.mount_types()
        self.sockets = mounts.socket_paths()
        self._threads: list[threading.Thread] = []
        self._numbers = iter(range(2**31))
        self._copies = 0

    def build(self) -> None:
        mounts.mount("", "/", flags=mounts.MS_REC | mounts.MS_PRIVATE)
        os.makedirs(self.layers, exist_ok=True)
        mounts.mount("tmpfs", self.layers, "tmpfs", MS_NOSUID | MS_NODEV, f"size={max(self.plan.memory_limit, 1)}")
        self._layers_descriptor = os.open(self.layers, os.O_PATH)
        os.mkdir(self.root)
        mounts.bind(self.root, self.root)
        self._show("/")
        self._build_dev()
        self._build_proc_and_sys()
        deadline = time.monotonic() + SERVER_SECONDS
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        self._cover_sockets()
        os.makedirs(self.root + self.plan.scratch, exist_ok=True)
        mounts.bind(self.plan.scratch, self.root + self.plan.scratch)

    def add_line(self, path: str, line: str) -> None:
        """Show a file with one more line."""
        with contextlib.suppress(OSError):
            copy = self._new_name()
            with open(path, "rb") as original, open(copy, "wb") as file:
                text = original.read()
                if os.fsencode(line) in text:
                    return
                file.write(text.rstrip(b"\n") + os.fsencode(f"\n{line}\n"))
            mounts.bind(copy, self.root + os.path.realpath(path))

    def enter(self) -> None:
        mounts.switch_root(self.root)
        os.chdir(self.plan.cwd)

    def is_full(self) -> bool:
        usage = os.statvfs(self._layers_descriptor)
        return not usage.f_bavail or not usage.f_favail

    def _new_name(self) -> str:
        return f"{self.layers}/{next(self._numbers)}"

    def _show(self, path: str) -> None:
        """Mirror a file or folder. One whose server may be dead gets a thread, so that the rest need not wait."""
        if path in SPECIAL:
            return
        if path == "/" or self.types.get(path, "tmpfs") in LOCAL_TYPES:
            self._show_now(path)
            return
        thread = threading.Thread(target=self._show_now, args=[path], daemon=True)
        thread.start()
        self._threads.append(thread)

    def _show_now(self, path: str) -> None:
        with contextlib.suppress(OSError):  # what we can't reach, the command couldn't either
            if self.types.get(path) == "autofs":
                self._show_entries(path, self._known_entries(path))
                return
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                self._show_folder(path)
            elif stat.S_ISREG(status.st_mode):
                self._show_file(path, status)

    def _show_folder(self, path: str) -> None:
        below = [point for point in self.types if point != path and is_within(point, path)]
        if self._overlay(path):
            for point in below:
                if not any(other != point and is_within(point, other) for other in below):
                    self._show(point)
        elif below:  # a user namespace may not overlay a folder that has mounts below it
            self._show_entries(path, self._entries(path))
        else:
            self._bind_read_only(path)
            self.read_only.append(path)

    def _overlay(self, path: str) -> bool:
        """Cover a folder with a layer that takes its writes. Return False if the kernel refuses."""
        layer = self._new_name()
        os.makedirs(f"{layer}/work")
        folders = [path, *(folder for folder in self.premade if folder != path and is_within(folder, path))]
        copies = {folder: f"{layer}/upper/{folder[len(path) :]}" for folder in folders}
        for copy in copies.values():
            os.mkdir(copy)
        for folder, copy in copies.items():
            self._copy_permissions(folder, copy)
        if self.is_privileged:
            extra = "redirect_dir=on,index=off"
        else:
            extra = "userxattr"
        descriptors = [os.open(folder, os.O_PATH) for folder in (path, f"{layer}/upper", f"{layer}/work")]
        lower, upper, work = (f"/proc/self/fd/{number}" for number in descriptors)  # names may hold commas
        try:
            options = f"lowerdir={lower},upperdir={upper},workdir={work},{extra}"
            mounts.mount("overlay", self.root + path, "overlay", MS_NOSUID | MS_NODEV, options)
        except OSError:
            return False
        finally:
            for number in descriptors:
                os.close(number)
        return True

    def _copy_permissions(self, path: str, copy: str) -> None:
        """Let the command do with our copy what it may do with the original."""
        with contextlib.suppress(OSError):
            status = os.stat(path)
            mode = stat.S_IMODE(status.st_mode)
            if self.is_privileged:
                os.chown(copy, status.st_uid, status.st_gid)
            elif not os.access(path, os.W_OK):
                mode &= ~stat.S_IWUSR
            os.chmod(copy, mode)
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _entries(self, path: str) -> dict[str, bool]:
        """Say of each name in a folder whether it is a folder too."""
        try:
            with os.scandir(path) as entries:
                return {entry.path: entry.is_dir(follow_symlinks=False) for entry in entries}
        except PermissionError:
            return self._known_entries(path)

    def _known_entries(self, path: str) -> dict[str, bool]:
        """The folders that we know of in one that can't be listed."""
        known = [other for other in [*self.types, *self.premade] if other != path and is_within(other, path)]
        return {os.path.join(path, os.path.relpath(other, path).split("/")[0]): True for other in known}

    def _show_entries(self, path: str, entries: dict[str, bool]) -> None:
        """Mirror a folder piece by piece."""
        mounts.mount(self._new_folder(), self.root + path, flags=mounts.MS_BIND)
        for entry, is_folder in entries.items():
            with contextlib.suppress(OSError):
                if is_folder:
                    os.mkdir(self.root + entry)
                elif os.path.islink(entry):
                    os.symlink(os.readlink(entry), self.root + entry)
                    continue
                self._show(entry)
        if self.types.get(path) != "autofs":
            self._copy_permissions(path, self.root + path)

    def _new_folder(self) -> str:
        folder = self._new_name()
        os.mkdir(folder)
        return folder

    def _show_file(self, path: str, status: os.stat_result) -> None:
        """Mirror a file that no overlay covers: by a copy if it is small and writable, or else read-only."""
        target = self.root + path
        is_there = os.path.lexists(target)
        wants_copy = status.st_size <= SMALL_FILE and os.access(path, os.R_OK | os.W_OK)
        if wants_copy and not is_there and self._copies < MOST_COPIES:
            self._copies += 1
            with open(path, "rb") as original, open(target, "xb") as copy:
                copy.write(original.read())
            self._copy_permissions(path, target)
            return
        if not is_there:
            os.mknod(target)
        self._bind_read_only(path)

    def _bind_read_only(self, path: str) -> None:
        """Show the real thing, read-only. It is moved into the mirror only once it is so."""
        stage = self._new_name()
        _make_mount_point(stage, like=path)
        mounts.mount(path, stage, flags=mounts.MS_BIND)
        mounts.make_read_only(stage, MS_NODEV)
        if os.statvfs(stage).f_flag & os.ST_RDONLY:
            mounts.mount(stage, self.root + path, flags=mounts.MS_BIND)

    def _cover_sockets(self) -> None:
        """Hide the daemons' sockets in the read-only folders, where they would still work."""
        if not self.read_only:
            return
        for path in map(os.path.realpath, self.sockets):
            if any(is_within(path, folder) for folder in self.read_only) and os.path.exists(self.root + path):
                mounts.bind(os.devnull, self.root + path)
                mounts.make_read_only(self.root + path)

    def _build_dev(self) -> None:
        dev = f"{self.root}/dev"
        mounts.mount(self._new_folder(), dev, flags=mounts.MS_BIND)
        for path in device_paths(self.plan.gpus):
            _make_mount_point(self.root + path, like=path)
            self._bind_tree_read_only(path)  # a device can be written all the same
        links = {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2", "ptmx": "pts/ptmx"}
        for name, target in links.items():
            os.symlink(target, f"{dev}/{name}")
        os.mkdir(f"{dev}/pts")
        with contextlib.suppress(OSError):
            mounts.mount("devpts", f"{dev}/pts", "devpts", MS_NOSUID | MS_NOEXEC, "newinstance,ptmxmode=0666")
        os.mkdir(f"{dev}/shm")
        with contextlib.suppress(OSError):
            self._overlay("/dev/shm")  # data may be staged there. If this fails, the empty folder serves

    def _build_proc_and_sys(self) -> None:
        mounts.mount("proc", f"{self.root}/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC)
        replaced = [point for point in self.types if os.path.dirname(point) == "/proc"]  # as lxcfs does to meminfo
        for path in dict.fromkeys(["/sys", *MACHINE_SETTINGS, *replaced]):
            if os.path.exists(path) and os.path.exists(self.root + path):
                self._bind_tree_read_only(path)

    def _bind_tree_read_only(self, path: str) -> None:
        mounts.bind(path, self.root + path)
        mounts.make_read_only(self.root + path)
        for point, kind in sorted(self.types.items()):
            if is_within(point, path) and kind != "autofs":
                mounts.make_read_only(self.root + point)


def _make_mount_point(path: str, like: str) -> None:
    if os.path.isdir(like):
        os.mkdir(path)
    else:
        os.mknod(path)
