"""Process 1 of a simulated machine: builds it in private namespaces, then runs one shell line."""

import json
import os
import re
import resource
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import processes
import software
from units import ROOT, compile_library, sh, size, write

Scenario = dict[str, Any]
HOME, WORK = ROOT / "disk/home", ROOT / "disk/work"
GPUS = {  # name, MiB, compute capability, NVLinks, peer-to-peer
    "T4": ("Tesla T4", 15360, "7 5", 0, 0),
    "V100-16": ("Tesla V100-SXM2-16GB", 16384, "7 0", 6, 1),
    "V100": ("Tesla V100-SXM2-32GB", 32768, "7 0", 6, 1),
    "V100-PCIe": ("Tesla V100-PCIE-32GB", 32768, "7 0", 0, 0),
    "A10": ("NVIDIA A10G", 23028, "8 6", 0, 0),
    "A100-40": ("NVIDIA A100-SXM4-40GB", 40960, "8 0", 12, 1),
    "A100": ("NVIDIA A100-SXM4-80GB", 81920, "8 0", 12, 1),
    "H100": ("NVIDIA H100 80GB HBM3", 81559, "9 0", 18, 1),
    "3090": ("NVIDIA GeForce RTX 3090", 24576, "8 6", 0, 0),
    "4090": ("NVIDIA GeForce RTX 4090", 24564, "8 9", 0, 0),
    "5090": ("NVIDIA GeForce RTX 5090", 32607, "12 0", 0, 0),
    "GB10": ("NVIDIA GB10", 0, "12 1", 0, 0),
}
RARER_FAULTS = {"links_down": 0, "pcie_width": 16, "fabric_state": 0, "fabric_status": 0, "instances": 0, "hangs": 0}


def gpu_kinds(scenario: Scenario) -> list[str]:
    return [kind for part in scenario.get("gpus", []) for count, kind in [part.split("x")] for _ in range(int(count))]


def replace(target: str, text: str) -> None:
    sh("mount", "--bind", write(ROOT / "replaced" / Path(target).name, text), target)


def disks(scenario: Scenario) -> None:
    layers = ROOT / "layers"
    layers.mkdir(parents=True)
    sh("mount", "-t", "tmpfs", "-o", f"size={size(scenario.get('disk', '8TiB'))}", "tmpfs", layers)
    for folder in (layers / "lower", layers / "upper", layers / "work", ROOT / "disk"):
        folder.mkdir()
    sh(
        "mount",
        "-t",
        "overlay",
        "-o",
        f"lowerdir={layers}/lower,upperdir={layers}/upper,workdir={layers}/work",
        "overlay",
        ROOT / "disk",
    )
    HOME.mkdir()
    WORK.mkdir()


def devices(scenario: Scenario) -> None:
    own = ROOT / "dev"
    (own / "shm").mkdir(parents=True)
    for name in ("null", "zero", "full", "random", "urandom", "tty"):
        sh("mount", "--bind", f"/dev/{name}", write(own / name, ""))
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        (own / name).symlink_to(f"/proc/self/fd{target}")
    count = len(gpu_kinds(scenario))
    for suffix in [*range(count), "ctl", "-uvm"] if count else []:
        write(own / f"nvidia{suffix}", "", 0o666)
    for index in range(len(scenario.get("infiniband", {}))):
        write(own / f"infiniband/uverbs{index}", "", 0o666)
    sh("mount", "--rbind", own, "/dev")
    sh("mount", "-t", "tmpfs", "-o", f"size={size(scenario.get('shm', '64GiB'))}", "shm", "/dev/shm")
    for name, amount in scenario.get("shm_files", {}).items():
        Path("/dev/shm", name).write_bytes(bytes(size(amount)))


