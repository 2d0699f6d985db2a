"""Parses DeepSpeed's config as whoever gets it first would.

The Trainer and accelerate take strict JSON from a file, inline or as base64 [accelerate 1.16 utils/deepspeed.py].
DeepSpeed takes Hjson from a file, where it refuses repeated keys, or as base64 [DeepSpeed 0.20 runtime/config.py].
"""

import base64
import json
import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from preflight.core.plugins import Unavailable
from preflight.core.text import KiB, quote, shorten
from preflight.facts.command import Problem
from preflight.facts.training import DeepSpeedReader, Setting
from preflight.job.training.draft import Draft
from preflight.system.files import BadFile, read_json, read_text

HJSON_LIMIT = 256 * KiB  # its parser is pure Python


class NoSuchConfig(BadFile):
    """The text is neither a file's name nor a config."""

    def __init__(self) -> None:
        super().__init__("does not exist")


def load(draft: Draft, given: Setting, reader: DeepSpeedReader | None) -> Any:
    """Return the config that a path or a text stands for, or None. Note a problem if its reader would refuse it."""
    path = draft.environ.path(given.value)
    refusals = []
    for parse in _parsers(reader):
        try:
            config = parse(given.value, path)
        except BadFile as refusal:
            refusals.append(refusal)
            continue
        except (Unavailable, RecursionError):
            return None
        if isinstance(config, Mapping):
            return config
        refusals.append(BadFile("does not hold a JSON object"))
    absent = isinstance(refusals[0], NoSuchConfig)
    if absent and reader is None and not given.value.endswith("json"):
        return None  # may be a name that the script knows, such as zero2
    meant = _parse_leniently(path)  # the other checks can still judge the job that is meant
    name = shorten(given.value, 60)
    cause = "Each rank would stop when it reads DeepSpeed's config."
    if reader in ("trainer", "accelerate") and isinstance(meant, Mapping):
        cause += " Unlike DeepSpeed, the Trainer and accelerate allow no comments and no trailing commas."
    fix = f"Correct {quote(name)}."
    certain = given.certain or given.source.where == "--deepspeed"
    if absent:
        fix = "Correct its path, which counts from the folder that you launch in."
        certain = certain and not draft.changes_folder
    draft.problems.append(Problem(summary=f"{name} {refusals[0]}", cause=cause, fix=fix, certain=certain))
    return meant


def _parsers(reader: DeepSpeedReader | None) -> list[Callable[[str, Path], Any]]:
    """Return the reader's parser. For a reader that we didn't see, a config is bad only if both refuse it."""
    if reader is None:
        return [_parse_strictly, _parse_as_deepspeed]
    if reader == "deepspeed":
        return [_parse_as_deepspeed]
    return [_parse_strictly]


def _parse_strictly(text: str, path: Path) -> Any:
    if os.path.exists(path):
        return read_json(path)
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except ValueError:
            raise BadFile("is not valid JSON") from None
    try:
        return json.loads(_decoded(text))
    except ValueError:
        raise NoSuchConfig from None


def _parse_as_deepspeed(text: str, path: Path) -> Any:
    if os.path.exists(path):
        return _parse_hjson(read_text(path, HJSON_LIMIT), _without_repeats)
    return _parse_hjson(_decoded(text), dict)


def _parse_leniently(path: Path) -> Any:
    try:
        return _parse_hjson(read_text(path, HJSON_LIMIT), dict) or None
    except (BadFile, Unavailable, RecursionError):
        return None


def _decoded(text: str) -> str:
    """Return the config that base64 holds."""
    try:
        decoded = base64.urlsafe_b64decode(text).decode()
    except ValueError:
        raise NoSuchConfig from None
    if not decoded.lstrip().startswith("{"):
        raise NoSuchConfig
    return decoded


def _parse_hjson(text: str, make_object: Callable[..., Any]) -> Any:
    import hjson

    try:
        return hjson.loads(text, object_pairs_hook=make_object)
    except (ValueError, IndexError, OverflowError) as error:
        raise BadFile(f"is not valid Hjson: {error}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise BadFile(f'repeats the key "{key}", which DeepSpeed refuses')
    return dict(pairs)
