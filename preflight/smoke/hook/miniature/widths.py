"""Makes a transformers config narrow, and wide again.

One rule serves every architecture. A setting's name says whether it is a width, a number of heads or a head's size. The
model's own width becomes two heads of 16, and each other setting keeps its proportion to the main one of its kind. All
else stays: depth, experts, vocabulary, positions, and the sizes of the input.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

HEADS = 2
HEAD_SIZE = 16  # flash attention takes it
WIDTH = HEADS * HEAD_SIZE

# An attribute of a narrow config, which is copied and saved with it: {setting: [real value, narrow value]}.
CHANGES = "_preflight_narrowed"

# The settings of single layers, which transformers 5 keeps in a record of its own.
PER_LAYER = "per_layer_config"

MAIN_WIDTH = ("hidden_size", "d_model", "n_embd", "n_embed", "dim", "emb_dim", "embed_dim", "model_dim", "hidden_dim")
MAIN_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
MAIN_HEAD_SIZE = ("head_dim", "d_kv", "d_head", "kv_channels")
DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth", "encoder_layers", "decoder_layers")
EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
FEED_FORWARD = ("moe_intermediate_size", "intermediate_size", "ffn_dim", "d_ff", "ffn_hidden_size", "n_inner")

IS_HEADS = re.compile(r"heads(_per_layer)?$|^n_head(_kv)?$|query_groups?(_num)?$")
IS_HEAD_SIZE = re.compile(r"head_?(dim|size)$|(d|dim)_head$|^d_kv$|^kv_channels$|^rotary_dim$")
IS_STATE_GROUPS = re.compile(r"^(mamba_)?n_?groups$")
IS_WIDTH = re.compile(
    r"(hidden|intermediate|embedding|state|feed_forward|output|bottleneck)_size|(^|_)(dim|width|rank)$|_lowrank$"
    r"|(^|_)d_(model|ff|inner|ssm|state|embed)$|^(n_embd|n_embed|n_inner|dff|dim_ff|output_channels)$"
)
IS_SIZE_OF_INPUT = re.compile(r"^max_|(^|_)pos(ition)?_|patch_dim|image_width|^(feature_projection_)?input_dim$")


class MiniatureShape(NamedTuple):
    """The real sizes that the others of one config are in proportion to."""

    width: int = 0
    heads: int = 0
    head_size: int = 0


def is_narrow(config: Any) -> bool:
    """Whether we have narrowed this config, or a part of it."""
    return any(CHANGES in vars(part) for part in parts(config))


def parts(config: Any) -> Iterator[Any]:
    """A config, and those within it, such as a vision tower's."""
    yield config
    for value in vars(config).values():
        if hasattr(value, "to_diff_dict") and hasattr(value, "model_type"):
            yield from parts(value)


def estimate_parameters(config: Any) -> int:
    """Roughly how many parameters a config asks for. It is 0 for a model without a width, such as a ResNet."""
    total = 0
    for part in parts(config):
        settings = _settings(part)
        width = _first(settings, MAIN_WIDTH)
        feed_forward = _first(settings, FEED_FORWARD) or 4 * width
        layer = 4 * width * width + 3 * width * feed_forward * max(1, _first(settings, EXPERTS))
        total += width * _first(settings, ("vocab_size",)) + layer * max(1, _first(settings, DEPTH))
    return total


def narrow(config: Any) -> None:
    """Change a config's widths in place, and note the real ones in it."""
    shapes = [(part, _shape(_settings(part), MiniatureShape())) for part in parts(config)]
    widest = max(shape for _, shape in shapes)
    main_widths = {shape.width for _, shape in shapes}
    if widest.width <= WIDTH:
        return
    for part, shape in shapes:
        real = _settings(part)
        narrowed = _narrow_settings(real, shape if shape.width else widest, main_widths)
        changes = {}
        for name, value in narrowed.items():
            if value is not real[name] and value != real[name]:
                changes[name] = [real[name], value]
                _set(part, name, value)
        vars(part)[CHANGES] = changes


def widen(config: Any) -> None:
    """Undo `narrow` in place. A value that the script has set since then stays."""
    for part in parts(config):
        for name, (real, narrowed) in vars(part).pop(CHANGES, {}).items():
            if _is_untouched(part, name, narrowed):
                _set(part, name, real)


def was_edited(config: Any) -> bool:
    """Whether the script has set a size of its own over a narrow one."""
    return not all(
        _is_untouched(part, name, narrowed)
        for part in parts(config)
        for name, (_, narrowed) in vars(part).get(CHANGES, {}).items()
    )


def _settings(config: Any) -> dict[str, Any]:
    settings = {name: value for name, value in vars(config).items() if name != CHANGES}
    if "_heterogeneity_spec" in settings:
        layers = settings["_heterogeneity_spec"].per_layer_overrides
        settings[PER_LAYER] = {str(index): layer for index, layer in layers.items()}
    return settings


