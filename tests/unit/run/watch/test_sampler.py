import pytest

from preflight.facts.host import Cgroups
from preflight.run.watch.sampler import oom_kills


@pytest.mark.parametrize(
    ("name", "text"),
    [("memory.events", "oom 9\noom_kill 4\n"), ("memory.oom_control", "oom_kill_disable 0\noom_kill 4\n")],
)
def test_kills_are_counted_in_both_cgroup_versions(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert oom_kills(Cgroups(memory=(tmp_path,))) == 4
