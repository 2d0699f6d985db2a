"""What nodes tell each other, and how `peers` judges it."""

import contextlib
import json
import socket
from dataclasses import replace

import pytest

from preflight.cluster import traits
from preflight.cluster.live.remedies import remedies
from preflight.cluster.peers import sockets
from preflight.cluster.peers.endpoints import endpoints
from preflight.core.findings import Status
from preflight.facts.job import Job, Launcher, Program
from preflight.facts.model import Model
from preflight.facts.nccl import NcclSettings
from preflight.facts.network import Interface, Interfaces, Lookup
from preflight.facts.peers import Endpoint, Link, Node, Objection, Peers, Roster, Vote
from preflight.facts.rehearsal import Attempt, Rank, Rehearsal, Transport
from preflight.facts.request import Environ
from preflight.probes.peers import _absent
from preflight.verdict import Circumstances, settle
from preflight_checks.peers import one_verdict, peers

JOB = Job(launcher=Launcher(name="torchrun"), nnodes=3, min_nodes=3)
LO = Interface(name="lo", addresses=("127.0.0.1/8",), mtu=65536)
VPN = Interface(name="tailscale0", addresses=("100.64.0.1/32",), mtu=1280)
ETH = Interface(name="eth0", addresses=("10.0.0.1/24", "fd00::1/64"), mtu=9000)
INTERFACES = Interfaces(all=(LO, VPN, ETH))


def roster(*each):
    nodes = tuple(Node(name=f"gpu{rank}", rank=rank, traits=traits) for rank, traits in enumerate(each))
    return Roster(nodes=nodes, leader="gpu0", fewest=3, most=3)


def judged(*each, rehearsal=None, **fields):
    findings = peers(Peers(master="gpu0:29500", roster=roster(*each), **fields), JOB)
    return settle(findings, Circumstances(rehearsal=rehearsal))


def nccl(**values):
    return Transport(backend="nccl", settings=NcclSettings(values=values), nccl=(2, 27, 5), towards_master=ETH)


@pytest.mark.parametrize(
    ("subject", "name", "usual", "odd", "status"),
    [
        ("nccl", "NCCL", "2.21.5", "2.27.5", Status.FAIL),
        ("nccl", "NCCL", "2.21.5", "2.20.5", Status.WARN),
        ("rendezvous", "--rdzv-id", "17", "4242", Status.FAIL),
        ("driver", "the driver", "550.54", "535.104", Status.WARN),
        ("gpus", "the GPU count", "8", "7", Status.WARN),
        ("mtu", "the MTU", "9000", "1500", Status.WARN),
    ],
)
def test_the_odd_node_is_named(subject, name, usual, odd, status):
    [finding] = judged({subject: {name: odd}}, {subject: {name: usual}}, {subject: {name: usual}})
    assert (finding.status, finding.summary) == (status, f"{name} differs on gpu0: {odd}, not {usual}")


def test_what_one_node_did_not_see_is_no_difference():
    assert [finding.status for finding in judged({"driver": {"the driver": "550"}}, {}, {})] == [Status.PASS]


def test_only_settings_that_must_match_are_compared():
    own = {"NCCL_SOCKET_IFNAME": "eth1", "NCCL_IB_HCA": "mlx5_2", "NCCL_DEBUG": "INFO"}
    plain, local, tree = (traits.of_gpus(nccl(**values), None) for values in ({}, own, {"NCCL_ALGO": "Tree"}))
    assert [finding.summary for finding in judged(plain, local, tree)] == ["NCCL_ALGO differs on gpu2: Tree, not unset"]


def test_the_job_is_compared_by_content_and_without_secrets(tmp_path):
    def told(folder, text, *arguments):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.py").write_text(text)
        job = replace(JOB, program=Program(script=f"{folder}/train.py", arguments=arguments))
        return traits.fit_to_send(traits.of_job(job, Environ(cwd=tmp_path)), job)

    first = told("a", "x", "--lr", "1", "--node_rank=0", "--hf_token", "hunter22", "--data", "https://u:hunter22@h/d")
    same = told("b", "x", "--lr=1", "--node_rank=1", "--hf_token", "other333", "--data", "https://u:other333@h/d")
    assert first == same and "hunter22" not in json.dumps(first)
    [finding] = judged(first, same, told("c", "y", "--lr", "2", "--data", "https://u:p@h/d"))
    assert finding.data == {"differs": ["--lr", "the script"], "nodes": ["gpu2"]}


def test_an_unfinished_copy_of_the_model_is_named_but_one_yet_to_be_downloaded_is_not():
    whole = Model(name="m", origin="folder", config={"hidden_size": 8}, shards=(5000, 3000))
    short, absent = replace(whole, shards=(5000,)), replace(whole, origin="hub", shards=())
    assert judged(*map(traits.of_model, (whole, whole, short)))[0].data["differs"] == ["the model's weights"]
    assert judged(*map(traits.of_model, (whole, whole, absent)))[0].status is Status.PASS


def test_slurm_names_the_absent_node():
    job = replace(JOB, env={"SLURM_JOB_NODELIST": "gpu[0-2]"})
    assert _absent(job, roster({}, {})) == ("gpu2",)
    assert _absent(replace(job, env={"SLURM_JOB_NODELIST": "gpu[0-7]"}), roster({}, {})) == ()
    assert judged({}, {}, absent=("gpu2",))[0].summary.startswith("gpu2 did not arrive")


