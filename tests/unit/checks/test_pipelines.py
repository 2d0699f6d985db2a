"""A diffusers pipeline is a model: in a folder, in the cache and on the Hub."""

import os
import shutil

import pytest

from preflight.core.findings import Status
from preflight.core.plugins import Unavailable
from preflight.facts.model import Model
from preflight.facts.shape import Shape
from tests.support.storage import cache_model, problems, read, server, verdict, write_shard

WEIGHTS = {
    "unet": "diffusion_pytorch_model.safetensors",
    "vae": "diffusion_pytorch_model.fp16.safetensors",
    "text_encoder": "model.safetensors",
}
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def write_pipeline(folder):
    for part, name in WEIGHTS.items():
        (folder / part).mkdir(parents=True)
        (folder / part / "config.json").write_text("{}")
        write_shard(folder / part / name, {"weight": ("F16", [10, 100])})
    (folder / "scheduler").mkdir()
    (folder / "model_index.json").write_text("{}")
    return folder


def cache_pipeline(home):
    snapshot = cache_model(home / ".cache/huggingface/hub")[0].parent
    shutil.rmtree(snapshot)
    return write_pipeline(snapshot)


@pytest.mark.parametrize(("name", "shards"), [("pipe", 3), ("pipe/unet", 1)])
def test_a_folder(tmp_path, name, shards):
    write_pipeline(tmp_path / "pipe")
    finding = verdict("model-files", tmp_path, model=name)
    assert (finding.status, finding.data["shards"]) == (Status.PASS, shards)
    assert read(Model, tmp_path, model=name).parameters == 1000 * shards
    with pytest.raises(Unavailable, match="diffusers"):
        read(Shape, tmp_path, model=name)


def test_the_cache_with_and_without_the_index(tmp_path):
    snapshot = cache_pipeline(tmp_path)
    for _ in range(2):
        for check in ("model-files", "hub"):
            assert verdict(check, tmp_path, model="org/model", env=OFFLINE).status is Status.PASS
        (snapshot / "model_index.json").unlink(missing_ok=True)


def test_a_part_without_weights_is_unknown(tmp_path):
    (cache_pipeline(tmp_path) / "vae" / WEIGHTS["vae"]).unlink()
    for check in ("model-files", "hub"):
        assert verdict(check, tmp_path, model="org/model", env=OFFLINE).status is Status.UNKNOWN


def test_a_part_that_is_cut_short_is_a_warning(tmp_path):
    os.truncate(cache_pipeline(tmp_path) / "unet" / WEIGHTS["unet"], 500)
    finding = verdict("model-files", tmp_path, model="org/model")
    assert finding.status is Status.WARN and f"org/model unet/{WEIGHTS['unet']}" in finding.fix


def test_on_the_hub(tmp_path):
    files = ["model_index.json", "all-in-one.safetensors", "unet/diffusion_pytorch_model.bin"]
    files += [f"{part}/{name}" for part, name in WEIGHTS.items()]
    tree = [{"path": path, "size": 100} for path in files]
    with server({"/tree/main": (200, {}, tree[:2]), "?recursive=true": (200, {}, tree)}) as hub:
        finding = verdict("hub", tmp_path, model="org/model", env={"HF_ENDPOINT": hub.url})
    assert (finding.status, finding.data["needed"]) == (Status.PASS, 200)


def test_on_a_mirror_that_lists_no_files(tmp_path):
    with server({"/model_index.json": (200, {}, {})}) as mirror:
        assert problems(tmp_path, model="org/model", env={"HF_ENDPOINT": mirror.url}) == []
