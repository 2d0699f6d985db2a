"""Who gets the job's credentials: the real command, against servers on loopback."""

import json

import pytest

from tests.support.running import environment, preflight
from tests.support.storage import NO_HUB, repository, server

TOKEN = "hf_notARealToken1"
GATED = {"": (401, {"X-Error-Code": "GatedRepo"}, "")}


def check(folder, code="", launcher="torchrun", **variables):
    """The hub check's findings, for a script that runs `code` and then loads a model."""
    script = f"import os\n{code}\nfrom transformers import AutoModel\nAutoModel.from_pretrained('org/model')\n"
    (folder / "tune.py").write_text(script)
    env = {name: value for name, value in environment().items() if not name.upper().endswith("_PROXY")}
    env |= {"HF_HOME": str(folder), "HF_ENDPOINT": NO_HUB, "HF_TOKEN": TOKEN, "HF_HUB_OFFLINE": "0"} | variables
    argv = f"check --only hub --timeout 120 --verbose --format json -- {launcher} tune.py".split()
    said = preflight(*argv, env=env, cwd=folder).stdout
    assert "notAReal" not in said
    return json.loads(said)["findings"]


def statuses(findings):
    return {finding["status"] for finding in findings} - {"skip"}


def heard(http):
    return "".join(path + str(headers) for path, headers in http.requests)


@pytest.mark.parametrize("variable", ["HF_ENDPOINT", "http_proxy"])
def test_a_route_that_only_the_script_names_gets_no_token(tmp_path, variable):
    with server(GATED) as other:
        code = f"os.environ[{variable!r}] = {other.url!r}"
        assert statuses(check(tmp_path, code)) == {"unknown"}
        assert other.requests and "Authorization" not in heard(other)
        check(tmp_path, code, **{variable: other.url})
        assert TOKEN in heard(other)


def test_nor_does_one_that_only_a_projects_file_names(tmp_path):
    with server(repository()) as other:
        (tmp_path / ".deepspeed_env").write_text(f"HF_ENDPOINT={other.url}\n")
        (tmp_path / "hosts").write_text("localhost slots=1\n127.0.0.1 slots=1\n")
        assert statuses(check(tmp_path, launcher="deepspeed --hostfile hosts")) == {"pass"}
    assert other.requests and "Authorization" not in heard(other)


@pytest.mark.parametrize("token", ["os.environ['HF_TOKEN']", "os.getenv('HF_TOKEN')[3:]", repr(TOKEN)])
def test_a_token_that_the_script_puts_in_an_address_is_not_sent(tmp_path, token):
    with server(repository()) as other:
        findings = check(tmp_path, f"os.environ['HF_ENDPOINT'] = '{other.url}/' + {token}")
    assert statuses(findings) == {"unknown"} and not other.requests


def test_a_trackers_password_is_not_sent(tmp_path):
    (tmp_path / "wandb-0.18.7.dist-info").mkdir()
    (tmp_path / "wandb-0.18.7.dist-info/METADATA").write_text("Name: wandb\nVersion: 0.18.7\n")
    with server(repository()) as proxy:
        code = f"os.environ['http_proxy'] = {proxy.url!r}\nimport wandb\nwandb.init()"
        address = "http://me:notARealPassword@127.0.0.1:9/wandb"
        check(tmp_path, code, WANDB_BASE_URL=address, WANDB_API_KEY="notARealKey", PYTHONPATH=str(tmp_path))
    assert "/wandb" in heard(proxy) and "Authorization" not in heard(proxy) and "notAReal" not in heard(proxy)


@pytest.mark.parametrize("password", ["notAReal#1", "notAReal/1", "12/notAReal", "[notAReal]"])
def test_a_proxy_password_that_breaks_its_address_is_named_and_not_shown(tmp_path, password):
    findings = check(tmp_path, http_proxy=f"http://me:{password}@127.0.0.1:9")
    assert any("%23" in (finding["fix"] or "") for finding in findings)


@pytest.mark.parametrize(("expires", "status"), [(1000, "unknown"), (2**40, "fail")])
def test_an_expired_browser_login_is_left_for_the_job_to_renew(tmp_path, expires, status):
    (tmp_path / "token").write_text("hf_oauth_old")
    (tmp_path / "stored_tokens").write_text(
        f"[me]\nhf_token = hf_oauth_old\nrefresh_token = r\nexpires_at = {expires}\n"
    )
    with server(GATED) as hub:
        assert statuses(check(tmp_path, HF_ENDPOINT=hub.url, HF_TOKEN="")) == {status}


def test_a_snapshot_holds_no_password_of_a_proxy():
    address = "http://me:12/notAReal#1@127.0.0.1:9"
    done = preflight("snapshot", env=environment(https_proxy=address, NCCL_NOTE=address, PREFLIGHT_TIMEOUT="120"))
    assert "NCCL_NOTE" in done.stdout and "notAReal" not in done.stdout + done.stderr
