"""All that decides how much memory a job takes."""

from typing import Any, NamedTuple

from packaging.version import Version

from preflight.facts.model import Model
from preflight.facts.shape import Shape
from preflight.facts.training import Training


class Workload(NamedTuple):
    """A model, how it is trained, and on how many ranks."""

    model: Model
    shape: Shape
    training: Training
    ranks: int = 1  # on this node
    nodes: int = 1
    on_cpu: bool = False
    described: bool = False  # by the job options alone, with no command
    transformers: Version | None = None  # None where it is not installed: the current one is assumed
    torch: Version | None = None
    accelerate: Version | None = None
    expandable_segments: bool = False  # the allocator's setting, which all but ends fragmentation

    @property
    def world(self) -> int:
        return self.ranks * self.nodes

    def installed(self, name: str) -> Version | None:
        """Give the release of a library that bears on memory, so that a row of the versions can be asked of this."""
        return {"transformers": self.transformers, "torch": self.torch, "accelerate": self.accelerate}[name]

    def with_training(self, **changes: Any) -> "Workload":
        """Copy this workload with other values for some fields of its `training`."""
        return self._replace(training=self.training.with_values(**changes))
