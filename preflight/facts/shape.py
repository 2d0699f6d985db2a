"""The sizes of a model's tensors."""

from typing import Literal, NamedTuple

from preflight.facts.training import Training

Role = Literal["qkv", "attention_out", "up", "down", "router"]


class Linear(NamedTuple):
    """A linear map that every layer has."""

    name: str  # its path inside the layer, as in "self_attn.q_proj"
    role: Role
    inputs: int
    outputs: int
    bias: bool = False
    copies: int = 1  # one for each expert
    active: int = 1  # how many of the copies a token passes through

    @property
    def weights(self) -> int:
        return self.inputs * self.outputs * self.copies


class Shape(NamedTuple):
    """What a transformer's config says of its tensors."""

    parameters: int
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    linears: tuple[Linear, ...]
    normed: int  # how many values of a token pass through a layer's norms
    counted: bool = True  # `parameters` is the true count, not one guessed from a strange config
    modelled: bool = True  # the architecture is known; else the rest is that of a look-alike
    context: int | None = None
    tied: bool = False  # the output layer is the embedding
    gated: bool = True  # the MLP multiplies two projections
    activation: str = "silu"
    norm: Literal["rms", "rms_fp32", "layer"] = "rms"  # "rms_fp32" applies its weight before it casts back
    dropout: bool = False  # after attention and after the MLP
    attention_dropout: bool = False
    capped_attention: bool = False  # scores pass through tanh
    capped_logits: bool = False
    default_targets: tuple[str, ...] = ("q_proj", "v_proj")  # PEFT's, for LoRA

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def outside_layers(self) -> int:
        """The parameters of the embedding and the output layer, which are never quantised."""
        return min(self.embedding * (1 if self.tied else 2), self.parameters)

    @property
    def per_layer(self) -> int:
        return (self.parameters - self.outside_layers) // self.layers

    def adapted(self, targets: tuple[str, ...]) -> tuple[Linear, ...]:
        """The maps that get a LoRA adapter. PEFT matches the ends of names; names that we don't know count as all."""
        ends = tuple(f".{target}" for target in targets or self.default_targets)
        named = tuple(linear for linear in self.linears if f".{linear.name}".endswith(ends))
        return named or tuple(linear for linear in self.linears if linear.role != "router")

    def lora_parameters(self, rank: int, targets: tuple[str, ...] = ()) -> int:
        widths = sum((linear.inputs + linear.outputs) * linear.copies for linear in self.adapted(targets))
        parameters = rank * self.layers * widths
        for name in ("embed_tokens", "lm_head"):
            if name in targets:
                parameters += rank * (self.vocabulary + self.hidden)
        return parameters

    def trainable(self, training: Training) -> int:
        """The parameters that get gradients, and that a checkpoint holds."""
        if training.trained and training.trained.method == training.method:
            return training.trained.parameters
        if training.tuning == "full":
            return self.parameters
        return self.lora_parameters(training.lora_rank, training.lora_targets)
