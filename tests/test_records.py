"""Our quick dataclasses behave as the standard ones do."""

import copy
import dataclasses
import pickle

import pytest

from preflight import Finding, passed, records


@pytest.fixture(params=[dataclasses.dataclass, records.dataclass], ids=["standard", "ours"])
def point(request):
    @request.param(frozen=True)
    class Point:
        x: int
        y: int = 2
        tags: tuple = dataclasses.field(default_factory=tuple, repr=False)

    return Point


def test_values(point):
    one = point(1)
    assert one == point(x=1, y=2) != point(1, 3)
    assert one != (1, 2, ())
    assert len({one, point(1), copy.deepcopy(one)}) == 1
    assert repr(one).endswith("Point(x=1, y=2)")
    assert dataclasses.asdict(dataclasses.replace(one, y=5)) == {"x": 1, "y": 5, "tags": ()}


@pytest.mark.parametrize(("values", "named"), [((), {}), ((1, 2, 3, 4), {}), ((1,), {"x": 1}), ((1,), {"z": 1})])
def test_wrong_arguments(point, values, named):
    with pytest.raises(TypeError):
        point(*values, **named)


def test_frozen(point):
    with pytest.raises(dataclasses.FrozenInstanceError):
        point(1).x = 2

    @dataclasses.dataclass(frozen=True)
    class Raised(point):
        z: int = 0

    assert Raised(1, z=3).z == 3


def test_a_finding_is_keyword_only_and_can_be_pickled():
    assert pickle.loads(pickle.dumps(passed("fine"))) == passed("fine")
    with pytest.raises(TypeError):
        Finding("pass", "fine")
