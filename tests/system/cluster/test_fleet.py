"""fleet, through a real sshd and a real Slurm on hosts in namespaces."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemons import SLURM, SSH, start_slurm, start_sshd
from tests.support.hosts import cluster
from tests.support.manual import assert_as_shown
from tests.support.running import ROOT

BIN = Path(sys.executable).parent
PREFLIGHT = BIN / "preflight"
PATIENT = ("--timeout", "100")  # all the hosts share this machine's cores

HUB = """
import http.server, os, sys
CONFIG = open(sys.argv[1], "rb").read()
class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        os.write(1, f"{self.client_address[0]}\\n".encode())  # one write, so that two threads' lines never mix
        body = CONFIG if self.path.endswith("/config.json") else b"{}"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
server = http.server.ThreadingHTTPServer(("", 8000), Hub)
print("ready", flush=True)
server.serve_forever()
"""
LISTEN = "import socket, time; s = socket.create_server(('', {})); print(flush=True); time.sleep(600)"


def fleet(login, env, *words, before=(), **options):
    done = login.run(*before, PREFLIGHT, "fleet", "--format", "json", *words, env=env, timeout=400, **options)
    assert done.stdout.startswith("{"), done.stderr
    return done.returncode, json.loads(done.stdout)["findings"]


def having(findings, *statuses, check=None):
    return [each for each in findings if each["status"] in statuses and check in (None, each["check"])]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """node1 is the login node, and node2 to node4 run sshd."""
    with cluster(4, needs=SSH) as hosts:
        env = start_sshd(hosts[1:], tmp_path_factory.mktemp("ssh"))
        yield hosts, env | {"PATH": f"{BIN}:{env['PATH']}"}


def test_among_32_hosts_it_finds_the_small_shm_and_the_one_that_is_down(tmp_path):
    with cluster(32, "gpu{:02}", needs=SSH) as hosts:
        env = start_sshd(hosts, tmp_path)
        hosts[6].sh("mount -o remount,size=64m /dev/shm")
        hosts[18].power_off()
        code, findings = fleet(hosts[0], env, "--nodes", "gpu[01-32]", "--fanout", "8", "--skip", "cpu", *PATIENT)
        table = hosts[0].run(PREFLIGHT, "fleet", "--nodes", "gpu[05-08,19]", "--only", "shm", *PATIENT, env=env).stdout
    assert_as_shown("preflight fleet --nodes 'gpu[05-08,19]' --only shm", table)
    problems = {(each["check"], *each["data"].get("hosts", ())): each for each in having(findings, "warn", "fail")}
    assert problems.keys() == {("shm", "gpu07"), ("fleet", "gpu19"), ("fleet",)}
    assert "64 MiB" in problems["shm", "gpu07"]["summary"]
    assert problems["fleet", "gpu19"]["summary"].startswith("gpu19: unreachable")
    assert "--exclude='gpu[07,19]'" in problems["fleet",]["fix"]
    assert having(findings, "pass", check="stale-processes")[0]["summary"].startswith("gpu[01-18,20-32]: ")
    assert code == 1


def test_a_job_takes_its_folder_its_variables_and_its_odd_words_along(site, tmp_path):
    (login, *_), env = site
    folder, script = tmp_path / "it's 100% $HOME", "tr ain's $(touch made) %host.py"
    folder.mkdir()
    (folder / script).write_text("import torch\n")
    (folder / "hosts").write_text("node2 slots=8\r\nnode3 slots=8\r\n")
    job = ("--", "torchrun", "--nproc-per-node=2", script, "--hub_token", "notARealToken")
    variables = env | {"GLOO_SOCKET_IFNAME": "eth9"}
    code, findings = fleet(login, variables, "--hostfile", "hosts", *PATIENT, *job, cwd=folder)
    (failure,) = having(findings, "fail")
    assert failure["summary"].startswith("node[2-3]: GLOO_SOCKET_IFNAME names eth9")
    assert not having(findings, "warn", "unknown", check="launch")
    assert "notAReal" not in json.dumps(findings)
    assert (code, sorted(each.name for each in folder.iterdir())) == (1, ["hosts", script])


def test_only_the_master_needs_the_port_wherever_it_is_in_the_list(site, tmp_path):
    (login, *nodes), env = site
    (tmp_path / "train.py").write_text("import torch\n")
    for node in nodes:
        node.start(sys.executable, "-c", LISTEN.format(29777)).stdout.readline()
    job = ("srun", "-N3", "torchrun", "--nnodes=3", "--master-addr=node3", "--master-port=29777", "train.py")
    _, findings = fleet(
        login, env, "--nodes", "node[2-4]", "--only", "port,network", *PATIENT, "--", *job, cwd=tmp_path
    )
    problems = [(each["check"], each["data"].get("hosts")) for each in having(findings, "warn", "fail")]
    assert problems == [("port", ["node3"]), ("fleet", None)]


def test_for_a_job_it_compares_what_peers_would(site, tmp_path):
    (login, *_), env = site
    (tmp_path / "train.py").write_text("import torch\n")
    (tmp_path / "varied").write_text(f"""
        export NCCL_DEBUG_SUBSYS=$(hostname)
        [ $(hostname) = node3 ] && export NCCL_ALGO=Tree
        exec {PREFLIGHT} "$@" """)
    remote = ("--remote-command", f"sh {tmp_path}/varied")
    job = ("--", "torchrun", "--nnodes=3", "--master-addr=node2", "train.py")
    _, findings = fleet(login, env, "--nodes", "node[2-4]", *remote, *PATIENT, *job, cwd=tmp_path)
    differences = [each["summary"] for each in findings if "differences" in each["data"]]
    assert differences == ["node3: NCCL_ALGO Tree, not unset"]
    assert not having(findings, "unknown", check="nccl")


def test_only_the_login_node_asks_the_hub(site, tmp_path):
    (login, *_), env = site
    hub = login.start(sys.executable, "-c", HUB, ROOT / "tests/data/models/Qwen--Qwen2.5-0.5B.json")
    assert hub.stdout.readline() == "ready\n"
    (tmp_path / "train.py").write_text("import torch\n")
    variables = env | {"HF_ENDPOINT": f"http://{login.address}:8000", "HF_HOME": str(tmp_path)}
    job = ("--model", "some/model", "--", "torchrun", "train.py")
    _, findings = fleet(login, variables, "--nodes", "node[2-4]", *PATIENT, *job, cwd=tmp_path)
    login.signal(hub, 15)
    assert set(hub.stdout.read().split()) == {login.address}
    assert having(findings, "pass", "warn", check="host-memory")[0]["data"]["hosts"] == ["node2", "node3", "node4"]


def test_a_node_without_a_usable_preflight_is_named_and_not_excluded(site, tmp_path):
    (login, *_), env = site
    (tmp_path / "varied").write_text(f"""
        case $(hostname) in
        node2) exec /nowhere/preflight "$@" ;;
        node3) echo "Error: No such command 'fleet'." >&2; exit 2 ;;
        *) printf 'Welcome {{\\nno newline'; {PREFLIGHT} "$@"; echo Goodbye ;;
        esac""")
    remote = ("--remote-command", f"sh {tmp_path}/varied")
    code, findings = fleet(login, env, "--nodes", "node[2-4]", "--only", "shm", *remote, *PATIENT)
    missing, old = (each["summary"] for each in having(findings, "unknown"))
    assert missing.startswith("node2: preflight is missing")
    assert old.startswith("node3: its preflight is too old")
    assert (code, having(findings, "pass", check="shm")[0]["data"]["hosts"]) == (0, ["node4"])


def test_stuck_refusing_and_misspelt_nodes_are_results(site):
    (login, *_), env = site
    stuck = ("--remote-command", "sleep 60 #", "--timeout", "4")
    _, findings = fleet(login, env, "--nodes", "node[1-2],nod3,nobody@node4", *stuck)
    told = {each["summary"].partition(": ")[0]: (each["status"], each["fault"]) for each in findings}
    assert told == {
        "nobody@node4": ("unknown", None),
        "nod3": ("fail", "job"),
        "node1": ("fail", "node"),
        "node2": ("warn", "environment"),
        "2 of 4 nodes to leave out": ("fail", "environment"),
    }


def test_in_a_slurm_allocation_it_uses_srun(tmp_path):
    with cluster(4, needs=SLURM) as (login, *nodes):
        env = start_slurm(login, nodes, tmp_path)
        nodes[1].sh("mount -o remount,size=64m /dev/shm")
        salloc = ("salloc", "--nodes=3", "--ntasks-per-node=2")
        code, findings = fleet(login, env, "--only", "shm", *PATIENT, before=salloc)
        assert code == 0
        assert [each["summary"] for each in having(findings, "warn", "unknown", "fail")] == [
            "node3: /dev/shm 64 MiB, not 2 GiB",
            "1 of 3 nodes to leave out: node3",
        ]
        assert having(findings, "pass", check="fleet")[0]["summary"] == "3 nodes answered"


def test_in_a_job_with_tasks_per_gpu(tmp_path):
    with cluster(2, needs=SLURM) as (login, node):
        env = start_slurm(login, [node], tmp_path)
        job = ("salloc", "--nodes=1", "env", "SLURM_NTASKS_PER_GPU=1", "SLURM_NTASKS_PER_TRES=1")
        code, findings = fleet(login, env, "--only", "shm", *PATIENT, before=job)
    assert (code, having(findings, "pass", check="fleet")[0]["summary"]) == (0, "1 node answered")


def test_a_node_that_dies_in_the_allocation_does_not_take_the_others_along(tmp_path):
    with cluster(3, needs=SLURM) as (login, *nodes):
        env = start_slurm(login, nodes, tmp_path)
        script = f"echo granted; read go; {PREFLIGHT} fleet --only shm --format json --timeout 60"
        job = login.start("salloc", "--nodes=2", "sh", "-c", script, env=env, stdin=subprocess.PIPE)
        assert job.stdout.readline() == "granted\n"
        nodes[1].power_off()
        findings = json.loads(job.communicate("\n", timeout=120)[0])["findings"]
    assert findings[-1]["data"]["exclude"] == "node3"
    assert having(findings, "pass", check="shm")[0]["data"]["hosts"] == ["node2"]
