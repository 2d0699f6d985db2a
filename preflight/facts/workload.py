"""All that decides how much memory a job takes."""

from dataclasses import dataclass

from preflight.facts.model import Model
from preflight.facts.shape import Shape
from preflight.facts.training import Training


@dataclass(frozen=True, kw_only=True)
class Workload:
    model: Model
    shape: Shape
    training: Training
    ranks: int = 1  # on this node
    nodes: int = 1
    on_cpu: bool = False
    described: bool = False  # by the job options alone, with no command
    transformers: tuple[int, ...] | None = None  # None where it is not installed: the current one is assumed
    torch: tuple[int, ...] | None = None
    accelerate: tuple[int, ...] | None = None
    expandable_segments: bool = False  # the allocator's setting, which all but ends fragmentation

    @property
    def world(self) -> int:
        return self.ranks * self.nodes
