import pytest

from preflight.run.watch.silence import Activity, was_idle


@pytest.mark.parametrize(
    ("after", "has_gpu", "idle"),
    [
        (Activity(0.3, 0, 300), False, True),
        (Activity(30, 0, 0), False, False),
        (Activity(30, 0, 0), True, True),
        (Activity(30, 0, 90), True, False),
        (Activity(30, 900, 0), True, False),
    ],
)
def test_a_rank_that_spins_on_its_gpu_is_idle_and_one_that_works_is_not(after, has_gpu, idle):
    assert was_idle(Activity(0, 0, 0), after, 30, has_gpu=has_gpu) == idle
