"""Reads what a tokenizer's files say, without parsing tokenizer.json, which has megabytes."""

import contextlib
import itertools
import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from preflight.core.plugins import Unavailable
from preflight.core.text import KiB, MiB
from preflight.facts.inputs import Tokenizer
from preflight.system.files import BadFile, read_bytes, read_if_possible, read_json

HEAD = 256 * KiB  # of tokenizer.json, where its padding and its added tokens stand
WINDOW = 8 * KiB
SEARCH_LIMIT = 64 * MiB
ADDED_TOKEN = re.compile(rb'\{\s*"id":(?:[^{}"]|"(?:[^"\\]|\\.)*")*\}')  # an object, its keys in any order
IN_ADDED_TOKEN = b'"single_word"'
ENTRY = re.compile(rb'": ?(\d{1,9})[,\s}]')
# Other classes, such as BERT's, have a pad token that their files need not name.
CLASSES_WITHOUT_PAD = (
    "GPT2Tokenizer",
    "LlamaTokenizer",
    "CodeLlamaTokenizer",
    "PreTrainedTokenizer",
    "TokenizersBackend",
)
MODELS_WITHOUT_PAD = ("gpt2", "gptj", "gpt_neo", "llama", "mistral", "mixtral")
TEMPLATE_FILES = {"chat_template.jinja", "chat_template.json", "additional_chat_templates"}
OWN_RULES = {"tekken.json", "processor_config.json"}  # either may bring a template and special tokens


def read_tokenizer(folder: Path, added: tuple[str, ...] = (), fallback_pad_token: str = "") -> Tokenizer | None:
    """Read the tokenizer in a folder, and look for the tokens that a script adds. None where it can't be judged."""
    try:
        names = set(os.listdir(folder))
        settings = _json_object(folder / "tokenizer_config.json", names)
        special = _json_object(folder / "special_tokens_map.json", names)
        model_type = _json_object(folder / "config.json", names).get("model_type")
        head, ordinary = b"", 0
        if os.path.isfile(folder / "tokenizer.json"):
            with open(folder / "tokenizer.json", "rb") as file:
                head = file.read(HEAD)
                ordinary = _last_ordinary_id(file)
    except (OSError, BadFile, Unavailable):
        return None
    if not settings or "auto_map" in settings or names & OWN_RULES:
        return None

    template = str(settings.get("chat_template") or "") + read_if_possible(folder / "chat_template.jinja")
    roles = {_content((special | settings).get(role)) for role in ("pad_token", "eos_token", "bos_token")}
    tokens = _added_tokens(head, settings)
    if head and not ordinary:  # a Unigram vocabulary lists no ids, but reaches up to its last added tokens
        ordinary = max(tokens, default=0)
    while ordinary and ordinary in tokens:
        ordinary -= 1
    in_use = [(ordinary, "")]
    for number, (token, is_special) in tokens.items():
        if not is_special or token in roles or token in template:  # some reserve a special token that has no row
            in_use.append((number, token))
    has_pad_token = _has_pad_token(settings, special, head, model_type)
    if fallback_pad_token and has_pad_token is False:
        added += (fallback_pad_token,)
    return Tokenizer(
        has_pad_token=has_pad_token,
        has_mask_token=_has_mask_token(settings, special, model_type),
        has_template=bool(template or names & TEMPLATE_FILES),
        size=max([ordinary, *tokens]) + 1,
        in_use=max(in_use, default=(0, "")),
        new=_lacking(folder, added, {token for token, _ in tokens.values()}),
    )


def _json_object(path: Path, names: set[str]) -> dict[str, Any]:
    content = read_json(path) if path.name in names else {}
    return content if isinstance(content, dict) else {}


def _content(token: object) -> str:
    """The text of a token, which is stored as that or as an object."""
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else ""


def _has_pad_token(settings: dict[str, Any], special: dict[str, Any], head: bytes, model_type: object) -> bool | None:
    if settings.get("pad_token") or special.get("pad_token") or re.search(rb'"padding": ?\{', head[:KiB]):
        return True
    if "pad_token" in settings:
        return False
    kind = str(settings.get("tokenizer_class", CLASSES_WITHOUT_PAD[0])).removesuffix("Fast")
    if kind in CLASSES_WITHOUT_PAD and model_type in MODELS_WITHOUT_PAD:
        return False
    return None


def _has_mask_token(settings: dict[str, Any], special: dict[str, Any], model_type: object) -> bool | None:
    if settings.get("mask_token") or special.get("mask_token"):
        return True
    kind = str(settings.get("tokenizer_class", CLASSES_WITHOUT_PAD[0])).removesuffix("Fast")
    if kind in (*CLASSES_WITHOUT_PAD, "Qwen2Tokenizer") and model_type in (*MODELS_WITHOUT_PAD, "qwen2", "qwen3"):
        return False
    return None


def _added_tokens(head: bytes, settings: dict[str, Any]) -> dict[int, tuple[str, bool]]:
    """Map the id of each added token to its text, and to whether it is special."""
    tokens = {}
    with contextlib.suppress(ValueError):
        for token in json.loads(b"[" + b",".join(ADDED_TOKEN.findall(head)) + b"]"):
            if isinstance(token["id"], int) and "single_word" in token:
                tokens[token["id"]] = (_content(token), token.get("special") is not False)
    decoder = settings.get("added_tokens_decoder")
    if isinstance(decoder, dict):
        for number, token in decoder.items():
            if re.fullmatch(r"[0-9]{1,9}", number) and isinstance(token, dict):
                tokens[int(number)] = (_content(token), token.get("special") is not False)
    return tokens


def _last_ordinary_id(file: BinaryIO) -> int:
    """Find the vocabulary's last id by bisection, or 0. Its entries are in order, and only the merges follow them."""
    low, high = 0, file.seek(0, os.SEEK_END)
    while high - low > WINDOW // 2:
        middle = (low + high) // 2
        file.seek(middle)
        window = file.read(WINDOW)
        if IN_ADDED_TOKEN in window or _ordinary_ids(window):
            low = middle
        else:
            high = middle
    file.seek(low)
    return next(reversed(_ordinary_ids(file.read(2 * WINDOW))), 0)


def _ordinary_ids(window: bytes) -> list[int]:
    """List the ids in a part of the file that follow the one before, as only a vocabulary's do."""
    after_added_tokens = window.rpartition(IN_ADDED_TOKEN)[2]
    numbers = map(int, ENTRY.findall(after_added_tokens))
    return [number for before, number in itertools.pairwise(numbers) if number == before + 1]


def _lacking(folder: Path, wanted: tuple[str, ...], added: set[str]) -> tuple[str, ...]:
    """Pick the tokens that are nowhere in tokenizer.json."""
    candidates = [token for token in wanted[:16] if token not in added]
    if not candidates:
        return ()
    try:
        text = read_bytes(folder / "tokenizer.json", SEARCH_LIMIT)
    except (BadFile, Unavailable):
        return ()
    return tuple(
        token for token in candidates if json.dumps(token, ensure_ascii=False).encode(errors="replace") not in text
    )
