"""Hardware as people name it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.core.text import GiB, MiB
from preflight.memory.hardware import parse_gpus, parse_size


@pytest.mark.parametrize(
    ("text", "number", "total"),
    [
        ("8x80GiB", 8, 80 * GiB),
        (" 2 X 24 gb", 2, 24 * GiB),
        ("h100", 1, 81559 * MiB),
        ("8xH100-80GB", 8, 81559 * MiB),
        ("4\u00d7A100 40GB", 4, 40 * GiB),
        ("2xRTX 4090", 2, 24564 * MiB),
    ],
)
def test_gpus_as_people_type_them(text, number, total):
    assert [gpu.free for gpu in parse_gpus(text).devices] == [total] * number


@given(st.text("0189xX.-GiBHA \n", max_size=12))
def test_any_hardware_is_read_or_refused(text):
    for parse in (parse_size, lambda text: parse_gpus(text).devices[0].total):
        try:
            assert parse(text) > 0
        except ValueError as wanted:
            assert "such as" in str(wanted)
