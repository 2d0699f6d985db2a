"""The GPUs and their driver, asked through NVML in a child process."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from preflight.child import Hung, run_child
from preflight.facts.gpus import LIBRARY_NOT_FOUND, MISMATCH, NOT_LOADED, Driver, Gpu, Gpus, GpuUser
from preflight.facts.request import Deadline, Environ
from preflight.files import read_kernel
from preflight.plugins import Unavailable, probe

PATIENCE = 5.0  # seconds; and at most this share of the deadline, so that the rest is still judged
SHARE = 0.6


@probe
def driver(environ: Environ, deadline: Deadline) -> Driver:
    patience = min(PATIENCE, SHARE * deadline.remaining())
    try:
        done = run_child(_nvml_command("read"), timeout=patience, env=environ.variables)
    except Hung as late:
        where = "".join(f" for {line}" for line in late.output.splitlines()[-1:] if line.startswith("GPU "))
        return Driver(problem=f"the NVIDIA driver gave no answer{where} in {patience:.2g} s", hung=True)
    try:
        answer = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, ValueError):
        why = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
        raise Unavailable(f"NVML could not be asked: {why}") from None
    if "code" in answer:
        return _refused(answer["code"], answer["error"])
    devices = tuple(map(_gpu, answer["devices"]))
    cuda = cuda_release(answer["cuda"]) if answer["cuda"] else None
    return Driver(gpus=Gpus(devices=devices, driver=answer["driver"], cuda=cuda, wsl=os.path.exists("/dev/dxg")))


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
    return Driver(problem=None if absent else f"NVML can't start: {why}", code=code, cards=cards)


def _cards_on_bus() -> int:
    """NVIDIA's display controllers, but for those kept for virtual machines."""
    return sum(
        read_kernel(device / "vendor") == "0x10de"
        and (read_kernel(device / "class") or "").startswith("0x03")
        and (device / "driver").resolve().name != "vfio-pci"
        for device in Path("/sys/bus/pci/devices").glob("*")
    )
