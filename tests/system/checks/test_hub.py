"""The `hub` check, against servers on loopback."""

import json
import os
import shutil
import socket
import ssl
import subprocess
import threading

import pytest

from preflight.cluster.codec import decode, encode
from preflight.core.edits import TrainerArgument, Variable
from preflight.core.findings import Status
from preflight.facts.job import Program
from preflight.facts.model import HubAnswer, Model
from preflight.facts.request import Options
from preflight.facts.script import Pretrained, Tracker
from preflight.system import web
from tests.support.storage import (
    NO_HUB,
    cache_model,
    findings,
    problems,
    read,
    repository,
    server,
    verdict,
    write_model,
)

TOKEN = "hf_" + "x" * 34
CACHE = ".cache/huggingface/hub"


def judge(cwd, hub=None, env=None, **job):
    endpoint = {"HF_ENDPOINT": hub.url} if hub else {}
    return verdict("hub", cwd, env=endpoint | (env or {}), **{"model": "org/model"} | job)


def refusal(status, code=None, message=None):
    headers = {"X-Error-Code": code, "X-Error-Message": message}
    return {"": (status, {name: value for name, value in headers.items() if value}, "")}


def test_a_model_on_the_hub_is_sized_from_its_metadata(tmp_path):
    with server(repository(2000)) as hub:
        finding = judge(tmp_path, hub)
        model = read(Model, tmp_path, model="org/model", env={"HF_ENDPOINT": hub.url})
    assert (finding.status, finding.data["needed"]) == (Status.PASS, 2000)
    assert (model.origin, model.parameters, model.stored_dtype, model.format) == ("hub", 1000, "bf16", "safetensors")
    assert not any(path.endswith((".safetensors", ".bin")) for path, _ in hub.requests)
    assert not os.listdir(tmp_path)


def test_a_real_model_by_name(tmp_path):
    inherited = {name: value for name, value in os.environ.items() if name.upper().endswith("_PROXY")}
    inherited |= {name: os.environ[name] for name in web.CA_VARIABLES if name in os.environ}
    env = inherited | {"HF_ENDPOINT": os.environ.get("HF_ENDPOINT", "https://huggingface.co")}
    answer = read(HubAnswer, tmp_path, model="distilbert/distilgpt2", env=env)
    if answer.outcome in ("unreachable", "limited", "unasked") or not (answer.model and answer.model.shards):
        pytest.skip(f"the Hub can't be reached in time: {answer.detail}")
    assert (answer.outcome, answer.model.config["n_layer"], answer.model.shards) == ("available", 6, (352824413,))


@pytest.mark.parametrize(
    ("replies", "status", "says"),
    [
        (refusal(401, "GatedRepo"), Status.FAIL, "is gated"),
        (refusal(403, "GatedRepo"), Status.FAIL, "is gated"),
        (refusal(401), Status.FAIL, "or it is private"),
        (refusal(404, "RepoNotFound"), Status.FAIL, "no such repository"),
        (refusal(404, "RevisionNotFound"), Status.FAIL, "no such revision"),
        (refusal(401, message="Invalid credentials in Authorization header"), Status.FAIL, "Invalid credentials"),
        (refusal(403, message="Access to this resource is disabled."), Status.FAIL, "disabled"),
        (refusal(403), Status.WARN, "HTTP 403"),  # a firewall's, not the Hub's
        (refusal(429), Status.WARN, "limiting"),
        (refusal(503), Status.WARN, "HTTP 503"),
        ({"": "reset"}, Status.WARN, "unreachable"),
        ({"": (200, {}, "<html>Sign in</html>")}, Status.WARN, "login portal"),
        ({"": (302, {"Location": "/again"}, "")}, Status.WARN, "redirects"),
    ],
)
def test_refusals(tmp_path, replies, status, says):
    with server(replies) as hub:
        finding = judge(tmp_path, hub)
        assert finding.status is status and says in finding.summary + finding.cause
        assert problems(tmp_path, model="org/model", env={"HF_ENDPOINT": hub.url}) == [("hub", str(status))]


