"""What `redact` hides, and what it leaves."""

import json
import random
import subprocess
import sys

import pytest

from preflight.core.redaction import redact, redact_all, secrets_in
from tests.support.running import environment, preflight

KEYS = ["notAReal0123456789", "notARealEither", "0123456789abcdef" * 2 + "01234567"]
PLACES = [
    "['python', 'train.py', '--wandb_key', 'KEY', '--lr', '3']",
    '["--hub-token","KEY"]',
    r"\"--hub_token\", \"KEY\"",
    "['--hub_token=KEY']",
    "hub_token: KEY",
    "  - wandb_api_key: 'KEY'  # mine",
    "token: KEY",
    "Invalid token: KEY",
    '"apiKey": "KEY",',
    "aws_secret_access_key = KEY",
    "HF_TOKEN = 'KEY'",
    'hub_token: str = "KEY"',
    'os.environ["WANDB_API_KEY"] = "KEY"',
    'os.environ.setdefault("WANDB_API_KEY", "KEY")',
    "Namespace(lr=3, hf_token='KEY', seed=1)",
    "+ export DB_PASS=KEY",
    "ENV HF_TOKEN KEY",
    "+ wandb login KEY",
    "wandb login --relogin --host https://host KEY && python train.py",
    "['wandb', 'login', 'KEY']",
    "wandb.login(key='KEY')",
    'huggingface_hub.login("KEY")',
    "hf auth login --token KEY",
    "swanlab login -k KEY",
    "docker login -u me -p KEY registry",
    "curl -s -u me:KEY https://host",
    "machine host login me password KEY",
    "{'Authorization': 'Basic KEY'}",
    "Failed to parse: http://me:KEY#1@host:9",
    "http://me:a/KEY@host:9",
    "http://me:a@KEY?b@host:9/path",
    "https_proxy=http://me:12/KEY@host:9",
    "HTTPS_PROXY=me:KEY@host:9",
]


@pytest.mark.parametrize("place", PLACES)
def test_a_key_is_hidden(place):
    for key in KEYS:
        hidden = redact(place.replace("KEY", key).replace(f"_{key}", "_KEY"))
        assert key not in hidden and "***" in hidden


@pytest.mark.parametrize(
    "text",
    [
        "generate(max_new_tokens=5, pad_token='[PAD]', eos_token=EOS, mask_token='[MASK]')",
        "tokenizer: meta-llama/Llama-3.1-8B",
        "tokenizer.pad_token = tokenizer.eos_token",
        "['--pad_token', 'endoftext1', '--use_auth_token', '--use_wandb', 'True']",
        "from_pretrained(name, token=args.hf_token, use_auth_token=True)",
        "token = os.environ['HF_TOKEN']",
        "login(token=token)",
        "if token == 'hello':",
        "SyntaxError: unexpected token: newline",
        "hub_token: null",
        "ms_per_token: 12.5",
        "Missing key: model.layers.10.self_attn.q_proj.weight",
        "Run wandb login to authenticate, or set one of ['HF_TOKEN', 'HUGGING_FACE_HUB_TOKEN']",
        "export NEPTUNE_API_TOKEN=...",
        "HF_TOKEN overrules the saved login",
        "http://host:8080/org/model@main and hf://datasets/org/name@v2",
    ],
)
def test_innocent_text_stays(text):
    assert redact(text) == text


def test_only_the_value_goes():
    assert redact("f(hub_token='a b', api_key=abcdef, seed=1)") == "f(hub_token='***', api_key=***, seed=1)"


def test_any_proxy_password_is_hidden():
    chance = random.Random(0)
    for _ in range(300):
        password = "zq7".join(chance.choices("#/@?:[]%&=1", k=4))
        proxy = f"http://me:{password}@host:9"
        assert "zq7" not in redact(f"can't use {proxy}", secrets_in({"https_proxy": proxy}))
        assert "zq7" not in redact(f"https_proxy={proxy}")


def test_data_is_hidden_by_its_key_or_flag():
    data = {"hub_token": "abcdefgh", "argv": ["--api-key", "abcdefgh", "--pad_token", "abcdefgh"]}
    assert redact_all(data) == {"hub_token": "***", "argv": ["--api-key", "***", "--pad_token", "abcdefgh"]}


def test_explain_quotes_no_key(tmp_path):
    lines = [place.replace("KEY", KEYS[0]).replace(f"_{KEYS[0]}", "_KEY") for place in PLACES[:1] + PLACES[17:21]]
    lines.append("Invalid port: 'notARealProxy'")
    (tmp_path / "job.log").write_text(f"Traceback (most recent call last):\nValueError: {'; '.join(lines)}\n")
    env = environment(https_proxy="http://me:notARealProxy#1@127.0.0.1:9")
    said = preflight("explain", tmp_path / "job.log", "--format", "json", env=env).stdout
    assert "Invalid port" in json.loads(said)["evidence"][-1]["text"]
    assert "notAReal" not in said


def test_long_input_ends():
    program = """
from preflight.core.redaction import redact
for piece in ("token", "token=", "token='", "key=", "--key ", "://a:", "wandb login ", "proxy=", " ", "\\\\"):
    redact("token" + piece * (20_000 // len(piece)))
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
