"""The `model-files` check."""

import json
import os
import shutil
import zipfile

import pytest

from preflight.core.findings import Status
from preflight.facts.recipe import Recipe
from preflight.facts.training import Setting, Source
from tests.support.storage import (
    POINTER,
    cache_model,
    findings,
    problems,
    repository,
    script_of,
    server,
    verdict,
    write_model,
)

CACHE = ".cache/huggingface/hub"
LAST = "model-00002-of-00002.safetensors"


def judge(cwd, **job):
    return verdict("model-files", cwd, **{"model": "m"} | job)


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def test_a_whole_model_passes(tmp_path):
    write_model(tmp_path / "m")
    assert (judge(tmp_path).status, judge(tmp_path).data["shards"]) == (Status.PASS, 2)


@pytest.mark.parametrize(
    ("name", "harm", "says"),
    [
        (LAST, cut, "lacks"),
        (LAST, lambda path: os.truncate(path, 20), "cut short"),
        (LAST, lambda path: os.truncate(path, 9999), "too long"),
        (LAST, os.unlink, "missing"),
        (LAST, lambda path: path.unlink() or path.symlink_to("../blobs/gone"), "link to nothing"),
        (LAST, "", "empty"),
        (LAST, "\0" * 999, "zeros"),
        (LAST, POINTER, "lfs pull"),
        (LAST, "<!DOCTYPE html><title>Sign in</title>", "web page"),
        ("config.json", os.unlink, "does not exist"),
        ("config.json", '\ufeff{"model_type": "llama"}', "byte-order mark"),
        ("config.json", '{"model_type": "llama",}', "line 1"),
        ("config.json", "[]", "not a JSON object"),
        ("model.safetensors.index.json", POINTER, "lfs pull"),
        ("model.safetensors.index.json", f'{{"weight_map": {{"w": "{LAST}"}}}}', "metadata"),
        ("model.safetensors.index.json", os.unlink, "missing"),
        ("model.safetensors.index.json", '{"weight_map": {"w": 1}}', "weight_map"),
    ],
)
def test_damage_fails_only_where_the_job_surely_loads_it(tmp_path, name, harm, says):
    write_model(tmp_path / "m")
    path = tmp_path / "m" / name
    path.write_text(harm) if isinstance(harm, str) else harm(path)
    finding = judge(tmp_path)
    assert finding.status is Status.FAIL
    assert finding.summary.startswith(name) and says in finding.summary + finding.fix
    assert judge(tmp_path, guessed=["model"]).status is Status.WARN


def test_every_bad_shard_is_in_one_failure(tmp_path):
    for shard in write_model(tmp_path / "m", shards=6):
        shard.write_text(POINTER)
    assert problems(tmp_path, model="m", output_dir="out") == [("model-files", "fail")]
    assert len(judge(tmp_path).data["files"]) == 6


def test_files_that_are_not_loaded_may_be_pointers(tmp_path):
    write_model(tmp_path / "m")
    for name in ("pytorch_model.bin", "tf_model.h5", "tokenizer.model", "consolidated.safetensors"):
        (tmp_path / "m" / name).write_text(POINTER)
    assert judge(tmp_path).status is Status.PASS


def test_a_bin_without_its_end(tmp_path):
    write_model(tmp_path / "m")
    (tmp_path / "m/model.safetensors.index.json").unlink()
    with zipfile.ZipFile(tmp_path / "m/pytorch_model.bin", "w") as archive:
        archive.writestr("data/0", bytes(200_000))
    assert judge(tmp_path).status is Status.PASS
    cut(tmp_path / "m/pytorch_model.bin")
    assert judge(tmp_path).summary == "pytorch_model.bin is cut short at 97.7 KiB"


def test_a_running_download_warns(tmp_path):
    write_model(tmp_path / "m")
    (tmp_path / f"m/{LAST}.aria2").touch()
    assert judge(tmp_path).status is Status.WARN


def test_a_mistyped_path_names_the_folder_beside_it(tmp_path):
    write_model(tmp_path / "models/Llama-7B")
    finding = judge(tmp_path, model="./models/llama-7b")
    assert finding.status is Status.FAIL and finding.fix.endswith("models/Llama-7B")
    assert problems(tmp_path, model="./models/llama-7b", output_dir="out") == [("model-files", "fail")]


def test_a_model_that_only_describes_the_job_never_stops_it(tmp_path):
    own = {"values": {"model": Setting("/nfs/llama", Source("guess"))}}
    option = {"sources": {"model": Source("option", "--model")}, "script": own}
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text(json.dumps({"model_type": "llama"}))
    for name in ("m", "m/config.json", "7B", "/no/such/folder", "org/model"):
        assert problems(tmp_path, model=name, **option) == []


def test_a_model_that_the_script_hides_is_judged_but_never_fails(tmp_path):
    option = {"sources": {"model": Source("option", "--model")}}
    assert problems(tmp_path, model="/no/such/folder", **option) == [("model-files", "warn")]
    assert problems(tmp_path, model="org/model", env={"HF_HUB_OFFLINE": "1"}, **option) == [("hub", "warn")]


def test_a_script_that_changes_folder_may_find_its_files(tmp_path):
    job = {"model": "./m", "data_files": ("d.json",), "script": {"changes_folder": True}}
    assert [(each.status, each.summary) for each in findings("model-files", tmp_path, **job)] == [
        (Status.UNKNOWN, "./m is not found from here"),
        (Status.UNKNOWN, "d.json is not found from here"),
    ]
    absolute = job | {"model": "/no/such/m", "data_files": ("/no/such/d.json",)}
    assert [check for check, _ in problems(tmp_path, **absolute)] == ["model-files"] * 2