@pytest.mark.parametrize(
    "doubt",
    [
        {"guessed": ["model"]},
        {"script": {"pretrained": (Pretrained("org/model", keywords=frozenset({"token"})),)}},
        {"model_cache_dir": "maybe", "guessed": ["model_cache_dir"]},
        {"script": {"imports": frozenset({"huggingface_hub"})}},
        {"script": {"environment": {"HF_TOKEN": None}}},
    ],
)
def test_a_script_that_may_log_in_is_not_stopped(tmp_path, doubt):
    with server(refusal(401, "GatedRepo")) as hub:
        assert judge(tmp_path, hub, **doubt).status is Status.WARN


def test_a_gated_model_still_has_a_size(tmp_path):
    with server(repository() | {"/config.json": (401, {"X-Error-Code": "GatedRepo"}, "")}) as hub:
        assert read(Model, tmp_path, model="org/model", env={"HF_ENDPOINT": hub.url}).parameters == 1000


def test_a_hub_that_trickles_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT", 0.3)
    with server({"": "trickle"}) as hub:
        finding = judge(tmp_path, hub)
    assert finding.status is Status.WARN and finding.transient and "no answer in 0.3 s" in finding.cause


def test_a_name_server_that_hangs_is_given_up(tmp_path, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(web, "TIMEOUT", 0.3)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: over.wait() and [])
    finding = judge(tmp_path)
    over.set()
    assert "no answer in 0.3 s" in finding.cause


def test_nothing_is_asked_offline_or_for_what_is_here(tmp_path):
    with server(repository()) as hub:
        assert judge(tmp_path, hub, {"HF_HUB_OFFLINE": "1"}).status is Status.FAIL
        assert judge(tmp_path, hub, {"TRANSFORMERS_OFFLINE": "true"}).fix.count("unset TRANSFORMERS_OFFLINE")
        assert judge(tmp_path, hub, options=Options(offline=True)).status is Status.UNKNOWN
        cache_model(tmp_path / CACHE)
        assert judge(tmp_path, hub).status is Status.PASS
    assert not hub.requests


def test_a_copy_in_a_cache_that_the_job_does_not_use(tmp_path):
    cache_model(tmp_path / CACHE)
    finding = judge(tmp_path, env={"HF_HOME": "new", "HF_HUB_OFFLINE": "1"})
    assert finding.status is Status.FAIL and f"export HF_HUB_CACHE={tmp_path / CACHE}" in finding.fix


def test_a_mistyped_folder_that_looks_like_a_hub_id(tmp_path):
    write_model(tmp_path / "llama-7b")
    assert judge(tmp_path, model="llama7b").fix.endswith("llama-7b")


def test_no_room_for_the_download(tmp_path):
    with server(repository(2**60)) as hub:
        finding = judge(tmp_path, hub)
    assert finding.status in (Status.FAIL, Status.WARN) and finding.data["needed"] == 2**60


def test_an_adapter_on_the_hub_leads_to_its_base(tmp_path):
    adapter = {
        "org/lora/tree/main": (200, {}, [{"path": "adapter_config.json", "size": 9}]),
        "org/lora/resolve/main/config.json": (404, {}, ""),
        "/adapter_config.json": (200, {}, {"base_model_name_or_path": "org/model"}),
    }
    with server(adapter | repository()) as hub:
        job = {"model": "org/lora", "env": {"HF_ENDPOINT": hub.url}}
        assert read(Model, tmp_path, **job).parameters == 1000
        cache_model(tmp_path / CACHE)
        assert read(Model, tmp_path, **job).parameters == 2000
        assert verdict("hub", tmp_path, **job).status.severity < Status.WARN.severity


@pytest.mark.parametrize(
    ("job", "sent"),
    [
        ({}, "saved"),
        ({"env": {"HF_TOKEN": f"{TOKEN}\n"}}, TOKEN),
        ({"env": {"HF_TOKEN": "other"}, "arguments": {"token": TOKEN}}, TOKEN),
        ({"env": {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}}, None),
    ],
)
def test_the_token_is_the_jobs_and_stays_with_the_hub(tmp_path, monkeypatch, job, sent):
    monkeypatch.setenv("HF_TOKEN", "ours")
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    (tmp_path / ".cache/huggingface/token").write_text("saved\r\n")
    with server(repository()) as cdn:
        moved = {"/config.json": (307, {"Location": f"{cdn.url}/config.json"}, "")}
        with server(repository() | moved) as hub:
            assert judge(tmp_path, hub, **job).status is Status.PASS
    assert {headers["Authorization"] for _, headers in hub.requests} == {sent and f"Bearer {sent}"}
    assert [headers["Authorization"] for _, headers in cdn.requests] == [None]


