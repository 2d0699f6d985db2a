import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.core.plugins import Unavailable
from preflight.facts.model import Model
from preflight.facts.training import Training
from preflight.memory.estimate import gpu_need, host_need
from preflight.model.shape import FAMILIES, NAMES, shape_of
from tests.support.workloads import CONFIGS, model_of, workload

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


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("llama-2-70b", 68976648192), ("mixtral-8x7b", 46702792704), ("gemma-2-2b", 2614341888), ("gpt2", 124439808)],
)
def test_published_counts(name, parameters):
    assert shape_of(model_of(name)).parameters == parameters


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


def test_another_architecture_keeps_the_count_of_its_headers():
    seen = shape({"model_type": "llava", "text_config": CONFIGS["llama-2-7b"]}, parameters=7_063_427_072)
    assert (seen.parameters, seen.counted, seen.modelled, seen.hidden) == (7_063_427_072, True, False, 4096)


def test_an_encoder_decoder_has_the_layers_of_both():
    config = {"d_model": 512, "num_layers": 6, "num_heads": 8, "vocab_size": 32128, "is_encoder_decoder": True}
    assert (shape(config).layers, shape(config).counted) == (12, False)


def test_a_config_without_sizes_names_what_it_lacks():
    with pytest.raises(Unavailable, match="hidden_size"):
        shape({"model_type": "llama"})


KEYS = sorted({*CONFIGS["mixtral-8x7b"], *CONFIGS["gemma-2-2b"], "text_config", *(each[0] for each in NAMES.values())})
VALUES = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3), st.just([1]), st.just({}))


@given(st.sampled_from(sorted(CONFIGS)), st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4), st.booleans())
def test_any_config_gives_an_estimate_or_a_reason(name, damage, counted):
    try:
        job = workload(model_of(name, damage, parameters=10**6 if counted else None), ranks=2, strategy="fsdp")
    except Unavailable as reason:
        assert "has no usable" in reason.reason
    else:
        assert all(0 < need.low <= need.expected <= need.high for need in (gpu_need(job).free, *host_need(job)))
