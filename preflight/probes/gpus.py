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


def driver_timeout(deadline: Deadline) -> float:
    """How long the driver may take to start. Without persistence mode a healthy one can need half a minute."""
    return deadline.allowance(5.0, share=0.6)


@probe
def driver(environ: Environ, deadline: Deadline) -> Driver:
    timeout = driver_timeout(deadline)
    try:
        done = run_child(_nvml_command("read"), timeout=timeout, env=environ.variables)
    except Hung as late:
        where = "".join(f" for {line}" for line in late.output.splitlines()[-1:] if line.startswith("GPU "))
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
    other = None if devices else _other_devices()
    cuda = cuda_release(answer["cuda"]) if answer["cuda"] else None
    wsl = os.path.exists("/dev/dxg")
    return Driver(gpus=Gpus(devices=devices, driver=answer["driver"], cuda=cuda, wsl=wsl, other=other))


@probe(portable=True)
def gpus(driver: Driver) -> Gpus:
    if driver.problem:
        raise Unavailable(driver.problem)
    return driver.gpus


def cuda_release(code: int) -> tuple[int, int]:
    """12040 is CUDA 12.4."""
    return code // 1000, code % 1000 // 10


@contextlib.contextmanager
def sampling_memory(
    env: Mapping[str, str], receive: Callable[[int, int, int], None], seconds: float = 1.0
) -> Iterator[None]:
    """While open, a thread calls `receive(index, used, total)` for each GPU that often. Without NVML it never does."""

    def relay() -> None:
        for line in child.stdout or ():
            for sample in json.loads(line) if line.startswith(b"[") else ():
                receive(*sample)

    pipe = subprocess.PIPE
    words = _nvml_command(str(seconds))
    child = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env, start_new_session=True)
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
    return [sys.executable, "-I", "-S", str(script), task, os.pathsep.join(filter(os.path.isabs, sys.path))]


def _gpu(fields: dict[str, Any]) -> Gpu:
    fields["users"] = [GpuUser(*user) for user in fields.get("users", ())]
    fields["instances"] = [tuple(instance) for instance in fields.get("instances", ())]
    frozen: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
    }
    return Gpu(**frozen)


def _refused(code: int, error: str) -> Driver:
    """A login node often has the library and no GPU, and a container the host's PCI bus and no library."""
    files = len(list(Path("/dev").glob("nvidia[0-9]*")))
    cards = files or _cards_on_bus()
    absent = (code == LIBRARY_NOT_FOUND and not files) or (code == NOT_LOADED and not cards)
    why = "the driver and its library differ" if code == MISMATCH else error
    if absent:
        return Driver(gpus=Gpus(other=None if cards else _other_devices()), code=code, cards=cards)
    return Driver(problem=f"NVML can't start: {why}", code=code, cards=cards)


def _other_devices() -> str | None:
    """Name the accelerators of another kind that have files in /dev."""
    return next((name for pattern, name in DEVICE_FILES.items() if any(Path("/dev").glob(pattern))), None)


def _cards_on_bus() -> int:
    """NVIDIA's display controllers, but for those kept for virtual machines."""
    return sum(
        read_kernel(device / "vendor") == "0x10de"
        and (read_kernel(device / "class") or "").startswith("0x03")
        and (device / "driver").resolve().name != "vfio-pci"
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