def test_the_jobs_proxy_is_used(tmp_path):
    with server(repository()) as proxy:
        env = {"http_proxy": proxy.url.replace("//", "//me:p%40ss@")}
        assert judge(tmp_path, env=env).status is Status.PASS
        for exempt in ("*", "localhost, 127.0.0.1", "127.0.0.0/8", "127.0.0.1:9"):
            assert judge(tmp_path, env=env | {"NO_PROXY": exempt}).status is Status.WARN
    assert len(proxy.requests) == 3 and all(path.startswith(NO_HUB) for path, _ in proxy.requests)
    assert proxy.requests[0][1]["Proxy-Authorization"] == "Basic bWU6cEBzcw=="


def test_a_proxy_that_refuses_the_tunnel_sees_no_token(tmp_path):
    with server(refusal(407)) as proxy:
        address = proxy.url.replace("//", "//me:secret@")
        finding = judge(tmp_path, env={"HF_ENDPOINT": "https://127.0.0.1:9", "HTTPS_PROXY": address, "HF_TOKEN": TOKEN})
    assert finding.status is Status.WARN and "407" in finding.cause and "secret" not in repr(finding)
    assert {(path, headers["Authorization"]) for path, headers in proxy.requests} == {("127.0.0.1:9", None)}


def test_a_socks_proxy_is_neither_followed_nor_gone_around(tmp_path):
    with server(repository()) as hub:
        assert judge(tmp_path, hub, {"ALL_PROXY": "socks5://127.0.0.1:9"}).status is Status.UNKNOWN
    assert not hub.requests


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_the_jobs_certificates_are_trusted(tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out ca.pem -subj /CN=hub -addext"
    subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key")
    with server(repository(), tls) as hub:
        assert "SSL_CERT_FILE" in judge(tmp_path, hub).fix
        assert judge(tmp_path, hub, {"REQUESTS_CA_BUNDLE": "ca.pem"}).status is Status.PASS


def test_an_answer_is_handed_to_other_nodes(tmp_path):
    with server(repository()) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN}
        text = json.dumps(encode(read(HubAnswer, tmp_path, model="org/model", env=env)))
        given = {HubAnswer: decode(HubAnswer, json.loads(text))}
        assert judge(tmp_path, hub, given=given).status is Status.PASS
        assert read(Model, tmp_path, model="org/model", env=env, given=given).parameters == 1000
    assert len(hub.requests) == 3 and TOKEN not in text


class TestTraffic:
    @pytest.fixture(autouse=True)
    def model(self, tmp_path):
        write_model(tmp_path / "org/model")

    def test_datasets(self, tmp_path):
        job = {"arguments": {"dataset_name": "lib/MyData"}, "script": {"imports": frozenset({"datasets"})}}
        with server(refusal(401, "GatedRepo")) as hub:
            assert f"{hub.url[7:]}/datasets/lib/MyData" in judge(tmp_path, hub, **job).fix
            assert "offline" in judge(tmp_path, hub, {"HF_DATASETS_OFFLINE": "1"}, **job).summary
            assert judge(tmp_path, hub, arguments=job["arguments"]).status is Status.SKIP
            (tmp_path / ".cache/huggingface/datasets/lib___my_data").mkdir(parents=True)
            assert judge(tmp_path, hub, **job).status is Status.SKIP
        assert len(hub.requests) == 1

    @pytest.mark.parametrize(
        ("token", "reply", "status"),
        [
            (TOKEN, (200, {}, {"auth": {"accessToken": {"role": "write"}}}), Status.PASS),
            (TOKEN, (200, {}, {"auth": {"accessToken": {"role": "read"}}}), Status.FAIL),
            (TOKEN, (401, {}, ""), Status.FAIL),
            (TOKEN, (404, {}, ""), Status.UNKNOWN),
            (TOKEN, "reset", Status.WARN),
            (None, "reset", Status.FAIL),
        ],
    )
    def test_push_to_hub(self, tmp_path, token, reply, status):
        with server({"/api/whoami-v2": reply}) as hub:
            assert judge(tmp_path, hub, arguments={"push_to_hub": True, "hub_token": token}).status is status