def network(scenario: Scenario) -> None:
    socket.sethostname("node1")
    sh("ip", "link", "set", "lo", "up")
    interfaces = scenario.get("interfaces", {"eth0": "10.77.0.1/24"})
    far_side = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE)
    far_side.stdout.readline()
    for index, (name, setting) in enumerate(interfaces.items()):
        address, *state = setting.split()
        sh("ip", "link", "add", name, "type", "veth", "peer", "name", f"far{index}", "netns", far_side.pid)
        sh("nsenter", "-t", far_side.pid, "--net", "ip", "link", "set", f"far{index}", "up")
        sh("ip", "address", "add", address, "dev", name)
        sh("ip", "link", "set", name, *(state or ["up"]))
    own = next((setting.split("/")[0] for setting in interfaces.values()), "127.0.1.1")
    replace("/etc/hosts", "127.0.0.1 localhost\n" + scenario.get("hosts", f"{own} node1\n"))
    replace("/etc/resolv.conf", "")


def sysfs(scenario: Scenario) -> None:
    sh("mount", "-t", "sysfs", "sysfs", "/sys")
    links = {link.name: os.readlink(link) for link in Path("/sys/class/net").iterdir() if link.is_symlink()}
    sh("mount", "-t", "tmpfs", "tmpfs", "/sys/class")
    Path("/sys/class/net").mkdir()
    for name, target in links.items():
        Path("/sys/class/net", name).symlink_to(target)
    for name, state in scenario.get("infiniband", {}).items():
        port = Path("/sys/class/infiniband", name, "ports/1")
        active = state == "active"
        write(port / "state", "4: ACTIVE\n" if active else "1: DOWN\n")
        write(port / "phys_state", "5: LinkUp\n" if active else "3: Disabled\n")
        write(port / "rate", "200 Gb/sec (4X HDR)\n")
        write(port / "link_layer", "InfiniBand\n")


def memory(scenario: Scenario) -> None:
    total, used, cache = (
        size(scenario["ram"]),
        size(scenario.get("ram_used", "2GiB")),
        size(scenario.get("ram_cache", "0GiB")),
    )
    swap = size(scenario.get("swap", "0GiB"))
    values = {
        "MemTotal": total,
        "MemFree": total - used - cache,
        "MemAvailable": total - used,
        "Cached": cache,
        "SwapTotal": swap,
        "SwapFree": swap,
    }
    text = Path("/proc/meminfo").read_text()
    for key, value in values.items():
        text = re.sub(rf"(?m)^{key}:.*$", f"{key}: {value // 1024} kB", text)
    replace("/proc/meminfo", text)


def cgroup(scenario: Scenario) -> None:
    """Plain files in the layout that /proc/self/cgroup announces; no real cgroup is touched."""
    group = scenario.get("cgroup", {})
    used, cache = size(group.get("used", "1GiB")), size(group.get("cache", "0GiB"))
    membership = Path("/proc/self/cgroup").read_text()
    v1 = re.search(r"(?m)^\d+:memory:/(.*)$", membership)
    top = Path("/sys/fs/cgroup/memory" if v1 else "/sys/fs/cgroup")
    leaf = top / (v1 or re.search(r"(?m)^0::/(.*)$", membership)).group(1)
    limited = leaf.parent if group.get("on_parent") and leaf != top else leaf
    sh("mount", "-t", "tmpfs", "tmpfs", "/sys/fs/cgroup")
    unlimited = 9223372036854771712 if v1 else "max"
    limit = size(group["limit"]) if group else unlimited
    for folder in (path for path in (leaf, *leaf.parents) if path.is_relative_to(top)):
        own = limit if folder == limited else unlimited
        if v1:
            stat = {"cache": cache, "rss": used, "shmem": 0, "inactive_file": cache, "active_file": 0}
            stat |= {f"total_{key}": value for key, value in stat.items()}
            stat["hierarchical_memory_limit"] = limit if folder.is_relative_to(limited) else unlimited
            files = {"memory.limit_in_bytes": own, "memory.usage_in_bytes": used + cache, "memory.use_hierarchy": 1}
        else:
            stat = {"anon": used, "file": cache, "shmem": 0, "inactive_file": cache, "active_file": 0}
            files = {
                "memory.max": own,
                "memory.current": used + cache,
                "memory.swap.max": 0,
                "cgroup.controllers": "memory",
            }
        files["memory.stat"] = "\n".join(f"{key} {value}" for key, value in stat.items())
        for name, value in files.items():
            write(folder / name, f"{value}\n")


def cuda_code(version: str) -> int:
    major, minor = version.split(".")
    return int(major) * 1000 + int(minor) * 10