def _set(config: Any, name: str, value: Any) -> None:
    value = copy.deepcopy(value)
    if name == PER_LAYER and "_heterogeneity_spec" in vars(config):
        config._heterogeneity_spec.per_layer_overrides = {int(index): layer for index, layer in value.items()}
    else:
        vars(config)[name] = value


def _is_untouched(config: Any, name: str, narrowed: Any) -> bool:
    return name == PER_LAYER or bool(vars(config).get(name) == narrowed)


def _first(settings: dict[str, Any], names: tuple[str, ...]) -> int:
    """The first of these settings that is a positive whole number, or 0."""
    for name in names:
        value = settings.get(name)
        if type(value) is int and value > 0:
            return value
    return 0


def _shape(settings: dict[str, Any], outer: MiniatureShape) -> MiniatureShape:
    width = _first(settings, MAIN_WIDTH) or outer.width
    heads = _first(settings, MAIN_HEADS) or outer.heads or HEADS
    head_size = _first(settings, MAIN_HEAD_SIZE) or outer.head_size or width // heads
    return MiniatureShape(width, heads, max(1, head_size))


def _narrow_settings(real: dict[str, Any], shape: MiniatureShape, main_widths: set[int]) -> dict[str, Any]:
    narrowed = {name: _narrow_value(str(name), value, shape, main_widths) for name, value in real.items()}
    _keep_sum_of_head_parts(narrowed)
    _keep_state_space_heads(real, narrowed)
    return narrowed


def _narrow_value(name: str, value: Any, shape: MiniatureShape, main_widths: set[int]) -> Any:
    if isinstance(value, dict):
        if name in ("quantization_config", "id2label", "label2id", "task_specific_params"):
            return value
        return _narrow_settings(value, shape, main_widths)
    if isinstance(value, (list, tuple)):
        if name.endswith("rope_section"):
            return _narrow_sections(value, shape)
        if name in ("short_factor", "long_factor"):  # one for each rotary frequency
            return value[: len(value) * HEAD_SIZE // shape.head_size]
        items = [_narrow_value(name, item, shape, main_widths) for item in value]
        return value if items == list(value) else items
    if type(value) is not int or value <= 0 or IS_SIZE_OF_INPUT.search(name):
        return value
    if IS_HEADS.search(name):
        return min(value, _power_of_two(value * HEADS / shape.heads, 1, 2 * HEADS))
    if IS_HEAD_SIZE.search(name):
        return _power_of_two(value * HEAD_SIZE / shape.head_size, HEAD_SIZE // 4, 2 * HEAD_SIZE)
    if IS_STATE_GROUPS.search(name):
        return 1
    if not IS_WIDTH.search(name):
        return value
    if name.endswith("per_layer_input"):  # each layer has a table of it for the whole vocabulary
        return 2
    if value in main_widths and value % shape.width:  # where one part hands its output to another
        return WIDTH
    if value in main_widths and re.search("out|proj|text|vision", name):
        return WIDTH
    return min(value, HEAD_SIZE * math.ceil(value * HEADS / shape.width))


def _power_of_two(value: float, least: int, most: int) -> int:
    """The nearest power of two within bounds. Of any two such numbers, one divides the other."""
    return int(min(max(2 ** round(math.log2(value)), least), most))


def _narrow_sections(sections: Any, shape: MiniatureShape) -> list[int]:
    """Share a narrow head's rotary frequencies among time, height and width."""
    total = sum(sections) * HEAD_SIZE // shape.head_size
    rest = [size * HEAD_SIZE // shape.head_size for size in sections[1:]]
    return [total - sum(rest), *rest]


def _keep_sum_of_head_parts(narrowed: dict[str, Any]) -> None:
    """In latent attention, a head is a rotary part and a plain one."""
    rotary, plain = _first(narrowed, ("qk_rope_head_dim",)), _first(narrowed, ("qk_nope_head_dim",))
    if rotary and plain and "qk_head_dim" in narrowed:
        narrowed["qk_head_dim"] = rotary + plain


def _keep_state_space_heads(real: dict[str, Any], narrowed: dict[str, Any]) -> None:
    """The heads of a state-space layer fill its inner width, not the model's."""
    expansion = _first(real, ("mamba_expand", "expand"))
    if not expansion:
        return
    inner = _first(narrowed, ("mamba_d_ssm",)) or expansion * WIDTH
    for heads, size in (
        ("mamba_n_heads", "mamba_d_head"),
        ("mamba_num_heads", "mamba_head_dim"),
        ("n_mamba_heads", "mamba_headdim"),
        ("num_heads", "head_dim"),
    ):
        if _first(real, (heads,)) and _first(real, (size,)):
            narrowed[size] = HEAD_SIZE
            narrowed[heads] = inner // HEAD_SIZE