class TestTrackers:
    def judge(self, cwd, env=None, packages=None, **job):
        (cwd / "c.json").write_text("{}")
        env = {"WANDB_BASE_URL": NO_HUB} | (env or {})
        found = findings("hub", cwd, model="c.json", env=env, packages={"wandb": "0.18.7"} | (packages or {}), **job)
        return max(found, key=lambda finding: finding.status.severity)

    def test_an_installed_tracker_is_on_until_transformers_5(self, tmp_path):
        finding = self.judge(tmp_path)
        assert finding.summary == "wandb has no API key"
        assert finding.edits == (Variable("WANDB_MODE", "offline"), TrainerArgument("report_to", "none"))
        assert self.judge(tmp_path, packages={"transformers": "5.0.0"}).status is Status.SKIP
        assert self.judge(tmp_path, packages={"transformers": "5.0.0"}, report_to=("wandb",)).status is Status.WARN

    @pytest.mark.parametrize(
        "job",
        [
            {"report_to": ()},
            {"report_to": ("tensorboard",)},
            {"uses_trainer": False},
            {"job": {"node_rank": 1}},
            {"env": {"WANDB_MODE": "offline"}},
            {"arguments": {"wandb_mode": "offline"}},
            {"env": {"WANDB_DISABLED": "true"}},
            {"script": {"environment": {"WANDB_MODE": "disabled"}}},
            {"script": {"trackers": (Tracker("wandb", "train.py:1", True, mode="offline"),)}},
            {"packages": {"comet-ml": "3.50.0", "mlflow": "2.17.0"}, "env": {"WANDB_MODE": "dryrun"}},
        ],
    )
    def test_a_tracker_that_stays_here(self, tmp_path, job):
        assert self.judge(tmp_path, **job).status is Status.SKIP

    def test_wandb_offline_as_its_command_sets_it(self, tmp_path):
        (tmp_path / "wandb").mkdir()
        (tmp_path / "wandb/settings").write_text("[default]\r\nmode = offline\r\n")
        assert self.judge(tmp_path).status is Status.SKIP
        assert self.judge(tmp_path, {"WANDB_MODE": "online"}).status is Status.WARN

    def test_a_key_in_a_flag(self, tmp_path):
        program = Program(script="train.py", arguments=("--use_wandb", "0" * 40))
        assert "can't reach" in self.judge(tmp_path, job={"program": program}).summary

    def test_a_server_is_reached_without_the_key(self, tmp_path):
        with server({}) as wandb:
            (tmp_path / ".netrc").write_text(f"machine {wandb.url[7:]}\n  login user\n  password {'0' * 40}\n")
            env = {"WANDB_BASE_URL": wandb.url}
            assert self.judge(tmp_path, env).status is Status.PASS
            assert self.judge(tmp_path, env, options=Options(offline=True)).status is Status.UNKNOWN
        assert len(wandb.requests) == 1 and "0" * 40 not in str(wandb.requests[0][1])

    @pytest.mark.parametrize(
        ("name", "package", "variables", "way_out"),
        [
            ("wandb", "wandb", ("WANDB_BASE_URL", "WANDB_API_KEY"), "WANDB_MODE=offline"),
            ("mlflow", "mlflow-skinny", ("MLFLOW_TRACKING_URI",), "MLFLOW_TRACKING_URI"),
            ("comet_ml", "comet-ml", ("COMET_URL_OVERRIDE", "COMET_API_KEY"), "COMET_START_ONLINE=0"),
        ],
    )
    def test_a_connection_that_is_aborted(self, tmp_path, name, package, variables, way_out):
        with server({"": "reset"}) as tracker:
            finding = self.judge(tmp_path, dict.fromkeys(variables, tracker.url), {package: "1.0"}, report_to=(name,))
        assert finding.status is Status.WARN and "can't reach" in finding.summary and way_out in finding.fix

    @pytest.mark.parametrize("name", ["neptune", "clearml"])
    def test_other_trackers_need_a_key(self, tmp_path, name):
        assert self.judge(tmp_path, packages={name: "1.0"}, report_to=(name,)).summary == f"{name} has no API key"
