"""Finding a model, and counting its parameters."""

import json
import os
import struct
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.plugins import Unavailable
from preflight.facts.model import Model, ModelFiles
from preflight.model.headers import Damaged, parse_header, read_shard
from preflight.model.settings import is_hub_id
from tests.support.running import ROOT
from tests.support.storage import COMMIT, CONFIG, WIDTHS, cache_model, read, write_model, write_shard

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@pytest.mark.parametrize(("size", "count"), [("7B", 7 * 10**9), ("350M", 350 * 10**6), ("1.5b", 15 * 10**8)])
def test_a_size(tmp_path, size, count):
    assert read(Model, tmp_path, model=size) == Model(name=size, origin="size", parameters=count)


def test_a_folder_wins_over_a_size(tmp_path):
    write_model(tmp_path / "7B")
    assert read(Model, tmp_path, model="7B").parameters == 2000


def test_no_model_names_the_flag(tmp_path):
    with pytest.raises(Unavailable) as refusal:
        read(Model, tmp_path)
    assert refusal.value.fix == "pass --model"


def test_a_config_file(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(CONFIG, indent=1), newline="\r\n")
    model = read(Model, tmp_path, model="c.json")
    assert (model.origin, model.config, model.stored_dtype, model.parameters) == ("config", CONFIG, "bf16", None)


def test_damaged_weights_leave_the_config_and_no_wrong_count(tmp_path):
    write_model(tmp_path / "m")[0].unlink()
    model = read(Model, tmp_path, model="m")
    assert (model.config, model.parameters, model.shards) == (CONFIG, None, ())


def test_300_shards(tmp_path):
    write_model(tmp_path / "m", shards=300)
    model = read(Model, tmp_path, model="m")
    assert (model.parameters, len(model.shards), model.exact) == (300_000, 300, True)


@pytest.mark.parametrize("family", ["llama", "tied", "gpt2", "t5"])
def test_counts_are_those_of_transformers(tmp_path, family):
    import torch
    import transformers

    configs = {
        "llama": CONFIG,
        "tied": CONFIG | {"tie_word_embeddings": True},
        "gpt2": {"model_type": "gpt2", "n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 64},
        "t5": {"model_type": "t5", "d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "vocab_size": 64},
    }
    auto = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    real = auto.from_config(transformers.AutoConfig.for_model(**configs[family])).to(torch.float16)
    real.save_pretrained(tmp_path / "m", max_shard_size="4KB")
    files = read(ModelFiles, tmp_path, model="m")
    assert (files.model.parameters, files.model.stored_dtype, files.damage) == (real.num_parameters(), "fp16", ())
    assert len(files.model.shards) > 1


def test_a_real_adapter_gives_its_base_model(tmp_path):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIG))
    base.save_pretrained(tmp_path / "base")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    peft.get_peft_model(loaded, peft.LoraConfig()).save_pretrained(tmp_path / "adapter")
    files = read(ModelFiles, tmp_path, model="adapter")
    assert (files.model.name, files.model.parameters, files.damage) == ("adapter", base.num_parameters(), ())