@pytest.mark.parametrize(
    ("transport", "expected"),
    [
        (nccl(), [("nccl", "100.64.0.1", True, "eth0")]),
        (nccl(NCCL_SOCKET_IFNAME="eth"), [("nccl", "10.0.0.1", True, None)]),
        (nccl(NCCL_SOCKET_FAMILY="AF_INET6"), [("nccl", "fd00::1", True, None)]),
        (nccl(NCCL_SOCKET_IFNAME="ib0"), [("nccl", "", True, "eth0")]),
        (replace(nccl(), scripted=("NCCL_SOCKET_IFNAME",)), [("nccl", "100.64.0.1", False, "eth0")]),
        (replace(nccl(), backend="gloo"), [("gloo", "127.0.1.1", True, "eth0")]),
        (
            replace(nccl(NCCL_SOCKET_IFNAME="eth0"), env={"GLOO_SOCKET_IFNAME": "lo"}),
            [("nccl", "10.0.0.1", True, None), ("gloo", "127.0.0.1", False, "eth0")],
        ),
    ],
)
def test_where_the_job_will_listen(transport, expected):
    found = endpoints(JOB, transport, INTERFACES, Lookup(name="gpu0", addresses=("127.0.1.1",)))
    assert [(each.purpose, each.address, each.needed, each.better) for each in found] == expected


def test_remedies_leave_out_what_the_job_has_already():
    def tried(transport, spanning):
        return [f"{each.name}={each.value}" for each in remedies(transport, INTERFACES, spanning, not spanning)]

    assert tried(nccl(NCCL_IB_DISABLE="1"), True)[:2] == ["NCCL_SOCKET_IFNAME=eth0", "NCCL_P2P_DISABLE=1"]
    assert tried(nccl(NCCL_SOCKET_IFNAME="eth0"), True)[0] == "NCCL_IB_DISABLE=1"
    assert tried(nccl(), False)[::3] == ["NCCL_P2P_DISABLE=1", "NCCL_SOCKET_IFNAME=lo"]


def test_an_address_that_leads_to_another_machine_is_not_open(monkeypatch):
    with contextlib.closing(sockets.Listener("a")) as listener:
        assert sockets.obstacle_to("127.0.0.1", listener.port, "a") is None
        assert sockets.obstacle_to("127.0.0.1", listener.port, "b") == "stranger"
    monkeypatch.setattr(sockets, "CONNECT_TIMEOUT", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert sockets.obstacle_to(*mute.getsockname(), "a") == "stalled"


def test_a_rehearsal_across_the_nodes_overrules_a_broken_direction():
    link = Link(
        source="gpu1", target="gpu2", endpoint=Endpoint(purpose="nccl", address="10.0.0.3"), obstacle="filtered"
    )
    attempt = Attempt(ranks=(Rank(rank=0, host="gpu0", stage="done"),), seconds=1)
    proof = Rehearsal(backend="nccl", world_size=3, nodes=3, whole_job=True, attempts=(attempt,))
    for rehearsal, status in ((None, Status.FAIL), (replace(proof, nodes=1), Status.FAIL), (proof, Status.WARN)):
        [finding] = judged({}, {}, {}, broken=(link,), tried=6, rehearsal=rehearsal)
        assert (finding.status, finding.summary) == (status, "gpu1 can't connect to gpu2")


@pytest.mark.parametrize(
    ("purpose", "directions", "status"),
    [
        ("gloo", [(1, 2)], Status.WARN),
        ("gloo", [(1, 2), (2, 1)], Status.FAIL),
        ("nccl", [(0, 2)], Status.FAIL),
        ("nccl", [(3, 0)], Status.FAIL),
        ("nccl", [(2, 3)], Status.FAIL),
        ("nccl", [(1, 3)], Status.WARN),
    ],
)
def test_only_a_direction_that_the_backend_must_open_fails(purpose, directions, status):
    endpoint = Endpoint(purpose=purpose, address="10.0.0.3")
    broken = tuple(
        Link(source=f"gpu{a}", target=f"gpu{b}", endpoint=endpoint, obstacle="filtered") for a, b in directions
    )
    assert [finding.status for finding in judged({}, {}, {}, {}, broken=broken, tried=12)] == [status]


def test_a_failed_rehearsal_settles_a_one_way_block():
    link = Link(source="gpu1", target="gpu2", endpoint=Endpoint(purpose="gloo", address="a"), obstacle="filtered")
    attempt = Attempt(ranks=(Rank(rank=0, host="gpu0", stage="process group"),), seconds=1)
    hung = Rehearsal(backend="gloo", world_size=3, nodes=3, whole_job=True, attempts=(attempt,))
    assert judged({}, {}, {}, broken=(link,), tried=6, rehearsal=hung)[0].status is Status.FAIL


@pytest.mark.parametrize(("odd", "status"), [("1:3", Status.WARN), ("4:4", Status.FAIL), ("3", Status.FAIL)])
def test_elastic_ranges_may_differ_where_they_overlap(odd, status):
    each = ({"rendezvous": {"the number of nodes": value}} for value in (odd, "2:3", "2:3"))
    assert [finding.status for finding in judged(*each)] == [status]


def test_another_node_s_fault_does_not_drain_this_one():
    objection = Objection(
        check="gpu-health", status=Status.FAIL, summary="GPU 3 is lost", fault="node", nodes=("gpu2",)
    )
    [finding] = one_verdict(Vote(objections=(objection,)))
    assert finding.status is Status.FAIL and finding.fault == "environment" and "GPU 3 is lost" in finding.cause
