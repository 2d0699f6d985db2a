"""From a config to the sizes of a model's tensors."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.core.plugins import Unavailable
from preflight.facts.model import Model
from preflight.memory.estimate import gpu_need, host_need
from preflight.model.shape import NAMES, shape_of
from tests.support.workloads import CONFIGS, model_of, workload


def shape(config, **fields):
    return shape_of(Model(name="m", origin="config", config=config, **fields))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("llama-2-70b", 68976648192), ("mixtral-8x7b", 46702792704), ("gemma-2-2b", 2614341888), ("gpt2", 124439808)],
)
def test_published_counts(name, parameters):
    assert shape_of(model_of(name)).parameters == parameters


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