@pytest.mark.parametrize(
    ("harm", "code", "status"),
    [
        ("tokenizer.json", "AutoTokenizer.from_pretrained('m')", Status.FAIL),
        ("tokenizer.json", "AutoTokenizer.from_pretrained('other')", Status.PASS),
        ("tokenizer.json", "AutoTokenizer.from_pretrained('m', subfolder='tokenizer')", Status.PASS),
        ("tokenizer.json", "try:\n AutoTokenizer.from_pretrained('m')\nexcept OSError:\n pass", Status.PASS),
        (LAST, "AutoModel.from_pretrained('m', variant=None)", Status.FAIL),
        (LAST, "AutoModel.from_pretrained('m', use_safetensors=False)", Status.WARN),
        ("config.json", "AutoModel.from_pretrained('m', config=AutoConfig.from_pretrained('other'))", Status.WARN),
    ],
)
def test_what_the_script_is_seen_to_load(tmp_path, harm, code, status):
    write_model(tmp_path / "m")
    (tmp_path / "m" / harm).unlink()
    assert judge(tmp_path, given=script_of(tmp_path, code)).status is status


def test_a_tokenizer_of_bytes_needs_no_vocabulary(tmp_path):
    write_model(tmp_path / "m")
    (tmp_path / "m/tokenizer.json").unlink()
    (tmp_path / "m/tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    assert judge(tmp_path, given=script_of(tmp_path, "AutoTokenizer.from_pretrained('m')")).status is Status.PASS


def test_a_frameworks_own_file_of_weights(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text("{}")
    (tmp_path / "m/lit_model.pth").write_bytes(b"PK\3\4" + b"x" * 99 + b"PK\5\6")
    litgpt = {Recipe: Recipe(framework="litgpt", own_layout=True, weights_file="lit_model.pth")}
    assert judge(tmp_path, given=litgpt).status is Status.PASS
    assert judge(tmp_path).status is Status.FAIL


def test_a_tilde_that_the_shell_left(tmp_path):
    write_model(tmp_path / "m")
    finding = judge(tmp_path, model="~/m")
    assert finding.status is Status.WARN and str(tmp_path / "m") in finding.fix


def test_an_adapter_whose_base_is_gone(tmp_path):
    write_model(tmp_path / "m")[0].rename(tmp_path / "m/adapter_model.safetensors")
    (tmp_path / "m/config.json").unlink()
    (tmp_path / "m/adapter_config.json").write_text('{"base_model_name_or_path": "/other/machine/llama"}')
    finding = judge(tmp_path)
    assert finding.summary == "/other/machine/llama does not exist" and "base model" in finding.cause


def test_a_cached_shard_that_is_cut_is_downloaded_again(tmp_path):
    cut(cache_model(tmp_path / CACHE)[1])
    finding = judge(tmp_path, model="org/model", packages={"huggingface-hub": "0.26.2"})
    assert finding.status is Status.FAIL
    assert f"huggingface-cli download org/model {LAST} --cache-dir {tmp_path / CACHE} --force-download" in finding.fix


def test_an_unfinished_download_matters_only_without_the_hub(tmp_path):
    cache_model(tmp_path / CACHE)[1].unlink()
    job = {"model": "org/model", "output_dir": "out"}
    assert problems(tmp_path, env={"HF_HUB_OFFLINE": "1"}, **job) == [("model-files", "fail")]
    assert judge(tmp_path, **job).status is Status.WARN
    with server(repository()) as hub:
        assert problems(tmp_path, env={"HF_ENDPOINT": hub.url}, **job) == []


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("d.json", None, "does not exist"),
        ("d.jsonl", "", "is empty"),
        ("d.json", POINTER, "is a Git LFS pointer"),
        ("d.parquet", "PAR1 and no end", "is cut short"),
    ],
)
def test_bad_data(tmp_path, name, content, says):
    write_model(tmp_path / "m")
    if content is not None:
        (tmp_path / name).write_text(content)
    finding = judge(tmp_path, data_files=(name,))
    assert (finding.status, finding.summary) == (Status.FAIL, f"{name} {says}")
    assert judge(tmp_path, data_files=(name,), guessed=["data_files"]).status is Status.WARN
    assert judge(tmp_path, data_files=(name,), arguments={"test_file": name}).status is Status.WARN


def test_data_that_the_script_may_find(tmp_path):
    write_model(tmp_path / "m")
    os.mkfifo(tmp_path / "stream.jsonl")
    (tmp_path / "corpus").mkdir()
    shutil.copy(tmp_path / "m/config.json", tmp_path / "corpus/a.json")
    names = ("stream.jsonl", "a.json", "~/corpus/a.json")
    assert judge(tmp_path, data_files=names, arguments={"data_dir": "corpus"}).status is Status.PASS


def test_a_tilde_that_the_script_may_expand(tmp_path):
    write_model(tmp_path / "m")
    assert judge(tmp_path, model="~/m", guessed=["model"]).status is Status.PASS


def test_a_cache_of_other_files_is_no_unfinished_download(tmp_path):
    folder = cache_model(tmp_path / CACHE)[0].parent
    for path in folder.glob("model*"):
        path.unlink()
    (folder / "consolidated.00.pth").touch()
    assert problems(tmp_path, model="org/model", guessed=["model"], env={"HF_HUB_OFFLINE": "1"}) == []


def test_data_that_the_script_may_unpack_is_no_stop(tmp_path):
    write_model(tmp_path / "m")
    job = {"data_files": ("rows.jsonl",)}
    assert judge(tmp_path, **job).status is Status.FAIL
    assert judge(tmp_path, **job, given=script_of(tmp_path, "import tarfile")).status is Status.WARN
