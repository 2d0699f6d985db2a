import time

import pytest

from preflight.facts.request import Deadline


@pytest.mark.parametrize(("left", "expected"), [(2, 1), (9, 2), (90, 20)])
def test_a_wait_grows_with_the_timeout(left, expected):
    assert Deadline(time.monotonic() + left).allowance(2.0) == pytest.approx(expected, abs=0.5)
