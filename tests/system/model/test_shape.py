"""Shapes agree with the models that transformers builds."""

import pytest

from preflight.facts.model import Model
from preflight.facts.training import Training
from preflight.model.shape import FAMILIES, shape_of
from tests.support.workloads import CONFIGS

SMALL = {"hidden_size": 96, "num_attention_heads": 6, "num_hidden_layers": 4, "vocab_size": 500, "pad_token_id": 0}
EXTRAS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 200},
    "opt": {"ffn_dim": 200},
    "mixtral": {"num_local_experts": 3},
    "qwen2_moe": {"num_experts": 5, "moe_intermediate_size": 40, "shared_expert_intermediate_size": 56},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 40, "head_dim": 32},
}


def built(config):
    import torch
    import transformers

    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))


def shape(config, **fields):
    return shape_of(Model(name="m", origin="config", config=config, **fields))


@pytest.mark.parametrize("family", FAMILIES)
def test_counts_what_transformers_builds(family):
    llama = {} if family in ("gpt2", "gpt_neox", "opt") else {"intermediate_size": 200, "num_key_value_heads": 2}
    config = {"model_type": family, **SMALL, **llama, **EXTRAS.get(family, {})}
    assert shape(config).parameters == built(config).num_parameters()


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "targets"),
    [("mistral-7b", ()), ("qwen3-8b", ("all-linear",)), ("gpt2", ()), ("gpt2", ("c_proj",)), ("opt-6.7b", ("fc1",))],
)
def test_counts_what_peft_trains(name, targets):
    import peft

    config = CONFIGS[name] | {"num_hidden_layers": 2}
    wanted = "all-linear" if targets == ("all-linear",) else list(targets) or None
    adapted = peft.get_peft_model(built(config), peft.LoraConfig(r=16, target_modules=wanted))
    training = Training(tuning="lora", lora_rank=16, lora_targets=targets)
    assert shape(config).trainable(training) == adapted.get_nb_trainable_parameters()[0]
