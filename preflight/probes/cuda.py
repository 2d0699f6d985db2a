"""The libcuda that the job will load, and the GPUs that its torch has code for."""

import os
import re
import sys

from preflight.core.plugins import NotApplicable, Unavailable, probe
from preflight.facts.cuda import CudaDriver, TorchKernels
from preflight.facts.python import Torch
from preflight.facts.request import Deadline, Environ
from preflight.probes.gpus import cuda_release, driver_timeout
from preflight.system import elf
from preflight.system.child import Hung, run_child

DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
# cuInit makes no context, so it takes no GPU memory and disturbs no running job.
ASK = """
import ctypes, os
def say(name, value): print(name, value, flush=True)
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError:
    os._exit(0)
version = ctypes.c_int()
cuda.cuDriverGetVersion(ctypes.byref(version))
say("version", version.value)
say("path", next((line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if "/libcuda." in line), ""))
say("error", cuda.cuInit(0))
os._exit(0)
"""


@probe
def cuda_driver(environ: Environ, deadline: Deadline) -> CudaDriver:
    if not any(os.path.exists(device) for device in DEVICES):
        raise NotApplicable("there is no NVIDIA GPU")
    first = environ.variables.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # each further GPU slows cuInit
    env = {**environ.variables, "CUDA_VISIBLE_DEVICES": first}
    timeout = driver_timeout(deadline)
    try:
        done = run_child([sys.executable, "-I", "-S", "-c", ASK], timeout=timeout, env=env, cwd=environ.cwd)
        output = done.stdout
        ended = done.returncode == 0
    except Hung as late:
        output = late.output
        ended = False
    said = dict(re.findall(r"(?m)^(version|path|error) (.*)$", output))
    if "version" in said:
        error = int(said["error"]) if "error" in said else None
        version = cuda_release(int(said["version"]))
        return CudaDriver(version=version, path=said.get("path") or None, device=first, error=error)
    if not ended:
        raise Unavailable("libcuda gave no answer", "raise --timeout")
    return CudaDriver()


@probe
def torch_kernels(torch: Torch) -> TorchKernels:
    if not torch.cuda:
        raise NotApplicable("this torch is not built for CUDA")
    library = torch.folder / "lib/libtorch_python.so"
    for text in elf.constants(library, b"sm_"):
        if re.fullmatch(r"((sm|compute)_\d{2,3}[af]? ?)+", text):
            return TorchKernels(tuple(text.split()))
    raise Unavailable(f"{library.name} lists no GPU architectures")
