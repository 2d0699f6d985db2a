import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.cluster.fleet.folding import fold_findings
from preflight.cluster.nodes import NAME, BadNodes, expand, fold, read_hostfile
from preflight.core.findings import Status, failed, passed, unknown


@pytest.mark.parametrize("pattern", ["gpu[01-03]", "gpu01, gpu02 gpu03,", "gpu[01-04]!gpu04", "gpu0[1,2-3]"])
def test_node_sets_as_people_type_them(pattern):
    assert expand(pattern) == ["gpu01", "gpu02", "gpu03"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("gpu[1-", "not a node set"),
        ("gpu[9-1]", "not a node set"),
        ("@no-such-source:group", "not a node set"),
        ("-v", "not a host name"),
        ("gpu1;gpu2", "not a host name"),
        ("gpu[1-99999999999]", "over the limit"),
        ("r[1-999]n[1-999]", "over the limit"),
    ],
)
def test_what_is_no_node_set_is_refused(pattern, message):
    with pytest.raises(BadNodes, match=message):
        expand(pattern)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.text("ab019[]-,!&^/ ;'", max_size=12))
def test_any_pattern_gives_host_names_that_fold_back_or_an_error(pattern):
    try:
        names = expand(pattern)
    except BadNodes:
        return
    assert all(map(NAME.fullmatch, names))
    assert sorted(expand(fold(names))) == sorted(names)


@pytest.mark.parametrize(
    "text",
    [
        "b2 slots=8\na1 slots=8\na2 slots=8\n",
        "\ufeff# ours\r\nb2\tslots=8  # the head\r\n\r\n  a1\r\na2",
        "b2:8\na1:8\na1:8\na2:8\n",
        "b2\na[1-2]\n",
    ],
)
def test_a_hostfile_keeps_its_order(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert read_hostfile(tmp_path / "hosts") == ["b2", "a1", "a2"]


def test_a_bad_hostfile_names_its_line(tmp_path):
    (tmp_path / "hosts").write_text("a1\n$HOST slots=8\n")
    with pytest.raises(BadNodes, match=r"line 2: '\$HOST' is not a host name"):
        read_hostfile(tmp_path / "hosts")


def test_only_the_last_number_is_folded():
    assert fold(["r1n1", "r1n2", "r2n1", "r2n2", "old copy.json"]) == "r1n[1-2],r2n[1-2],old copy.json"


def shm(summary, fault="environment"):
    return failed(summary, check="shm", fix="more", fault=fault)


def summaries(results):
    return [finding.summary for finding in fold_findings(results)]


def test_equal_findings_are_said_once_and_their_nodes_are_excluded():
    fine = [passed("64 GiB free", check="shm")]
    results = {"n1": fine, "n2": [shm("64 MiB free")], "n3": [shm("64 MiB free")], "n4": fine}
    assert summaries(results) == [
        "n[1,4]: 64 GiB free",
        "n[2-3]: 64 MiB free",
        "4 nodes answered",
        "2 of 4 nodes to leave out: n[2-3]",
    ]
    last = fold_findings(results)[-1]
    assert (last.status, last.data) == (Status.FAIL, {"exclude": "n[2-3]", "excluded": 2})
    assert "--exclude='n[2-3]'" in last.fix


def test_a_few_failures_keep_their_own_figures_and_many_are_shown_by_one():
    results = {f"n{number}": [shm(f"{number} MiB free")] for number in range(1, 6)}
    assert summaries(results)[0] == "n[1-5]: 1 MiB free (on n1; figures vary)"
    assert "n5: 5 MiB free" in fold_findings(results)[0].notes
    del results["n4"], results["n5"]
    assert summaries(results)[:3] == ["n1: 1 MiB free", "n2: 2 MiB free", "n3: 3 MiB free"]


def test_no_node_is_excluded_for_what_fails_everywhere_or_was_not_seen():
    results = {"n1": [shm("small")], "n2": [shm("small")], "n3": [unknown("no preflight", check="fleet")]}
    assert summaries(results) == ["n[1-2]: small", "n3: no preflight", "2 of 3 nodes answered"]
    results["n2"] = [shm("small", "node")]
    assert summaries(results)[-1] == "1 of 3 nodes to leave out: n2"


def test_details_that_differ_name_their_node_and_one_nodes_findings_stay_apart():
    stale = {f"n{pid}": [failed("1 rank is alive", check="stale", cause=f"pid {pid}", fix="x")] for pid in (1, 2)}
    assert fold_findings(stale)[0].cause == "On n1, for one: pid 1"
    lost = [shm(f"GPU {index} is lost") for index in range(5)]
    assert summaries({"n1": lost})[:5] == [f"n1: {finding.summary}" for finding in lost]
