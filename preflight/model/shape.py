"""From config.json to the sizes of a model's tensors, as transformers would build them."""

from collections.abc import Callable, Mapping
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.facts.model import Model
from preflight.facts.shape import Linear, Shape

Config = Mapping[str, Any]
LARGEST = 2**24  # no real width or depth comes near it

# The names that configs give to one size.
NAMES = {
    "hidden": ("hidden_size", "n_embd", "d_model", "n_embed", "dim"),
    "layers": ("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
    "heads": ("num_attention_heads", "n_head", "num_heads", "n_heads", "decoder_attention_heads"),
    "inner": ("intermediate_size", "n_inner", "ffn_dim", "d_ff", "ffn_hidden_size", "decoder_ffn_dim", "hidden_dim"),
    "context": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
}
# Where a config leaves a key out, the default of that family's config class.
DEFAULTS: dict[str, Config] = {
    "gemma": {"head_dim": 256, "tie_word_embeddings": True},
    "gemma2": {"head_dim": 256, "tie_word_embeddings": True, "final_logit_softcapping": 30},
    "gemma3_text": {"head_dim": 256, "tie_word_embeddings": True, "vocab_size": 262208, "num_key_value_heads": 4},
    "gpt2": {"tie_word_embeddings": True, "activation_function": "gelu_new", "attn_pdrop": 0.1, "resid_pdrop": 0.1},
    "gpt_neox": {"hidden_act": "gelu"},
    "mistral": {"num_key_value_heads": 8},
    "mixtral": {"num_key_value_heads": 8, "num_local_experts": 8},
    "opt": {"tie_word_embeddings": True, "activation_function": "relu", "dropout": 0.1},
    "qwen3": {"head_dim": 128},
    "smollm3": {"tie_word_embeddings": True},
}


def shape_of(model: Model) -> Shape:
    """Build a model's shape: exact for `FAMILIES`, and for any other a look-alike's with the true count."""
    if model.parts:
        raise Unavailable(f"{model.name} is a diffusers model, whose memory is not modelled")
    config = model.config
    family = str(config.get("model_type"))
    try:
        if family in FAMILIES:
            alike = FAMILIES[family]({**DEFAULTS.get(family, {}), **config})
            if alike.modelled:
                return alike
        else:
            alike = _look_alike(_language_part(config))
    except LookupError as missing:
        if not model.parameters:
            raise Unavailable(
                f"the config of {model.name} has no usable {missing.args[0]}", "pass --model with a size, such as 7B"
            ) from None
        alike = _typical(model.parameters)
    return alike._replace(
        parameters=model.parameters or alike.parameters, counted=bool(model.parameters), modelled=False
    )


def _language_part(config: Config) -> Config:
    """The config of a multimodal model's language model; any other config as it is."""
    for key in ("text_config", "llm_config", "language_config"):
        part = config.get(key)
        if isinstance(part, Mapping):
            return part
    return config


def _size(config: Config, name: str, default: int | None = None) -> int:
    """Read a size under any of its names. Raises LookupError where there is none, and no default."""
    keys = NAMES.get(name, (name,))
    for value in map(config.get, keys):
        if type(value) is int and 0 < value < LARGEST:
            return value
    if default is None:
        raise LookupError(keys[0])
    return default


def _base(config: Config) -> Shape:
    """What all families share. The maps and the count are yet to come."""
    hidden = _size(config, "hidden")
    heads = _size(config, "heads")
    activation = config.get("hidden_activation") or config.get("hidden_act") or config.get("activation_function")
    return Shape(
        parameters=0,
        linears=(),
        layers=_size(config, "layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=_size(config, "num_key_value_heads", heads),
        head_size=_size(config, "head_dim", max(hidden // heads, 1)),
        vocabulary=_size(config, "vocab_size"),
        context=_size(config, "context", 0) or None,
        tied=bool(config.get("tie_word_embeddings")),
        activation=str(activation or "silu"),
        normed=2 * hidden,
        dropout=bool(config.get("resid_pdrop") or config.get("dropout") or config.get("hidden_dropout")),
        attention_dropout=bool(config.get("attn_pdrop") or config.get("attention_dropout")),
        capped_attention=bool(config.get("attn_logit_softcapping")),
        capped_logits=bool(config.get("final_logit_softcapping")),
    )


def _with_linears(shape: Shape, *linears: Linear, norms: int, other: int = 0) -> Shape:
    """Add the maps and count the parameters.

    `norms` is the parameters of one layer's norms; `other`, those outside the layers and the two embeddings.
    """
    layer = norms
    for linear in linears:
        layer += linear.weights
        if linear.bias:
            layer += linear.outputs * linear.copies
    final_norm = shape.hidden * (2 if shape.norm == "layer" else 1)
    total = shape.layers * layer + shape.embedding * (1 if shape.tied else 2) + final_norm + other
    return shape._replace(linears=linears, parameters=total)


def _attention(shape: Shape, bias: bool, out_bias: bool, out: str = "o_proj") -> tuple[Linear, ...]:
    query = shape.heads * shape.head_size
    key = shape.kv_heads * shape.head_size
    return (
        Linear("self_attn.q_proj", "qkv", shape.hidden, query, bias),
        Linear("self_attn.k_proj", "qkv", shape.hidden, key, bias),
        Linear("self_attn.v_proj", "qkv", shape.hidden, key, bias),
        Linear(f"self_attn.{out}", "attention_out", query, shape.hidden, out_bias),
    )


def _gated_mlp(
    place: str, hidden: int, inner: int, bias: bool = False, copies: int = 1, active: int = 1
) -> tuple[Linear, ...]:
    return (
        Linear(f"{place}.gate_proj", "up", hidden, inner, bias, copies, active),
        Linear(f"{place}.up_proj", "up", hidden, inner, bias, copies, active),
        Linear(f"{place}.down_proj", "down", inner, hidden, bias, copies, active),
    )


def _mlp(config: Config, hidden: int) -> tuple[Linear, ...]:
    """A gated MLP, or a mixture of them."""
    experts = _size(config, "experts", 0)
    if not experts:
        return _gated_mlp("mlp", hidden, _size(config, "inner"), bool(config.get("mlp_bias")))
    inner = _size(config, "moe_intermediate_size", 0) or _size(config, "inner")
    routed = _gated_mlp("mlp.experts", hidden, inner, copies=experts, active=_size(config, "num_experts_per_tok", 2))
    maps = (Linear("mlp.gate", "router", hidden, experts), *routed)
    if shared := _size(config, "shared_expert_intermediate_size", 0):
        maps += (
            *_gated_mlp("mlp.shared_expert", hidden, shared),
            Linear("mlp.shared_expert_gate", "router", hidden, 1),
        )
    return maps


def _llama(config: Config) -> Shape:
    """Llama, and the families that differ from it only in biases, norms and experts."""
    shape = _base(config)
    family = str(config.get("model_type"))
    bias = bool(config.get("attention_bias"))
    attention = _attention(shape, bias=bias or family.startswith("qwen2"), out_bias=bias)

    norms_in_layer = 4 if family in ("gemma2", "gemma3_text") else 2
    norm_parameters = norms_in_layer * shape.hidden
    normed_values = norms_in_layer * shape.hidden
    # Some norm their queries and keys too: across all heads, or with one weight that the heads share.
    queries_and_keys = (shape.heads + shape.kv_heads) * shape.head_size
    if family == "olmo2":
        norm_parameters += queries_and_keys
        normed_values += queries_and_keys
    elif family in ("qwen3", "qwen3_moe", "gemma3_text"):
        norm_parameters += 2 * shape.head_size
        normed_values += queries_and_keys
    if family.startswith(("gemma", "olmo2")):
        shape = shape._replace(norm="rms_fp32")

    mixed_layers = bool(config.get("mlp_only_layers")) or config.get("decoder_sparse_step", 1) != 1
    shape = shape._replace(normed=normed_values, modelled=not mixed_layers)
    return _with_linears(shape, *attention, *_mlp(config, shape.hidden), norms=norm_parameters)


def _phi3(config: Config) -> Shape:
    shape = _base(config)
    inner = _size(config, "inner")
    hidden = shape.hidden
    query = shape.heads * shape.head_size
    return _with_linears(
        shape._replace(default_targets=("qkv_proj",)),
        Linear("self_attn.qkv_proj", "qkv", hidden, query + 2 * shape.kv_heads * shape.head_size),
        Linear("self_attn.o_proj", "attention_out", query, hidden),
        Linear("mlp.gate_up_proj", "up", hidden, 2 * inner),
        Linear("mlp.down_proj", "down", inner, hidden),
        norms=2 * hidden,
    )


def _classic(config: Config, qkv: str, out: str, up: str, down: str, *, rotary: bool) -> Shape:
    """LayerNorm, one map for queries, keys and values, and an MLP with no gate."""
    shape = _base(config)._replace(norm="layer", gated=False, default_targets=(qkv.split(".")[-1],))
    hidden = shape.hidden
    inner = _size(config, "inner", 4 * shape.hidden)
    return _with_linears(
        shape,
        Linear(qkv, "qkv", hidden, 3 * hidden, True),
        Linear(out, "attention_out", hidden, hidden, True),
        Linear(up, "up", hidden, inner, True),
        Linear(down, "down", inner, hidden, True),
        norms=4 * hidden,
        other=0 if rotary else hidden * (shape.context or 1024),
    )


def _gpt2(config: Config) -> Shape:
    return _classic(config, "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj", rotary=False)


def _gpt_neox(config: Config) -> Shape:
    names = "attention.query_key_value", "attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
    return _classic(config, *names, rotary=True)


def _opt(config: Config) -> Shape:
    shape = _base(config)._replace(norm="layer", gated=False)
    hidden = shape.hidden
    inner = _size(config, "inner")
    maps = Linear("fc1", "up", hidden, inner, True), Linear("fc2", "down", inner, hidden, True)
    positions = hidden * ((shape.context or 2048) + 2)
    shape = _with_linears(shape, *_attention(shape, True, True, "out_proj"), *maps, norms=4 * hidden, other=positions)
    plain = _size(config, "word_embed_proj_dim", hidden) == hidden  # opt-350m has a narrower embedding
    return shape._replace(modelled=plain)


def _look_alike(config: Config) -> Shape:
    """A Llama of the same widths. An encoder's layers count beside the decoder's."""
    layers = _size(config, "layers", 0) or _size(config, "decoder_layers")
    if config.get("is_encoder_decoder"):
        layers += _size(config, "num_decoder_layers", _size(config, "encoder_layers", layers))
    inner = _size(config, "inner", 8 * _size(config, "hidden") // 3)
    return _llama({**config, "num_hidden_layers": layers, "intermediate_size": inner})


def _typical(parameters: int) -> Shape:
    """Llama's proportions for a size: 12 x layers x hidden^2 parameters, with as many layers as heads of 128."""
    heads = max(round((parameters / 12 / 128**2) ** (1 / 3)), 1)
    widths = {"hidden_size": 128 * heads, "num_attention_heads": heads, "num_hidden_layers": heads}
    return _look_alike({**widths, "vocab_size": min(max(parameters // (1024 * heads), 1), 128_000)})


LLAMAS = (
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "olmo2",
    "smollm3",
)
FAMILIES: dict[str, Callable[[Config], Shape]] = {
    **dict.fromkeys(LLAMAS, _llama),
    "phi3": _phi3,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "opt": _opt,
}
