"""Models that real libraries wrote, and what reading one imports."""

import json
import os
import subprocess
import sys

import pytest

from preflight.facts.model import Model, ModelFiles
from tests.support.running import ROOT
from tests.support.storage import CONFIG, cache_model, read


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


def test_a_cached_model_loads_no_network_library(tmp_path):
    cache_model(tmp_path / ".cache/huggingface/hub")
    program = (
        "import sys, pathlib; from tests.support import storage\n"
        f"print(storage.problems(pathlib.Path({str(tmp_path)!r}), model='org/model', output_dir='out'))\n"
        "print({'huggingface_hub', 'preflight.system.web'} & sys.modules.keys())"
    )
    root = str(ROOT)
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=root) == "[]\nset()\n"
