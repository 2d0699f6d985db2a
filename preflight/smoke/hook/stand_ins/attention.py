"""Plain attention for scripts and remote code that call the package `flash_attn` themselves."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from ..patching import wrap
from .common import stand_in_for


def patch(module: Any) -> None:
    for lengths in ("", "varlen_"):
        for packing in ("", "kvpacked_", "qkvpacked_"):
            wrap(module, f"flash_attn_{lengths}{packing}func", _attend)


def _attend(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Give an output of the right shape, with gradients. Windows and the bounds of packed rows are ignored."""
    stand_in_for("flash attention")
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if "qkv" in given:
        query, key, value = given["qkv"].unbind(-3)
    elif "kv" in given:
        query, (key, value) = given["q"], given["kv"].unbind(-3)
    else:
        query, key, value = given["q"], given["k"], given["v"]
    groups = query.shape[-2] // key.shape[-2]
    output = sys.modules["torch"].nn.functional.scaled_dot_product_attention(
        query.transpose(-2, -3),
        key.repeat_interleave(groups, -2).transpose(-2, -3),
        value.repeat_interleave(groups, -2).transpose(-2, -3),
        is_causal=bool(given.get("causal")),
    )
    return output.transpose(-2, -3).contiguous()
