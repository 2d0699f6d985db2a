"""The GPUs and their driver, asked through NVML in a child process."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable, probe
from preflight.facts.accelerators import DEVICE_FILES
from preflight.facts.gpus import LIBRARY_NOT_FOUND, MISMATCH, NOT_LOADED, Driver, Gpu, Gpus, GpuUser
from preflight.facts.request import Deadline, Environ
from preflight.system.child import Hung, run_child
from preflight.system.files import read_kernel

MPS_CONTROL = "/tmp/nvidia-mps/control"  # where clients find the daemon, unless a variable says otherwise
NVIDIA_VENDOR = "0x10de"
DISPLAY_CLASS = "0x03"


def driver_timeout(deadline: Deadline) -> float:
    """Say how long the driver may take to start. Without persistence mode a healthy one can need half a minute."""
    return deadline.allowance(5.0, share=0.6)


@probe
def driver(environ: Environ, deadline: Deadline) -> Driver:
    timeout = driver_timeout(deadline)
    try:
        done = run_child(_nvml_command("read"), timeout=timeout, env=environ.variables)
    except Hung as late:
        where = _where_it_hung(late.output)
        return Driver(problem=f"the NVIDIA driver gave no answer{where} in {round(timeout, 1):g} s", hung=True)
    try:
        answer = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        why = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise Unavailable(f"NVML could not be asked: {why}") from None
    if "code" in answer:
        return _refused(answer["code"], answer["error"])
    devices = tuple(map(_gpu, answer["devices"]))
    if "CUDA_MPS_PIPE_DIRECTORY" in environ.variables or os.path.exists(MPS_CONTROL):
        # The server may run in another container, where its name is hidden from us.
        devices = tuple(replace(gpu, mps=True) for gpu in devices)
    found = Gpus(
        devices=devices,
        driver=answer["driver"],
        cuda=cuda_release(answer["cuda"]) if answer["cuda"] else None,
        wsl=os.path.exists("/dev/dxg"),
        other=None if devices else _other_devices(),
    )
    return Driver(gpus=found)


def _where_it_hung(output: str) -> str:
    """Name the GPU that the child was asking about: it prints each index before it asks."""
    last_line = output.rstrip().rpartition("\n")[2]
    if last_line.isdecimal():
        return f" for GPU {last_line}"
    return ""


@probe(portable=True)
def gpus(driver: Driver) -> Gpus:
    if driver.problem:
        raise Unavailable(driver.problem)
    return driver.gpus


def cuda_release(code: int) -> tuple[int, int]:
    """Split the driver's number for a CUDA release: 12040 is CUDA 12.4."""
    return code // 1000, code % 1000 // 10


@contextlib.contextmanager
def sampling_memory(
    env: Mapping[str, str], receive: Callable[[int, int, int], None], seconds: float = 1.0
) -> Iterator[None]:
    """While open, a thread calls `receive(index, used, total)` for each GPU that often. Without NVML it never does."""

    def relay() -> None:
        for line in child.stdout or ():
            if not line.startswith(b"["):  # an error
                continue
            for index, used, total in json.loads(line):
                receive(index, used, total)

    child = subprocess.Popen(
        _nvml_command(str(seconds)),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=env,
        start_new_session=True,
    )
    reader = threading.Thread(target=relay, daemon=True)
    reader.start()
    try:
        yield
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a call into a sick driver outlives SIGKILL
            child.wait(0.5)
            reader.join(0.5)
            child.__exit__(None, None, None)


def _nvml_command(task: str) -> list[str]:
    script = Path(__file__).with_name("_nvml.py")
    import_path = os.pathsep.join(folder for folder in sys.path if os.path.isabs(folder))
    return [sys.executable, "-I", "-S", str(script), task, import_path]


def _gpu(fields: dict[str, Any]) -> Gpu:
    fields["users"] = [GpuUser(*user) for user in fields.get("users", ())]
    fields["instances"] = [tuple(instance) for instance in fields.get("instances", ())]
    for name, value in fields.items():
        if isinstance(value, list):
            fields[name] = tuple(value)
    return Gpu(**fields)


def _refused(code: int, error: str) -> Driver:
    """Tell a broken driver from a machine that has no GPU for us, where NVML did not start."""
    device_files = len(list(Path("/dev").glob("nvidia[0-9]*")))
    cards = device_files or _cards_on_bus()
    no_driver_here = code == LIBRARY_NOT_FOUND and not device_files  # a container may still see the host's PCI bus
    only_the_library = code == NOT_LOADED and not cards  # as on many login nodes
    if no_driver_here or only_the_library:
        other = None if cards else _other_devices()
        return Driver(gpus=Gpus(other=other), code=code, cards=cards)
    if code == MISMATCH:
        error = "the driver and its library differ"
    return Driver(problem=f"NVML can't start: {error}", code=code, cards=cards)


def _other_devices() -> str | None:
    """Name the accelerators of another kind that have files in /dev."""
    for pattern, name in DEVICE_FILES.items():
        if any(Path("/dev").glob(pattern)):
            return name
    return None


def _cards_on_bus() -> int:
    """Count NVIDIA's display controllers, but for those kept for virtual machines."""
    cards = 0
    for device in Path("/sys/bus/pci/devices").glob("*"):
        if read_kernel(device / "vendor") != NVIDIA_VENDOR:
            continue
        is_display = (read_kernel(device / "class") or "").startswith(DISPLAY_CLASS)
        if is_display and (device / "driver").resolve().name != "vfio-pci":
            cards += 1
    return cards
