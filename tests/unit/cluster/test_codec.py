import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.cluster.codec import OtherRelease, Undecodable, WrongType, decode, encode
from preflight.core.findings import Status


class Part(NamedTuple):
    index: int
    capability: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class Whole:
    name: str
    parts: tuple[Part, ...] = ()
    kind: Literal["docker", "podman"] | None = None
    folder: Path = Path("/")
    load: float = 0.0
    up: bool = True
    either: int | str = 0
    status: Status = Status.PASS
    peers: frozenset[int] = frozenset()
    by_index: Mapping[int, Part] = field(default_factory=dict)
    free: Mapping[str, Any] = field(default_factory=dict)


FULL = Whole(
    name="né\n",
    parts=(Part(0, (8, 0)), Part(1)),
    kind="podman",
    folder=Path("/a b"),
    load=0.5,
    up=False,
    either="x",
    status=Status.WARN,
    peers=frozenset({2, 1}),
    by_index={3: Part(3)},
    free={"a": [1, None]},
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["index", "capability", "1"]), inner),
    max_leaves=5,
)


def test_a_fact_comes_back_from_json_equal():
    assert decode(Whole, json.loads(json.dumps(encode(FULL)))) == FULL


def test_new_fields_are_ignored_and_missing_ones_take_their_defaults():
    data = {"name": "a", "later": [1], "parts": [{"index": 0, "later": None}]}
    assert decode(Whole, data) == Whole(name="a", parts=(Part(0),))


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"parts": [{"index": "0"}]}, WrongType, "Whole.parts[0].index should be a whole number, not '0'"),
        ({"parts": [{"index": True}]}, WrongType, "Whole.parts[0].index should be a whole number, not True"),
        (
            {"parts": [{"index": 0, "capability": [8]}]},
            WrongType,
            "Whole.parts[0].capability should hold 2 values, not 1",
        ),
        ({"parts": {}}, WrongType, "Whole.parts should be a list, not an object"),
        ({"name": None}, WrongType, "Whole.name should be text, not null"),
        ({"by_index": {"x": {}}}, WrongType, "Whole.by_index should have a whole number as each key"),
        ({"parts": [{}]}, OtherRelease, "Whole.parts[0] lacks index"),
        ({"kind": "jail"}, OtherRelease, "Whole.kind is 'jail', which this release doesn't know"),
    ],
)
def test_an_error_names_the_place(data, error, message):
    with pytest.raises(error) as caught:
        decode(Whole, {"name": "a"} | data)
    assert str(caught.value) == message


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(sorted(encode(FULL))), VALUES)
def test_any_json_is_decoded_or_refused_by_name(name, value):
    try:
        assert isinstance(decode(Whole, encode(FULL) | {name: value}), Whole)
    except Undecodable as error:
        assert str(error).startswith(f"Whole.{name}")
