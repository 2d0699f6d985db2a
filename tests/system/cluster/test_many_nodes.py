"""--peers on real hosts: torch's store, gloo, torchrun and nftables."""

import importlib.util
import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.hosts import cluster
from tests.support.running import wait_for

BIN = Path(sys.executable).parent
TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print("trained on", int(total))
dist.barrier()
dist.destroy_process_group()
"""
STATIC = "--nnodes={nodes} --node_rank={rank} --master_addr=node1 --master_port=29500"
C10D = "--nnodes={nodes} --rdzv_backend=c10d --rdzv_endpoint=node1:29400"
ONLY_THE_MASTER_PORT = """nft -f - <<END
table inet wall { chain in {
    type filter hook input priority 0; policy drop
    iif lo accept; ct state established accept; tcp dport 29500 accept
}; }
END"""
# Runs in preflight, whose wait for a connection is then no reason for a slow test.
IMPATIENT = (
    "from preflight.cluster.peers import sockets; sockets.CONNECT_TIMEOUT = 3; from preflight.cli import main; main()"
)


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)

    def launch(host, rank, nodes, *options, verb="check", rendezvous=STATIC, timeout=240, **env):
        torchrun = [BIN / "torchrun", *rendezvous.format(nodes=nodes, rank=rank).split(), "train.py"]
        options = ("--peers", f"--timeout={timeout}", *options, *["--format=json"] * (verb == "check"))
        env = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path), "OMP_NUM_THREADS": "1", **env}
        return host.start(sys.executable, "-c", IMPATIENT, verb, *options, "--", *torchrun, env=env, cwd=tmp_path)

    return launch


def outcome(process, check="peers"):
    """The exit code, and each finding of this check as "status: summary"."""
    output, errors = process.communicate(timeout=300)
    assert output, errors
    findings = json.loads(output)["findings"]
    return process.returncode, [f"{each['status']}: {each['summary']}" for each in findings if each["check"] == check]


@pytest.mark.parametrize(("rendezvous", "nodes"), [(STATIC, 4), (C10D, 2)], ids=["static", "c10d"])
def test_the_nodes_meet_and_rehearse_and_the_real_job_follows(launch, rendezvous, nodes):
    with cluster(nodes) as hosts:
        started = [launch(host, n, nodes, "--live", verb="run", rendezvous=rendezvous) for n, host in enumerate(hosts)]
        for process in started:
            output, report = process.communicate(timeout=300)
            assert process.returncode == 0 and f"trained on {nodes}" in output, report
            assert f"{nodes} nodes met; {nodes * (nodes - 1)} directions open on eth0" in report
            assert f"{nodes} gloo ranks on {nodes} nodes" in report
        assert not any(host.processes() for host in hosts)


def test_a_blocker_on_one_node_stops_all_and_a_differing_torch_is_named(launch, tmp_path):
    real, other = Path(importlib.util.find_spec("torch").origin).parent, tmp_path / "other/torch"
    other.mkdir(parents=True)
    for path in real.iterdir():
        if path.name not in ("version.py", "__pycache__"):
            (other / path.name).symlink_to(path)
    (other / "version.py").write_text((real / "version.py").read_text().replace("__version__ = '", "__version__ = '9"))
    with cluster(2) as hosts:
        started = [
            launch(hosts[0], 0, 2, verb="run"),
            launch(hosts[1], 1, 2, "--fail-on=warn", verb="run", PYTHONPATH=other.parent),
        ]
        results = [process.communicate(timeout=300) for process in started]
    assert [process.returncode for process in started] == [125, 125], results
    assert all("torch differs on node2" in report and not output for output, report in results)
    assert "node2 can't launch" in results[0][1]


def test_a_node_s_own_failure_is_named_on_the_others(launch, tmp_path):
    with cluster(2) as hosts:
        hosts[1].sh(f"mount -t tmpfs none {tmp_path}")  # so it lacks the script
        started = [launch(host, rank, 2) for rank, host in enumerate(hosts)]
        (first, said), (second, _) = map(outcome, started)
    assert first == second == 1 and "fail: node2 can't launch: launch" in said


def test_a_firewall_that_opens_only_the_master_port(launch):
    with cluster(2, needs=["nft"]) as hosts:
        for host in hosts:
            host.sh(ONLY_THE_MASTER_PORT)
        for process in [launch(host, rank, 2) for rank, host in enumerate(hosts)]:
            assert outcome(process) == (1, ["fail: 2 of 2 directions between nodes are blocked"])


def test_a_one_way_block_and_a_repeated_rank(launch):
    with cluster(3, needs=["nft"]) as hosts:
        hosts[2].sh(f"""nft 'add table inet wall; add chain inet wall in {{ type filter hook input priority 0; }};
            add rule inet wall in ip saddr {hosts[1].address} ct state new drop'""")
        for process in [launch(host, rank, 3) for host, rank in zip(hosts, (0, 0, 2), strict=True)]:
            said = ["fail: node rank 0 is repeated: node1 and node2", "warn: node2 can't connect to node3"]
            assert outcome(process) == (1, said)


