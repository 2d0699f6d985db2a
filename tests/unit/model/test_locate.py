"""Finding a model by its name."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.plugins import Unavailable
from preflight.facts.model import Model, ModelFiles
from preflight.model.settings import is_hub_id
from tests.support.storage import COMMIT, CONFIG, cache_model, read, write_model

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


def test_an_adapter_that_names_itself_ends(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/adapter_config.json").write_text('{"base_model_name_or_path": "a"}')
    assert read(ModelFiles, tmp_path, model="a").damage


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
