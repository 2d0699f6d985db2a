"""How much of /dev/shm NCCL takes for one communicator. Paths are those of NCCL's source."""

from itertools import permutations
from typing import Literal, NamedTuple

from preflight.core.text import MiB
from preflight.facts.gpus import Gpu
from preflight.facts.nccl import NcclLibrary, NcclSettings

PAGE = 4096
POOLS = {  # from each release, sizeof(ncclProxyOpsPool) on x86-64 [include/proxy.h]
    (0, 0): 0,
    (2, 12): 4_194_656,
    (2, 20): 5_767_520,
    (2, 21): 7_340_384,
    (2, 23): 10_486_112,
    (2, 24): 14_156_128,
    (2, 25): 31_850_880,
    (2, 26): 33_030_528,
    (2, 28): 34_210_176,
}
NEWEST_READ = (2, 30)  # of a later release nothing is certain
CONNECTIONS_READ_SINCE = (2, 14)
CONNECTION = 2 * PAGE + 524_288 + 4_915_200  # both headers, LL and LL128; NCCL_BUFFSIZE is added [transport/shm.cc]
LAZY_SINCE = (2, 22)  # [init.cc initTransportsRank]
HOST_MEMORY_SINCE, HOST_MEMORY_DEFAULT_SINCE, FALLBACK_SINCE = (2, 23), (2, 24), (2, 26, 5)  # [misc/cudawrap.cc]
SIGBUS = (2, 12), (2, 19)  # from, and before: the space is not reserved [misc/shmutils.cc]
FEWEST_CHANNELS, MOST_CHANNELS = 2, 4  # without NVLink; the second is usual, not a rule


class Layout(NamedTuple):
    """The ranks of one node."""

    library: NcclLibrary
    settings: NcclSettings
    gpus: tuple[Gpu, ...]  # those that were seen
    driver: tuple[int, int] | None  # the CUDA that it serves
    ranks: int
    nodes: int = 1
    arm: bool = False

    @property
    def pool(self) -> int:
        """What each rank's proxy takes, whatever the links."""
        size = POOLS[max(since for since in POOLS if since <= self.library.version)]
        return -(-size // PAGE) * PAGE

    @property
    def cumem(self) -> bool:
        forced = self.settings.number("NCCL_CUMEM_ENABLE")
        return forced > 0 if forced is not None and forced >= 0 else (self.driver or (12, 0)) >= (12, 0)

    @property
    def lazy(self) -> bool:
        """Whether connections, and pools, are made only when first used."""
        return self.library.version >= LAZY_SINCE and self.cumem and self.settings.number("NCCL_RUNTIME_CONNECT") != 0

    @property
    def host_memory(self) -> Literal["never", "first", "only"]:
        """Whether connections live in pinned RAM instead, and whether /dev/shm is then the fallback."""
        version, driver = self.library.version, self.driver or (12, 6)
        able = version >= HOST_MEMORY_SINCE and self.cumem and min(self.library.cuda or driver, driver) >= (12, 2)
        forced = self.settings.number("NCCL_CUMEM_HOST_ENABLE")
        wanted = version >= HOST_MEMORY_DEFAULT_SINCE and driver >= (12, 6) if forced in (None, -1) else forced
        return "never" if not (able and wanted) else "first" if version >= FALLBACK_SINCE else "only"

    @property
    def p2p_off(self) -> bool:
        level = self.settings.values.get("NCCL_P2P_LEVEL")
        return self.settings.number("NCCL_P2P_DISABLE") == 1 or level in ("LOC", "0")

    @property
    def may_use_shm(self) -> bool:
        """Whether some pair of ranks may lack P2P, which by default doesn't cross the CPU [graph/paths.cc]."""
        if self.ranks < 2 or self.settings.number("NCCL_SHM_DISABLE") == 1:
            return False
        by_switch = "NCCL_P2P_LEVEL" not in self.settings.values
        direct = all(
            other.index not in gpu.no_p2p and other.index in gpu.nvlink_peers + (gpu.switch_peers if by_switch else ())
            for gpu, other in permutations((gpu for gpu in self.gpus if not gpu.error), 2)
        )
        return self.p2p_off or not direct or len(self.gpus) < self.ranks

    @property
    def must_use_shm(self) -> bool:
        """Whether it is known that no pair has P2P."""
        denied = len(self.gpus) > 1 and all(other.index in gpu.no_p2p for gpu, other in permutations(self.gpus, 2))
        return self.may_use_shm and (self.p2p_off or denied) and self.host_memory == "never"

    def least(self) -> int:
        """With less than this it cannot start."""
        if self.library.version[:2] > NEWEST_READ:
            return 0
        pools = (0 if self.nodes == 1 else 1) if self.lazy else self.ranks
        if not self.must_use_shm or self.library.version < CONNECTIONS_READ_SINCE:
            return pools * self.pool
        ring = self.ranks if self.nodes == 1 else self.ranks - 1
        edges = ring if self.lazy or self.ranks == 2 else ring + self.ranks - 1  # eagerly, the tree's way back too
        return pools * self.pool + self._connections(FEWEST_CHANNELS, edges)

    def most(self) -> int:
        """With this much it is safe."""
        by_network = self.nodes > 1 or self.settings.number("NCCL_SHM_DISABLE") == 1
        pools = self.ranks if by_network or not self.lazy else 0
        edges = 3 * self.ranks - 2 if self.may_use_shm and self.host_memory != "only" else 0
        return pools * self.pool + self._connections(MOST_CHANNELS, edges)

    def _connections(self, channels: int, edges: int) -> int:
        number = self.settings.number
        fewest = number("NCCL_MIN_NCHANNELS") or 0
        most = number("NCCL_MAX_NCHANNELS") or number("NCCL_MAX_NRINGS") or number("NCCL_MAX_CTAS") or channels
        buffer = number("NCCL_BUFFSIZE") or (MiB if self.arm and self.library.version < (2, 19) else 4 * MiB)
        return max(min(channels, most), min(fewest, 32), 1) * edges * (CONNECTION + max(buffer, 0))
