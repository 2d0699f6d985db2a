"""How the training packages in the job's Python fit together."""

from collections.abc import Mapping
from typing import NamedTuple

# Any of these gives flash attention. With `kernels`, transformers takes one from the Hub; torch-npu is Ascend's.
FLASH_PROVIDERS = ("flash-attn", "flash-attn-3", "flash-attn-4", "kernels", "torch-npu")


class Unmet(NamedTuple):
    """A requirement of one installed package on another."""

    owner: str
    name: str
    wanted: str  # as in ">=0.20,<0.21"
    installed: str | None
    enforced: bool  # the owner checks it at import, and refuses to load


class Requirements(NamedTuple):
    unmet: tuple[Unmet, ...] = ()
    present: frozenset[str] = frozenset()  # distributions, and the packages that flags may need which lie on the path
    cuda_builds: Mapping[str, tuple[int, int]] = {}  # of torchvision and torchaudio
    old_unwrap_model: bool = False  # accelerate's was read, and lacks the keyword that transformers passes
