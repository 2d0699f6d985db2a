"""Memory limits in the layouts of Slurm, Kubernetes and Docker."""

import pytest

from preflight.core.text import GiB
from preflight.probes.cgroups import read_cgroups
from preflight.probes.host_memory import host_memory


def write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / f"memory.{name.replace('__', '.')}").write_text(f"{value}\n")


def limits(membership, root, point, system):
    mounts = f"30 25 0:26 {root} {str(point).replace(' ', chr(92) + '040')} rw shared:9 - {system}"
    found = host_memory(read_cgroups(membership, mounts)).limits
    return [(limit.limit / GiB, limit.headroom / GiB, min(limit.swap / GiB, 99)) for limit in found]


def test_version_2_with_the_limit_on_the_job_and_a_full_page_cache(tmp_path):
    top = tmp_path / "c group"
    stat = f"anon {GiB}\nfile {7 * GiB}\nshmem {2 * GiB}\nactive_file {2 * GiB}\ninactive_file {3 * GiB}"
    write(top / "job/step", max="max", current=GiB, stat="anon 1")
    write(top / "job", max=8 * GiB, current=8 * GiB, stat=stat, swap__max=0)
    assert limits("0::/job/step", "/", top, "cgroup2 cgroup2 rw") == [(8, 5, 0)]


def test_version_2_behind_a_cgroup_namespace(tmp_path):
    write(tmp_path, max=4 * GiB, current=GiB, stat="", swap__max=4 * GiB, swap__current=GiB)
    assert limits("0::/", "/../..", tmp_path, "cgroup2 cgroup rw") == [(4, 3, 3)]


@pytest.mark.parametrize(("own", "wanted"), [(2 * GiB, 2), (9223372036854771712, 6)])
def test_version_1_in_docker_sees_a_hidden_ancestor(tmp_path, own, wanted):
    stat = f"hierarchical_memory_limit {min(own, 6 * GiB)}\ntotal_inactive_file {GiB}"
    write(tmp_path, limit_in_bytes=own, usage_in_bytes=2 * GiB, stat=stat)
    found = limits("4:memory:/docker/abc\n0::/", "/docker/abc", tmp_path, "cgroup cgroup rw,memory")
    assert found == [(wanted, wanted - 1, 99)]


def test_memory_high_binds_but_never_kills(tmp_path):
    write(tmp_path, max="max", high=GiB // 8, current=0, stat="")
    memory = host_memory(read_cgroups("0::/", f"30 25 0:26 / {tmp_path} rw - cgroup2 cgroup2 rw"))
    assert memory.headroom == GiB // 8 < memory.headroom_with_swap


def test_version_1_gives_back_its_kernel_caches(tmp_path):
    write(tmp_path, limit_in_bytes=8 * GiB, usage_in_bytes=7 * GiB, kmem__usage_in_bytes=6 * GiB, stat="")
    assert limits("4:memory:/", "/", tmp_path, "cgroup cgroup rw,memory") == [(8, 7, 99)]


@pytest.mark.parametrize(("hierarchy", "found"), [(1, [(2, 2, 99)]), (0, [])])
def test_version_1_limits_children_only_with_use_hierarchy(tmp_path, hierarchy, found):
    write(tmp_path / "a", limit_in_bytes=2 * GiB, usage_in_bytes=0, use_hierarchy=hierarchy)
    write(tmp_path / "a/b", usage_in_bytes=0)
    assert limits("4:memory:/a/b", "/", tmp_path, "cgroup cgroup rw,memory") == found


def test_no_cgroups():
    assert host_memory(read_cgroups("", "")).limits == ()
