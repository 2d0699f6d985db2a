"""Reading a model's folder, and counting its parameters."""

import os

import pytest

from preflight.facts.model import Model, ModelFiles
from tests.support.storage import CONFIG, read, write_model, write_shard


def test_damaged_weights_leave_the_config_and_no_wrong_count(tmp_path):
    write_model(tmp_path / "m")[0].unlink()
    model = read(Model, tmp_path, model="m")
    assert (model.config, model.parameters, model.shards) == (CONFIG, None, ())


def test_300_shards(tmp_path):
    write_model(tmp_path / "m", shards=300)
    model = read(Model, tmp_path, model="m")
    assert (model.parameters, len(model.shards), model.exact) == (300_000, 300, True)


# Each stores one map of 64 x 64 weights.
STORED = {
    "nf4": ({"load_in_4bit": True}, 4, {
        "w.weight": ("U8", [2048, 1]), "w.weight.absmax": ("U8", [64]), "w.weight.nested_absmax": ("F32", [1]),
        "w.weight.quant_map": ("F32", [16]), "w.weight.quant_state.bitsandbytes__nf4": ("U8", [170]),
    }),
    "nf4 for FSDP": ({"load_in_4bit": True}, 4, {"w.weight": ("BF16", [1024, 1]), "w.weight.absmax": ("F32", [64])}),
    "int8": ({"load_in_8bit": True}, 8, {"w.weight": ("I8", [64, 64]), "w.SCB": ("F32", [64])}),
    "gptq": ({"quant_method": "gptq", "bits": 4}, 4, {
        "w.qweight": ("I32", [8, 64]), "w.qzeros": ("I32", [1, 8]), "w.scales": ("F16", [1, 64]),
        "w.g_idx": ("I32", [64]),
    }),
    "fp8": ({"quant_method": "fp8"}, 8, {"w.weight": ("F8_E4M3", [64, 64]), "w.weight_scale_inv": ("F32", [1, 1])}),
    "mxfp4": ({"quant_method": "mxfp4"}, 4, {"w_blocks": ("U8", [64, 2, 16]), "w_scales": ("U8", [64, 2])}),
    "buffers": (None, None, {"w": ("F32", [64, 64]), "h.0.attn.bias": ("F32", [9, 9]), "r.inv_freq": ("F32", [8])}),
    "tied twice": (None, None, {"embed_tokens.weight": ("F32", [64, 64]), "lm_head.weight": ("F32", [64, 64])}),
}  # fmt: skip


@pytest.mark.parametrize("kind", STORED)
def test_stored_numbers_become_parameters(tmp_path, kind):
    quantization, bits, tensors = STORED[kind]
    write_model(tmp_path / "m", quantization_config=quantization, tie_word_embeddings=True)
    write_shard(tmp_path / "m/model.safetensors", tensors)
    model = read(Model, tmp_path, model="m")
    assert (model.parameters, model.quantized_bits) == (4096, bits)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors"])
def test_a_fifo_is_never_opened(tmp_path, name):
    write_model(tmp_path / "m")
    (tmp_path / "m" / name).unlink()
    os.mkfifo(tmp_path / "m" / name)
    files = read(ModelFiles, tmp_path, model="m")
    assert "not a regular file" in f"{files.damage} {files.unread}"


def test_a_missing_file_that_the_config_names_is_reported(tmp_path):
    write_model(tmp_path / "m", transformers_weights="other.safetensors")
    files = read(ModelFiles, tmp_path, model="m")
    assert [(each.kind, each.path.name) for each in files.damage] == [("missing", "other.safetensors")]
