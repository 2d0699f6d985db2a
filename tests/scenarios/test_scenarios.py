"""Every scenario of tests/scenarios, on its simulated machine."""

import pytest

from tests.support import rig

CASES = rig.cases_of(sorted(rig.SCENARIOS.glob("*.toml")))


@pytest.mark.parametrize("name", CASES)
def test_scenario(name):
    if reason := rig.obstacle():
        pytest.skip(reason)
    assert rig.judge(CASES[name]) == []
