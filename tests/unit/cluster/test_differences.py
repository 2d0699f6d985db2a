"""The one comparison of nodes: --peers, fleet and compare must agree on which node differs."""

import json
from dataclasses import replace

import pytest

from preflight.cluster import traits
from preflight.cluster.codec import decode, encode
from preflight.cluster.fleet.agent import PROTOCOL, AgentAnswer
from preflight.cluster.fleet.folding import fold_findings
from preflight.cluster.fleet.odd_nodes import odd_nodes
from preflight.cluster.snapshots.comparison import compare
from preflight.cluster.snapshots.profile import profile_of
from preflight.cluster.snapshots.storage import restore
from preflight.core.findings import Status, warned
from preflight.facts.gpus import Driver
from preflight.facts.job import Job, Launcher
from preflight.facts.nccl import NcclSearch, NcclSettings
from preflight.facts.peers import Node, Peers, Roster
from preflight.facts.python import Torch
from preflight.facts.rehearsal import Transport
from preflight_checks.peers import peers
from tests.support.snapshots import node

GPUS = node()["facts"]["driver"]["gpus"]["devices"]
NEW_NCCL = {"nccl__library__version": [2, 27, 5]}


def machines(count, odd, changes, variables=None):
    """The snapshots of n0, n1..., of which the one numbered `odd` is changed."""
    snapshots = {f"n{number}": node(f"n{number}") for number in range(count)}
    snapshots[f"n{odd}"] = node(f"n{odd}", **changes)
    snapshots[f"n{odd}"]["variables"] |= variables or {}
    return snapshots


def launch_traits(data):
    """What the node of this snapshot would tell the others of a job."""
    snapshot = restore(data)
    gpus = snapshot.known(Driver).gpus
    transport = Transport(
        backend="nccl",
        settings=NcclSettings(values=data["variables"]),
        nccl=snapshot.known(NcclSearch).library.version,
        gpus=gpus.devices,
    )
    return traits.of_gpus(transport, gpus) | {"torch": {"torch": snapshot.known(Torch).version}}


def job_on(count):
    return Job(launcher=Launcher(name="torchrun"), nnodes=count, min_nodes=count)


def answers_of(snapshots):
    answers = {}
    for name, data in snapshots.items():
        answer = AgentAnswer(protocol=PROTOCOL, findings=(), snapshot=data, traits=launch_traits(data))
        answers[name] = decode(AgentAnswer, json.loads(json.dumps(encode(answer))))
    return answers


def problems(findings, key):
    return [(each.status, each.data[key]) for each in findings if each.status in (Status.WARN, Status.FAIL)]


def by_peers(snapshots):
    count = len(snapshots)
    nodes = [Node(name=name, rank=int(name[1:]), traits=launch_traits(data)) for name, data in snapshots.items()]
    roster = Roster(nodes=tuple(nodes), leader="n0", fewest=count, most=count)
    return problems(peers(Peers(master="n0:29500", roster=roster), job_on(count)), "nodes")


def by_fleet(snapshots, job):
    return problems(odd_nodes(answers_of(snapshots), job, asked=len(snapshots)), "hosts")


def by_compare(snapshots):
    return problems(compare({name: profile_of(restore(data)) for name, data in snapshots.items()}), "hosts")


@pytest.mark.parametrize(("count", "odd"), [(3, 0), (3, 2), (2, 1)])
@pytest.mark.parametrize(
    ("changes", "variables", "status"),
    [
        ({"driver__gpus__driver": "535.104.05"}, {}, Status.WARN),
        ({"driver__gpus__devices": GPUS[:7]}, {}, Status.WARN),
        ({"torch__version": "2.6.0"}, {}, Status.WARN),
        ({"nccl__library__version": [2, 20, 5]}, {}, Status.WARN),
        (NEW_NCCL, {}, Status.FAIL),
        ({}, {"NCCL_ALGO": "Tree"}, Status.WARN),
    ],
)
def test_peers_fleet_and_compare_name_the_same_node(count, odd, changes, variables, status):
    snapshots = machines(count, odd, changes, variables)
    assert by_peers(snapshots) == by_fleet(snapshots, job_on(count)) == [(status, [f"n{odd}"])]
    assert by_compare(snapshots) == by_fleet(snapshots, None) == [(Status.WARN, [f"n{odd}"])]


def test_in_a_tie_all_name_the_node_that_lost_a_gpu():
    snapshots = machines(2, 0, {"driver__gpus__devices": GPUS[:7]})
    assert by_peers(snapshots) == by_fleet(snapshots, job_on(2)) == by_compare(snapshots) == [(Status.WARN, ["n0"])]


def test_in_a_tie_no_limit_is_more_than_any():
    assert by_compare(machines(2, 0, {"limits__memlock": 2**23})) == [(Status.WARN, ["n0"])]


@pytest.mark.parametrize("name", ["NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_DEBUG", "NCCL_TOPO_FILE", "CUDA_HOME"])
def test_none_minds_a_nodes_own_settings(name):
    snapshots = machines(3, 1, {}, {name: "own"})
    assert by_peers(snapshots) == by_fleet(snapshots, job_on(3)) == by_compare(snapshots) == []


def test_compare_minds_the_variables_of_torch_too():
    assert by_compare(machines(3, 1, {}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})) == [(Status.WARN, ["n1"])]


def test_a_job_is_compared_across_kinds_of_gpu():
    hopper = {"driver__gpus__devices": [gpu | {"name": "H100"} for gpu in GPUS]}
    snapshots = machines(3, 2, hopper | NEW_NCCL)
    assert by_peers(snapshots) == by_fleet(snapshots, job_on(3)) == [(Status.FAIL, ["n2"])]


@pytest.mark.parametrize("nodes_of_job", [2, 8])
def test_fleet_only_warns_of_a_node_that_the_job_may_not_get(nodes_of_job):
    assert by_fleet(machines(3, 2, NEW_NCCL), job_on(nodes_of_job)) == [(Status.WARN, ["n2"])]


def test_a_nodes_own_warning_does_not_hide_a_fatal_difference():
    differences = odd_nodes(answers_of(machines(2, 1, NEW_NCCL)), job_on(2), asked=2)
    findings = fold_findings({"n0": (), "n1": (warned("a risk", check="nccl", fix="Mend it."),)}, differences)
    assert [each.summary for each in findings if each.status is Status.FAIL] == [
        "n1: NCCL 2.27.5, not 2.21.5",
        "1 of 2 nodes to leave out: n1",
    ]


def test_a_node_that_told_no_traits_is_unknown():
    answers = answers_of(machines(3, 0, {}))
    answers["n1"] = replace(answers["n1"], traits={})
    [finding] = odd_nodes(answers, job_on(3), asked=3)
    assert (finding.status, finding.data["hosts"]) == (Status.UNKNOWN, ["n1"])