def test_a_gloo_job_survives_a_block_in_one_of_the_two_directions(launch):
    """Which end of a pair connects is gloo's choice, so one of these two jobs trains and the other hangs."""
    with cluster(2, needs=["nft"]) as first, cluster(2, needs=["nft"]) as second:
        started = []
        for hosts, walled in ((first, 0), (second, 1)):
            hosts[walled].sh(ONLY_THE_MASTER_PORT)
            started += [launch(host, rank, 2, verb="run") for rank, host in enumerate(hosts)]
        survivor = wait_for(lambda: next((process for process in started if process.poll() is not None), None), 240)
        output, report = survivor.communicate()
        assert survivor.returncode == 0 and "trained on 2" in output and "can't connect to" in report, report


def test_a_wrong_interface_is_named_and_the_rehearsal_finds_the_right_one(launch, tmp_path):
    with cluster(2) as hosts:
        for number, host in enumerate(hosts, 1):
            host.sh(f"ip link add name docker0 up type bridge; ip address add 172.1{number}.0.1/16 dev docker0")
        started = [launch(host, rank, 2, "--live", GLOO_SOCKET_IFNAME="docker0") for rank, host in enumerate(hosts)]
        for process in started:
            findings = {each["check"]: each for each in json.loads(process.communicate(timeout=300)[0])["findings"]}
            assert findings["peers"]["summary"] == "wrong interface on node1 and node2: docker0 (172.11.0.1)"
            assert findings["peers"]["fix"].endswith("export GLOO_SOCKET_IFNAME=eth0")
            assert findings["collective"]["data"]["remedy"] == "GLOO_SOCKET_IFNAME=eth0"


def test_an_absent_node_and_each_way_of_missing_the_master(launch):
    with cluster(3, needs=["nft"]) as hosts:
        hosts[2].sh(ONLY_THE_MASTER_PORT.replace("29500", "22"))
        conf = " --rdzv_conf=timeout=15"
        ways = {
            STATIC: "node rank 2 did not arrive in",
            STATIC.replace("29500", "29501"): "the master node1:29501 refused connections",
            STATIC.replace("node1", "node3"): "the master node3:29500 is filtered",
            STATIC.replace("node1", "nodeX"): "the master nodeX:29500 does not resolve",
        }
        started = [(launch(hosts[1], 1, 3, rendezvous=way + conf), said) for way, said in ways.items()]
        started.append((launch(hosts[0], 0, 3, rendezvous=STATIC + conf), ways[STATIC]))
        for process, expected in started:
            code, [said] = outcome(process)
            assert code == 1 and said.startswith(f"fail: {expected}")


@pytest.mark.parametrize("victim", [0, 1], ids=["master", "other"])
def test_a_node_killed_during_the_rehearsal(launch, tmp_path, victim):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys, time\n"
        "if sys.orig_argv[-1].endswith('ranks.py'):\n"
        f"    open('{tmp_path}/rehearsing', 'w'); time.sleep(999)\n"
    )
    with cluster(2) as hosts:
        env = [{"PYTHONPATH": tmp_path} if rank == victim else {} for rank in range(2)]
        started = [launch(host, rank, 2, "--live", **env[rank]) for rank, host in enumerate(hosts)]
        while not (tmp_path / "rehearsing").exists():
            assert started[victim].poll() is None
            time.sleep(0.1)
        hosts[victim].signal(started[victim], signal.SIGKILL) if victim else hosts[victim].power_off()
        code, said = outcome(started[1 - victim])
    assert code == 1 and f"fail: node{victim + 1} died or fell silent midway" in said


def test_a_real_launcher_s_store_is_left_as_it_was(launch, tmp_path):
    with cluster(2) as hosts:
        env = {"PATH": os.environ["PATH"], "OMP_NUM_THREADS": "1"}
        real = hosts[0].start(
            BIN / "torchrun", *STATIC.format(nodes=2, rank=0).split(), "train.py", cwd=tmp_path, env=env
        )
        output, report = launch(hosts[1], 1, 2, verb="run").communicate(timeout=300)
        assert "a launcher is already running" in report and "trained on 2" in output
        assert "trained on 2" in real.communicate(timeout=300)[0]


def test_a_launcher_without_the_wrapper_is_noticed(launch, tmp_path):
    with cluster(2) as hosts:
        hosts[1].start(BIN / "torchrun", *STATIC.format(nodes=2, rank=1).split(), "train.py", cwd=tmp_path)
        assert outcome(launch(hosts[0], 0, 2)) == (1, ["fail: node rank 1 launched without --peers"])


def test_a_c10d_launch_whose_first_node_s_name_does_not_resolve(launch):
    with cluster(2) as hosts:
        hosts[1].etc_hosts.write_text(f"127.0.0.1 localhost\n{hosts[1].address} node2\n")
        by_address = C10D.replace("node1", hosts[0].address)
        for process in [launch(host, 0, 2, rendezvous=by_address) for host in hosts]:
            assert outcome(process) == (1, ["fail: others can't reach node1 by its name node1"])
