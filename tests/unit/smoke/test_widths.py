import copy
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from preflight.smoke.hook.miniature import widths

KEPT = {"num_hidden_layers": 80, "vocab_size": 128256, "max_position_embeddings": 131072, "num_local_experts": 8}


def config_of(**settings):
    return SimpleNamespace(model_type="any", to_diff_dict=None, **settings)


@given(st.integers(2, 16), st.integers(1, 8), st.sampled_from([64, 80, 96, 128, 256]), st.integers(64, 60_000))
def test_heads_still_divide_and_widening_undoes_it(groups, group_size, head_size, feed_forward):
    heads = groups * group_size
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups, "intermediate_size": feed_forward}
    config = config_of(hidden_size=heads * head_size, head_dim=head_size, **sizes, **KEPT)
    real = copy.deepcopy(config)
    widths.narrow(config)
    assert config.hidden_size == config.num_attention_heads * config.head_dim == widths.WIDTH
    assert config.num_attention_heads % config.num_key_value_heads == 0
    assert 0 < config.intermediate_size <= feed_forward
    assert vars(config).items() >= KEPT.items()
    widths.widen(config)
    assert config == real


def test_a_vision_tower_still_feeds_the_text_model():
    rope = {"mrope_section": [16, 24, 24]}
    text = config_of(hidden_size=3584, num_attention_heads=28, rope_scaling=rope)
    vision = config_of(hidden_size=1280, num_heads=16, out_hidden_size=3584, patch_size=14, image_size=448)
    widths.narrow(config_of(text_config=text, vision_config=vision))
    assert vision.out_hidden_size == text.hidden_size == widths.WIDTH
    assert (vision.patch_size, vision.image_size) == (14, 448)
    assert sum(text.rope_scaling["mrope_section"]) == widths.HEAD_SIZE // 2


def test_a_size_that_the_script_sets_is_taken_as_real():
    config = config_of(hidden_size=4096, num_attention_heads=32)
    widths.narrow(config)
    assert not widths.was_edited(config)
    config.hidden_size = 1024
    assert widths.was_edited(config)
    widths.widen(config)
    assert (config.hidden_size, config.num_attention_heads) == (1024, 32)
