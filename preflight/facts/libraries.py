"""What the installed libraries' own files say of this job."""

from typing import NamedTuple


class TransformersCode(NamedTuple):
    """Each field stays empty where the file that would tell is not there."""

    unknown_type: str | None = None  # the model's type, if the Auto classes don't know it
    absent_layers: tuple[str, ...] = ()  # of the classes that FSDP is to wrap, those that the model's code lacks
    layers: tuple[str, ...] = ()  # those that it has
    reentrant: bool = False  # the job checkpoints an adapter's model, and reentrant is the default


class FlashAttentionBuild(NamedTuple):
    """flash-attn's compiled library, against the torch beside it."""

    unresolved: tuple[str, ...] = ()  # the symbols of torch's c10 that it needs and that torch lacks
