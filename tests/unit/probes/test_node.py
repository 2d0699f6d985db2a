from preflight.facts.host import Cgroups
from preflight.probes import node


def cgroup(folder, **files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name.replace("_", ".", 1)).write_text(f"{text}\n")
    return folder


def test_the_tightest_cgroup_binds(tmp_path):
    leaf = cgroup(tmp_path / "leaf", pids_max="max", cpu_max="max 100000")
    pod = cgroup(tmp_path / "pod", pids_max=500, pids_current=10, cpu_max="250000 100000")
    top = cgroup(tmp_path / "top", pids_max=4000, pids_current=3900, cpu_cfs_quota_us=-1, cpu_cfs_period_us=100000)
    old = cgroup(tmp_path / "old", cpu_cfs_quota_us=150000, cpu_cfs_period_us=100000)
    assert node.limits(Cgroups(pids=(leaf, pod, top))).pids_max == 4000
    assert [node.cpus(Cgroups(cpu=folders)).quota for folders in [(leaf, top), (leaf, pod), (pod, old)]] == [
        None,
        2.5,
        1.5,
    ]