def test_an_adapter_that_names_itself_ends(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/adapter_config.json").write_text('{"base_model_name_or_path": "a"}')
    assert read(ModelFiles, tmp_path, model="a").damage


@pytest.mark.parametrize("zipped", [True, False])
def test_a_bin_is_sized_and_never_unpickled(tmp_path, zipped):
    import torch

    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text(json.dumps(CONFIG))
    state = {"w": torch.zeros(10**6, dtype=torch.bfloat16), "bomb": Bomb()}
    torch.save(state, tmp_path / "m/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    model = read(Model, tmp_path, model="m")
    assert (model.format, model.exact, model.parameters) == ("bin", False, pytest.approx(10**6, rel=0.01))
    assert not (tmp_path / "unpickled").exists()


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


@pytest.mark.parametrize(
    ("cache", "job"),
    [
        (".cache/huggingface/hub", {}),
        ("x/huggingface/hub", {"env": {"XDG_CACHE_HOME": "~/x"}}),
        ("x/hub", {"env": {"HF_HOME": "$BIG", "BIG": "x", "XDG_CACHE_HOME": "y"}}),
        ("x", {"env": {"HUGGINGFACE_HUB_CACHE": "x", "HF_HOME": "y"}}),
        ("x", {"env": {"HF_HUB_CACHE": "x", "HUGGINGFACE_HUB_CACHE": "y"}}),
        ("x", {"env": {"TRANSFORMERS_CACHE": "x", "HF_HUB_CACHE": "y"}}),
        ("y", {"env": {"TRANSFORMERS_CACHE": "x", "HF_HUB_CACHE": "y"}, "packages": {"transformers": "5.0.0"}}),
        ("y/hub", {"env": {"HF_HUB_CACHE": "x", "HF_HOME": "y"}, "packages": {"transformers": "4.35.2"}}),
        ("x", {"model_cache_dir": "x", "env": {"HF_HUB_CACHE": "y"}}),
        ("x/hub", {"script": {"environment": {"HF_HOME": "x"}}}),
    ],
)
def test_the_cache_that_the_job_uses(tmp_path, cache, job):
    cache_model(tmp_path / cache)
    files = read(ModelFiles, tmp_path, model="org/model", **job)
    assert (files.cache, files.download, files.model.origin) == (tmp_path / cache, False, "cache")


@pytest.mark.parametrize("revision", [None, "main", "refs/pr/1", COMMIT, COMMIT[:7], "v2"])
def test_revisions_are_found_as_huggingface_hub_finds_them(tmp_path, revision):
    from huggingface_hub import try_to_load_from_cache

    cache_model(tmp_path / "c", ref="refs/pr/1")
    real = try_to_load_from_cache("org/model", "config.json", tmp_path / "c", revision)
    files = read(ModelFiles, tmp_path, model="org/model", model_revision=revision, model_cache_dir="c")
    assert files.download == (real is None)


def test_swift_looks_in_modelscope(tmp_path):
    job = {"model": "org/model", "model_hub": "ModelScope"}
    assert not read(ModelFiles, tmp_path, **job).download
    write_model(tmp_path / ".cache/modelscope/hub/models/org/model")
    assert read(Model, tmp_path, **job).parameters == 2000


def test_a_cached_model_loads_no_network_library(tmp_path):
    cache_model(tmp_path / ".cache/huggingface/hub")
    program = (
        "import sys, pathlib; from tests import storage\n"
        f"print(storage.problems(pathlib.Path({str(tmp_path)!r}), model='org/model', output_dir='out'))\n"
        "print({'huggingface_hub', 'preflight.system.web'} & sys.modules.keys())"
    )
    root = str(ROOT)
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=root) == "[]\nset()\n"


@seeded
@given(st.text("a1_-./é", max_size=7) | st.just("a/b.git"))
def test_hub_ids_are_those_of_huggingface_hub(name):
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError:
        assert not is_hub_id(name)
    else:
        assert is_hub_id(name)


@pytest.mark.parametrize(("claim", "refusal"), [(100 * 10**9, Damaged), (90 * 10**6, Unavailable)])
def test_a_huge_header_is_not_read(tmp_path, claim, refusal):
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", claim))
    os.truncate(path, 10**8)
    with pytest.raises(refusal):
        read_shard(path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors"])
def test_a_fifo_is_never_opened(tmp_path, name):
    write_model(tmp_path / "m")
    (tmp_path / "m" / name).unlink()
    os.mkfifo(tmp_path / "m" / name)
    files = read(ModelFiles, tmp_path, model="m")
    assert "not a regular file" in f"{files.damage} {files.unread}"


TENSORS = st.dictionaries(
    st.text(min_size=1, max_size=5),
    st.tuples(st.sampled_from(sorted(WIDTHS)), st.lists(st.integers(0, 5), max_size=3)),
    max_size=4,
)
JSON = st.recursive(
    st.none() | st.integers(-1, 9) | st.floats() | st.sampled_from(["F32", ""]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), inner)
    ),
    max_leaves=8,
)


@seeded
@given(TENSORS, st.integers(-60, 8), st.none() | st.tuples(st.integers(0, 200), st.integers(0, 255)))
def test_only_what_safetensors_refuses_is_damaged(tmp_path_factory, tensors, growth, flip):
    from safetensors import SafetensorError, safe_open

    path = write_shard(tmp_path_factory.getbasetemp() / "fuzzed.safetensors", tensors)
    data = bytearray(path.read_bytes())
    if flip:
        data[flip[0] % len(data)] = flip[1]
    path.write_bytes(data if flip else (data + bytes(8))[: max(len(data) + growth, 0)])
    try:
        with safe_open(path, "numpy") as real:
            names = set(real.keys())
    except (SafetensorError, OSError):
        names = None
    try:
        assert set(read_shard(path)[1]) == names or (flip and names is None)
    except Damaged:
        assert names is None


@seeded
@given(JSON.map(lambda entry: json.dumps({"w": entry}).encode()) | st.binary(max_size=30) | st.just(b"[" * 10**5))
def test_a_header_is_parsed_or_refused(text):
    try:
        tensors = parse_header(text)
    except ValueError:
        return
    assert all(0 <= tensor.elements <= 8 * tensor.size for tensor in tensors.values())
