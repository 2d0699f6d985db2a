"""CUDA: the driver's library, torch's compiled code, and the tools that build more."""

from pathlib import Path
from typing import NamedTuple

from preflight.knowledge import versions

Capability = tuple[int, int]
JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}  # they run only their own code [torch.cuda.DEVICE_REQUIREMENT]


class CudaDriver(NamedTuple):
    """The libcuda that the job will load. With forward compatibility it is newer than the kernel's driver."""

    version: tuple[int, int] | None = None  # None where there is no libcuda.so.1
    path: str | None = None
    device: str = "0"  # the one entry of CUDA_VISIBLE_DEVICES with which it was started
    error: int | None = None  # what cuInit returned; None if it hadn't yet


class TorchKernels(NamedTuple):
    """What `torch.cuda.get_arch_list()` gives on a GPU machine."""

    architectures: tuple[str, ...]  # as in "sm_90", "sm_90a" and "compute_120"

    def native(self, gpu: Capability, cuda: tuple[int, int] | None = None) -> bool:
        """Say whether torch holds machine code that this GPU runs. `cuda` is what torch was built with."""
        apart = JETSONS
        if versions.JETSONS_RUN_SERVER_CODE.holds_for(cuda):
            apart = JETSONS - {gpu}
        for code, exact in self._codes("sm_"):
            if code == gpu:
                return True
            older_of_the_family = code[0] == gpu[0] and code < gpu
            if older_of_the_family and not exact and code not in apart and gpu not in apart:
                return True
        return False

    def compilable(self, gpu: Capability) -> bool:
        """Say whether the driver can compile torch's PTX for this GPU."""
        return any(code == gpu or (code < gpu and not exact) for code, exact in self._codes("compute_"))

    def _codes(self, prefix: str) -> list[tuple[Capability, bool]]:
        """Return each architecture of one kind, and whether it runs on that very GPU only, as sm_90a does."""
        codes = []
        for name in self.architectures:
            if name.startswith(prefix):
                number = int(name.removeprefix(prefix).rstrip("af"))
                codes.append((divmod(number, 10), name.endswith("a")))
        return codes


class OpBuild(NamedTuple):
    """What the job will find when DeepSpeed compiles its ops."""

    deepspeed: tuple[int, ...]  # its version
    ops: tuple[str, ...] = ()  # those that this job uses and that aren't prebuilt
    cuda_home: Path | None = None
    nvcc: tuple[int, int] | None = None  # None where there is none under cuda_home
    toolkit: Path | None = None  # an installed toolkit of torch's own CUDA version
    missing: tuple[str, ...] = ()  # of ninja and the C++ compiler, those that aren't on PATH
    locks: tuple[tuple[Path, float], ...] = ()  # build locks that torch would wait on, with their ages
