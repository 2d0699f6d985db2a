from preflight.facts.gpus import Gpus
from preflight.facts.request import Deadline, Options
from preflight.inspection import prepare


def test_a_long_timeout_reaches_the_ordinary_checks_under_live():
    engine = prepare([], Options(live=True, timeout=300), given={Gpus: Gpus()}).engine
    assert engine.get(Deadline).remaining() > 60
