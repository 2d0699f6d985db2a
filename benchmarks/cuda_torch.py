"""Compares what preflight reads from a CUDA build of torch with what that torch reports. No GPU is needed.

python benchmarks/cuda_torch.py PYTHON
"""

import resource
import subprocess
import sys
import time

from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Options
from preflight.inspection import prepare
from preflight.knowledge.versions import spell
from preflight.probes.cuda import torch_kernels
from preflight.probes.nccl import nccl_search

ASK = "import torch; print(*torch.cuda.nccl.version(), sep='.'); print(torch._C._cuda_getArchFlags())"


def main(executable: str) -> int:
    inspection = prepare(options=Options(python=executable))
    torch, python = inspection.engine.get(Torch), inspection.engine.get(PythonEnv)
    memory, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    library, kernels = nccl_search(torch, python, inspection.environ).library, torch_kernels(torch)
    seconds, memory = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    ours = [spell(library.version), " ".join(kernels.architectures)]
    theirs = subprocess.check_output([executable, "-W", "ignore", "-c", ASK], text=True).splitlines()
    print(f"torch {torch.version}: {1000 * seconds:.1f} ms of CPU, {memory} KiB more memory")
    print("read:    ", *ours)
    print("reported:", *theirs)
    return ours != theirs


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
