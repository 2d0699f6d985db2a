"""CUDA: the driver's library, torch's compiled code, and the tools that build more."""

from dataclasses import dataclass
from pathlib import Path

Capability = tuple[int, int]
JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}  # they run only their own code [torch.cuda.DEVICE_REQUIREMENT]
JETSONS_UNIFIED = (13, 2)  # from this CUDA on they run a server's code too [the same, in torch 2.14]


@dataclass(frozen=True, kw_only=True)
class CudaDriver:
    """The libcuda that the job will load. With forward compatibility it is newer than the kernel's driver."""

    version: tuple[int, int] | None = None  # None where there is no libcuda.so.1
    path: str | None = None
    device: str = "0"  # the one entry of CUDA_VISIBLE_DEVICES with which it was started
    error: int | None = None  # what cuInit returned; None if it hadn't yet


@dataclass(frozen=True)
class TorchKernels:
    """What `torch.cuda.get_arch_list()` gives on a GPU machine."""

    architectures: tuple[str, ...]  # as in "sm_90", "sm_90a" and "compute_120"

    def native(self, gpu: Capability, cuda: tuple[int, int] | None = None) -> bool:
        apart = JETSONS - {gpu} if cuda and cuda >= JETSONS_UNIFIED else JETSONS
        return any(
            code == gpu or (code[0] == gpu[0] and code < gpu and not exact and not apart & {code, gpu})
            for code, exact in self._codes("sm_")
        )

    def compilable(self, gpu: Capability) -> bool:
        """Whether the driver can compile torch's PTX for this GPU."""
        return any(code == gpu or (code < gpu and not exact) for code, exact in self._codes("compute_"))

    def _codes(self, kind: str) -> list[tuple[Capability, bool]]:
        names = (name.removeprefix(kind) for name in self.architectures if name.startswith(kind))
        return [(divmod(int(name.rstrip("af")), 10), name.endswith("a")) for name in names]


@dataclass(frozen=True, kw_only=True)
class OpBuild:
    """What the job will find when DeepSpeed compiles its ops."""

    deepspeed: tuple[int, ...]  # its version
    ops: tuple[str, ...] = ()  # those that this job uses and that aren't prebuilt
    cuda_home: Path | None = None
    nvcc: tuple[int, int] | None = None  # None where there is none under cuda_home
    toolkit: Path | None = None  # an installed toolkit of torch's own CUDA version
    missing: tuple[str, ...] = ()  # of ninja and the C++ compiler, those that aren't on PATH
    locks: tuple[tuple[Path, float], ...] = ()  # build locks that torch would wait on, with their ages
