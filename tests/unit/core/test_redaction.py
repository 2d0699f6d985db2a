"""What `redact` hides, and what it leaves."""

import random

import pytest

from preflight.core.redaction import redact, redact_all, secrets_in
from tests.support.secrets import KEYS, PLACES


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


@pytest.mark.parametrize(
    "line",
    [
        "train.py --hub_token SECRET123",
        "train.py --wandb-api-key=SECRET123",
        "HF_TOKEN=SECRET123 python",
        "curl http://me:SECRET123@proxy:3128/",
        "jupyter --NotebookApp.token=SECRET123",
        "x hf_SECRET123SECRET123SECRET123",
    ],
)
def test_secrets_are_hidden(line):
    assert "SECRET" not in redact(line, secrets_in({}, line.split()))


def test_ordinary_words_are_not():
    line = "train.py --tokenizer_name llama-2 --max_new_tokens 2048 --dataset_text_key content"
    assert redact(line, secrets_in({"TOKENIZERS_PARALLELISM": "false"}, line.split())) == line
