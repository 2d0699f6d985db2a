"""The header of one weight file."""

import json
import os
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.plugins import Unavailable
from preflight.model.headers import Damaged, parse_header, read_shard
from tests.support.storage import WIDTHS, write_shard

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@pytest.mark.parametrize(("claim", "refusal"), [(100 * 10**9, Damaged), (90 * 10**6, Unavailable)])
def test_a_huge_header_is_not_read(tmp_path, claim, refusal):
    path = tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", claim))
    os.truncate(path, 10**8)
    with pytest.raises(refusal):
        read_shard(path)


TENSORS = st.dictionaries(
    st.text(min_size=1, max_size=5),
    st.tuples(st.sampled_from(sorted(WIDTHS)), st.lists(st.integers(0, 5), max_size=3)),
    max_size=4,
)
JSON = st.recursive(
    st.none() | st.integers(-1, 9) | st.floats() | st.sampled_from(["F32", ""]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), inner)
    ),
    max_leaves=8,
)


@seeded
@given(TENSORS, st.integers(-60, 8), st.none() | st.tuples(st.integers(0, 200), st.integers(0, 255)))
def test_only_what_safetensors_refuses_is_damaged(tmp_path_factory, tensors, growth, flip):
    from safetensors import SafetensorError, safe_open

    path = write_shard(tmp_path_factory.getbasetemp() / "fuzzed.safetensors", tensors)
    data = bytearray(path.read_bytes())
    if flip:
        data[flip[0] % len(data)] = flip[1]
    path.write_bytes(data if flip else (data + bytes(8))[: max(len(data) + growth, 0)])
    try:
        with safe_open(path, "numpy") as real:
            names = set(real.keys())
    except (SafetensorError, OSError):
        names = None
    try:
        assert set(read_shard(path)[1]) == names or (flip and names is None)
    except Damaged:
        assert names is None


@seeded
@given(JSON.map(lambda entry: json.dumps({"w": entry}).encode()) | st.binary(max_size=30) | st.just(b"[" * 10**5))
def test_a_header_is_parsed_or_refused(text):
    try:
        tensors = parse_header(text)
    except ValueError:
        return
    assert all(0 <= tensor.elements <= 8 * tensor.size for tensor in tensors.values())