def libcuda(cuda: int, error: int, hangs: bool = False) -> str:
    return f"""
        int pause(void);
        int cuInit(int flags) {{ while ({int(hangs)}) pause(); return {error}; }}
        int cuDriverGetVersion(int *out) {{ *out = {cuda}; return 0; }}
    """


def nvml(scenario: Scenario, holders: list[tuple[int, int, int]]) -> None:
    if not (kinds := gpu_kinds(scenario)):
        return
    compile_library(Path(__file__).with_name("nvml.c").read_text(), ROOT / "lib/libnvidia-ml.so.1")
    cuda = cuda_code(scenario["cuda"])
    compile_library(
        libcuda(cuda, scenario.get("cuda_error", 0), scenario.get("cuda_hangs", 0)), ROOT / "lib/libcuda.so.1"
    )
    if compat := scenario.get("cuda_compat"):
        compile_library(libcuda(cuda_code(compat["cuda"]), compat.get("error", 0)), ROOT / "cuda/compat/libcuda.so.1")
    lines = [f"driver {scenario['driver']} {cuda} {scenario.get('nvml_error', 0)} {int(scenario.get('nvml_hangs', 0))}"]
    for index, kind in enumerate(kinds):
        name, mebibytes, capability, nvlinks, p2p = GPUS[kind]
        fault = scenario.get("gpu_faults", {}).get(str(index), {})
        faults = " ".join(
            str(int(fault.get(key, 0))) for key in ("lost", "ecc", "remap_failed", "compute_mode", "mig", "throttle")
        )
        rarer = " ".join(str(int(fault.get(key, healthy))) for key, healthy in RARER_FAULTS.items())
        used = 4 * 2**20 + sum(amount for gpu, _, amount in holders if gpu == index)
        lines.append(f"gpu {mebibytes * 2**20} {used} {capability} {faults} {nvlinks} {p2p} {rarer} {name}")
    lines += [f"process {gpu} {pid} {amount}" for gpu, pid, amount in holders]
    write(ROOT / "nvml", "\n".join(lines) + "\n")


def main() -> int:
    order = json.loads(os.environ["RIG_ORDER"])
    scenario = order["scenario"]
    sh("mount", "-t", "tmpfs", "tmpfs", "/run")
    for build in (disks, devices, network, sysfs, memory, cgroup):
        build(scenario)
    software.python_environment(scenario["stack"])
    if "nvcc" in scenario:
        write(
            ROOT / "cuda/bin/nvcc",
            f"#!/bin/sh\necho 'Cuda compilation tools, release {scenario['nvcc']}, V{scenario['nvcc']}.99'\n",
            0o755,
        )
    software.models(scenario.get("models", {}), WORK, HOME)
    for name, text in scenario.get("files", {}).items():
        write(HOME / name[2:] if name.startswith("~/") else WORK / name, text, 0o755)
    (ROOT / "bin").mkdir()
    (ROOT / "bin/preflight").symlink_to(order["program"])
    environment = {
        "PATH": f"{ROOT}/venv/bin:{ROOT}/bin:/usr/sbin:/usr/bin:/bin",
        "HOME": str(HOME),
        "USER": "root",
        "LANG": "C.UTF-8",
    }
    environment |= {
        "LD_LIBRARY_PATH": f"{ROOT}/lib",
        "CUDA_HOME": f"{ROOT}/cuda",
        "TERM": os.environ.get("TERM", "dumb"),
    }
    nvml(scenario, processes.start(scenario, environment, WORK))
    if "setup" in scenario:
        subprocess.run(["bash", "-ec", scenario["setup"]], cwd=WORK, env=environment, check=True)
    for name, value in scenario.get("limits", {}).items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (value, value))
    bound_by_memlock = ["setpriv", "--bounding-set", "-ipc_lock", "--inh-caps", "-ipc_lock"]
    shell = subprocess.Popen(
        [*bound_by_memlock, "bash", "-c", order["line"] + "\nexit $?"],
        cwd=WORK,
        env=environment | scenario.get("env", {}),
    )
    while (ended := os.wait())[0] != shell.pid:  # reap orphans, as an init does
        pass
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    sys.exit(main())
