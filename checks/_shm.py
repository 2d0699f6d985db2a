"""How much of /dev/shm NCCL takes for one communicator. Paths are those of NCCL's source."""

import math
from itertools import permutations
from typing import Literal, NamedTuple

from preflight.core.text import MiB
from preflight.facts.gpus import Gpu
from preflight.facts.nccl import NcclLibrary, NcclSettings
from preflight.knowledge import versions

PAGE = 4096
CONNECTION = 2 * PAGE + 524_288 + 4_915_200  # both headers, LL and LL128; NCCL_BUFFSIZE is added [transport/shm.cc]
FEWEST_CHANNELS = 2  # without NVLink
USUAL_MOST_CHANNELS = 4  # without NVLink; it is not a rule
CHANNEL_LIMIT = 32


class Layout(NamedTuple):
    """The ranks of one node."""

    library: NcclLibrary | None  # None where it was not seen
    settings: NcclSettings
    gpus: tuple[Gpu, ...]  # those that were seen
    driver: tuple[int, int] | None  # the CUDA that it serves
    ranks: int
    nodes: int = 1
    arm: bool = False

    @property
    def version(self) -> versions.Stored | None:
        return self.library.version if self.library else None

    @property
    def pool(self) -> int:
        """What each rank's proxy takes, whatever the links."""
        size = versions.latest_value(versions.NCCL_POOL_BYTES, self.version, default=0)
        return math.ceil(size / PAGE) * PAGE

    @property
    def cumem(self) -> bool:
        """Whether NCCL allocates through the driver's cuMem calls."""
        forced = self.settings.number("NCCL_CUMEM_ENABLE")
        if forced is not None and forced >= 0:
            return forced > 0
        return versions.CUDA_HAS_CUMEM.holds_for(self.driver)

    @property
    def lazy(self) -> bool:
        """Whether connections, and pools, are made only when first used."""
        turned_off = self.settings.number("NCCL_RUNTIME_CONNECT") == 0
        return versions.NCCL_CONNECTS_LAZILY.holds_for(self.version) and self.cumem and not turned_off

    @property
    def host_memory(self) -> Literal["never", "first", "only"]:
        """Whether connections live in pinned RAM instead, and whether /dev/shm is then the fallback."""
        if not self._can_use_host_memory or not self._wants_host_memory:
            return "never"
        if versions.NCCL_HOST_MEMORY_FALLS_BACK.holds_for(self.version):
            return "first"
        return "only"

    @property
    def _can_use_host_memory(self) -> bool:
        built_with = self.library.cuda if self.library else None
        cuda_has_it = all(versions.CUDA_HAS_HOST_CUMEM.holds_for(cuda) for cuda in (built_with, self.driver))
        return versions.NCCL_HAS_HOST_MEMORY.holds_for(self.version) and self.cumem and cuda_has_it

    @property
    def _wants_host_memory(self) -> bool:
        forced = self.settings.number("NCCL_CUMEM_HOST_ENABLE")
        if forced not in (None, -1):
            return bool(forced)
        driver_is_ready = versions.CUDA_PREFERS_HOST_CUMEM.holds_for(self.driver)
        return versions.NCCL_PREFERS_HOST_MEMORY.holds_for(self.version) and driver_is_ready

    @property
    def p2p_off(self) -> bool:
        level = self.settings.values.get("NCCL_P2P_LEVEL")
        return self.settings.number("NCCL_P2P_DISABLE") == 1 or level in ("LOC", "0")

    @property
    def shm_off(self) -> bool:
        return self.settings.number("NCCL_SHM_DISABLE") == 1

    @property
    def may_use_shm(self) -> bool:
        """Whether some pair of ranks may lack P2P."""
        if self.ranks < 2 or self.shm_off:
            return False
        some_unseen = len(self.gpus) < self.ranks
        if self.p2p_off or some_unseen:
            return True
        answering = [gpu for gpu in self.gpus if not gpu.error]
        return not all(self._has_p2p(gpu, other) for gpu, other in permutations(answering, 2))

    @property
    def must_use_shm(self) -> bool:
        """Whether it is known that no pair has P2P, and that nothing else stands in for /dev/shm."""
        if not self.may_use_shm or self.host_memory != "never":
            return False
        pairs = list(permutations(self.gpus, 2))
        all_denied = bool(pairs) and all(other.index in gpu.no_p2p for gpu, other in pairs)
        return self.p2p_off or all_denied

    def least(self) -> int:
        """Count the bytes without which NCCL cannot start."""
        if versions.NCCL_IS_NEWER_THAN_READ.holds_for(self.version):
            return 0
        if not self.lazy:
            pools = self.ranks
        elif self.nodes == 1:
            pools = 0
        else:
            pools = 1
        if not self.must_use_shm or not versions.NCCL_CONNECTIONS_ARE_KNOWN.holds_for(self.version):
            return pools * self.pool

        edges = self.ranks if self.nodes == 1 else self.ranks - 1  # of the ring
        if not self.lazy and self.ranks != 2:
            edges += self.ranks - 1  # the tree's way back
        return pools * self.pool + self._connections(FEWEST_CHANNELS, edges)

    def most(self) -> int:
        """Count the bytes with which NCCL is safe."""
        need = 0
        by_network = self.nodes > 1 or self.shm_off
        if by_network or not self.lazy:
            need += self.ranks * self.pool
        if self.may_use_shm and self.host_memory != "only":
            edges = self.ranks + 2 * (self.ranks - 1)  # the ring, and the tree both ways
            need += self._connections(USUAL_MOST_CHANNELS, edges)
        return need

    def _has_p2p(self, gpu: Gpu, other: Gpu) -> bool:
        """Whether NCCL surely uses P2P between them. By default it doesn't cross the CPU [graph/paths.cc]."""
        if other.index in gpu.no_p2p:
            return False
        default_level = "NCCL_P2P_LEVEL" not in self.settings.values
        return other.index in gpu.nvlink_peers or (default_level and other.index in gpu.switch_peers)

    def _connections(self, usual_channels: int, edges: int) -> int:
        return self._channels(usual_channels) * edges * (CONNECTION + self._buffer)

    def _channels(self, usual: int) -> int:
        """Bound the usual number of channels by the job's settings."""
        number = self.settings.number
        most = number("NCCL_MAX_NCHANNELS") or number("NCCL_MAX_NRINGS") or number("NCCL_MAX_CTAS") or usual
        fewest = min(number("NCCL_MIN_NCHANNELS") or 0, CHANNEL_LIMIT)
        return max(min(usual, most), fewest, 1)

    @property
    def _buffer(self) -> int:
        if chosen := self.settings.number("NCCL_BUFFSIZE"):
            return max(chosen, 0)
        if self.arm and not versions.NCCL_ARM_BUFFER_IS_USUAL.holds_for(self.version):
            return MiB
        return 4 * MiB
