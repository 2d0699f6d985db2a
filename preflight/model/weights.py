"""Counts a checkpoint's parameters, which are fewer or more than the numbers that it stores."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from preflight.facts.model import Format, Model
from preflight.facts.training import Dtype
from preflight.model.headers import Tensor

# In the order that from_pretrained tries them [transformers modeling_utils.py _get_resolved_checkpoint_files].
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
HEADER_DTYPES: dict[str, Dtype] = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}
BUFFERS = (
    ".attn.bias", ".attention.bias", ".masked_bias", ".causal_mask", "inv_freq", "position_ids",
    ".running_mean", ".running_var", ".num_batches_tracked",
)  # fmt: skip
# What bitsandbytes, GPTQ, AWQ, compressed-tensors, FP8 and MXFP4 store beside the weights.
SCALES = (
    "absmax", "quant_map", "__nf4", "__fp4", ".SCB", ".weight_format", ".qzeros", "scales", "g_idx", ".weight_scale",
    ".weight_scale_2", "_scale_inv", "_global_scale", ".input_scale", "_zero_point", ".weight_shape",
)  # fmt: skip
METHOD_BITS = {"fp8": 8, "fbgemm_fp8": 8, "eetq": 8, "mxfp4": 4, "awq": 4, "gptq": 4}


def format_of(file: str) -> Format:
    return "safetensors" if ".safetensors" in file else "bin"


def with_counts(model: Model, tensors: Mapping[str, Tensor] | None = None) -> Model:
    """Add what follows from a model's config and its tensors, or else the size of its files."""
    config = model.config
    bits = quantized_bits(config)
    dtype = model.stored_dtype or model.declared_dtype
    parameters = model.parameters
    if tensors:
        counts = _counts(tensors, config, bits)
        parameters = sum(counts.values())
        dtype = main_dtype(counts) or dtype
    elif model.shards and not parameters and not bits:
        parameters = sum(model.shards) // (2 if dtype in ("fp16", "bf16") else 4)
    return replace(model, parameters=parameters or None, exact=bool(tensors), stored_dtype=dtype, quantized_bits=bits)


def main_dtype(counts: Mapping[str, int]) -> Dtype | None:
    """The floating type that holds the most, from counts by safetensors' names."""
    floating = [name for name in HEADER_DTYPES if name in counts]
    if not floating:
        return None
    return HEADER_DTYPES[max(floating, key=lambda name: counts[name])]


def quantized_bits(config: Mapping[str, Any]) -> int | None:
    """The bits of a weight, if the checkpoint itself is quantised."""
    match config.get("quantization_config"):
        case {"load_in_4bit": True}:
            return 4
        case {"load_in_8bit": True}:
            return 8
        case {"bits": int(bits)} | {"w_bit": int(bits)} if bits > 0:
            return bits
        case {"config_groups": {"group_0": {"weights": {"num_bits": int(bits)}}}} if bits > 0:
            return bits
        case {"quant_method": str(method)}:
            return METHOD_BITS.get(method.lower())
    return None


def _counts(tensors: Mapping[str, Tensor], config: Mapping[str, Any], bits: int | None) -> Counter[str]:
    """Count the parameters by dtype, without buffers, scales and tied copies."""
    left_out: tuple[str, ...] = BUFFERS
    if bits:
        left_out += SCALES
    if "shared.weight" in tensors or "model.shared.weight" in tensors:
        left_out += ("coder.embed_tokens.weight",)
    if config.get("tie_word_embeddings") is True:
        left_out += ("lm_head.weight",)
    counts: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if name.endswith(left_out):
            continue
        # bitsandbytes may pack into a floating type, for FSDP's sake.
        is_packed = tensor.dtype in ("U8", "I32", "U32") or f"{name}.absmax" in tensors
        if bits and is_packed:
            counts["packed"] += tensor.size * 8 // bits
        else:
            counts[tensor.dtype] += tensor.elements
    return counts
