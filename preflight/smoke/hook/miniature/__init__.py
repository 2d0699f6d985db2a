"""Gives the job a miniature in place of a large transformers model: the same but narrow, with random weights."""

from __future__ import annotations

from ..patching import after_import
from . import checkpoints, loading, parameters


def install() -> None:
    after_import("transformers.configuration_utils", loading.patch_configs)
    after_import("transformers.modeling_utils", loading.patch_models)
    checkpoints.install()
    parameters.install()
