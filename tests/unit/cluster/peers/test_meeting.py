"""The meeting's rules, with nodes as threads and a dictionary for torch's store. test_many_nodes has the real thing."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from preflight.cluster.peers import meeting as rules
from preflight.cluster.peers.meeting import Meeting
from preflight.cluster.peers.sockets import partners
from preflight.cluster.peers.store import Store
from preflight.cluster.peers.vote import take_vote
from preflight.cluster.progress import Progress
from preflight.core.findings import failed
from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Launcher
from preflight.facts.peers import Node, Vote

STATIC = Job(launcher=Launcher(name="torchrun"), nnodes=3, min_nodes=3)
ELASTIC = replace(STATIC, rendezvous="c10d", min_nodes=2)


class Server:
    def __init__(self):
        self.keys, self.lock, self.open = {"leader": ""}, threading.Lock(), True


class Client:
    """Answers as programs/store.py does."""

    def __init__(self, server, serves):
        self.server, self.serves, self.pulse = server, serves, None

    def send(self, call):
        name, *arguments = call
        keys, value = self.server.keys, None
        with self.server.lock:
            if name == "read":
                value = [keys.get(key) for key in arguments[0]]
            elif name == "write":
                keys[arguments[0]] = arguments[1]
            elif name == "add":
                value = keys[arguments[0]] = keys.get(arguments[0], 0) + arguments[1]
            elif name == "size":
                value = len(keys)
            else:
                self.pulse = arguments[0]
            if self.pulse:
                keys[self.pulse] = str(time.monotonic())
            self.reply = {"value": value} if self.server.open else {"error": "closed"}

    def receive(self, until):
        return self.reply

    def close(self, patience):
        self.server.keys[self.pulse] = "gone"
        self.server.open &= not self.serves


def arrive(server, job, number, patience=60):
    now = time.monotonic()
    meeting = Meeting(Store(Client(server, number == 0), now + 90), number == 0, now + 90)
    node = Node(name=f"node{number}", rank=number if job.rendezvous == "static" else None)
    return meeting, meeting.gather(job, node, now + patience, Progress())


def together(count, work):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_one_blocker_reaches_64_nodes_and_none_leaves_before_the_store_closes():
    server, job = Server(), replace(STATIC, nnodes=64)
    blocker = failed("/dev/shm has 64 MiB", fix="Enlarge it.", check="shm")

    def node(number):
        meeting, roster = arrive(server, job, number)
        assert meeting.exchange("step", number) == list(range(64))
        vote = take_vote(meeting, roster, [blocker] * (number in (7, 40)))
        assert not server.open
        return [(each.check, each.nodes) for each in vote.objections]

    assert together(64, node) == [[] if n in (7, 40) else [("shm", ("node7", "node40"))] for n in range(64)]


def test_the_least_patient_node_ends_the_wait():
    server = Server()
    rosters = together(2, lambda number: arrive(server, STATIC, number, patience=(60, 0.3)[number])[1])
    assert rosters[0] == rosters[1] and not rosters[0].complete and rosters[0].waited < 50


def test_an_elastic_launch_goes_ahead_after_the_last_call_and_a_latecomer_obeys(monkeypatch):
    monkeypatch.setattr(rules, "LAST_CALL", 0.2)
    server, closed, late = Server(), threading.Event(), threading.Event()

    def node(number):
        assert number < 2 or closed.wait(60)
        meeting, roster = arrive(server, ELASTIC, number)
        (closed if number < 2 else late).set()
        assert late.wait(60) and roster.complete and len(roster.nodes) == 2
        vote = take_vote(meeting, roster, [failed("no", fix="", check="shm")] * (number == 1))
        return meeting.seat, len(vote.objections)

    assert together(3, node) == [(0, 1), (1, 0), (None, 1)]


def test_a_node_that_is_started_again_is_no_repeated_rank():
    server, restarted = Server(), threading.Event()

    def node(number):
        if number == 1:
            first = Meeting(Store(Client(server, False), time.monotonic() + 90), False, time.monotonic() + 90)
            first.store.put(f"node/{first._ticket}", [{"name": "node1", "rank": 1}, 60, 90])
            first.store.close()
            restarted.set()
        assert restarted.wait(60)
        return [node.rank for node in arrive(server, STATIC, number)[1].nodes]

    assert together(3, node) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("troubled", [0, 2])
def test_our_own_trouble_on_one_node_stops_none(troubled):
    server = Server()

    def node(number):
        meeting, roster = arrive(server, STATIC, number)
        if number != troubled:
            with pytest.raises(Unavailable, match="did not take part"):
                meeting.exchange("step", number)
        return take_vote(meeting, roster, [])

    assert together(3, node) == [Vote()] * 3


@pytest.mark.parametrize(("job", "enough"), [(STATIC, False), (ELASTIC, True)])
def test_a_node_that_falls_silent_is_lost(job, enough, monkeypatch):
    server, met = Server(), threading.Barrier(3, action=lambda: monkeypatch.setattr(rules, "SILENCE", 3))

    def node(number):
        meeting, roster = arrive(server, job, number)
        met.wait()
        return take_vote(meeting, roster, []) if number < 2 else None

    assert together(3, node)[:2] == [Vote(lost=("node2",), enough=enough)] * 2


def test_a_lost_leader_stops_the_rest():
    server, met = Server(), threading.Barrier(3)

    def node(number):
        meeting, roster = arrive(server, STATIC, number)
        met.wait()
        return take_vote(meeting, roster, []) if number else meeting.store.close()

    assert together(3, node)[1:] == [Vote(lost=("node0",), enough=False)] * 2


@pytest.mark.parametrize("nodes", [2, 9, 10, 64, 1000])
def test_each_node_calls_few_others_but_every_node_is_called(nodes):
    calls = [partners(me, nodes) for me in range(nodes)]
    assert max(map(len, calls)) <= 8
    for me, called in enumerate(calls):
        assert me not in called and {0, (me + 1) % nodes, (me - 1) % nodes} - {me} <= set(called)
