"""verl's workers against a Ray cluster, whose dashboard a server on loopback stands in for."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from preflight.core.findings import Status
from preflight.facts.gpus import Gpus
from preflight.facts.request import Options
from preflight.inspection import prepare

ADDRESS = "127.0.0.1:16379"


class Dashboard(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append(dict(self.headers))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def dashboard():
    """A server, and a process whose command line says where it listens, as Ray's does."""
    with HTTPServer(("127.0.0.1", 0), Dashboard) as server:
        server.status, server.headers = 200, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        flags = ["ray/dashboard.py", "--host=0.0.0.0", f"--port={server.server_port}", f"--gcs-address={ADDRESS}"]
        waits = [sys.executable, "-c", "import sys; print(flush=True); sys.stdin.read()", *flags]
        with subprocess.Popen(waits, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            yield server
        server.shutdown()


def nodes(*gpus):
    listed = [{"state": "ALIVE", "resources_total": {"GPU": float(each)} if each else {}} for each in gpus]
    listed.append({"state": "DEAD", "resources_total": {"GPU": 64.0}})
    return {"data": {"result": {"total": len(listed), "result": listed}}}


def judge(folder, address=ADDRESS):
    line = ["python", "-m", "verl.trainer.main_ppo", "trainer.nnodes=2", "trainer.n_gpus_per_node=4"]
    env = {"RAY_ADDRESS": address, "RAY_AUTH_TOKEN": "secret", "http_proxy": "http://127.0.0.1:1"}
    options = Options(only=("gpu-count",), offline=True)
    (finding,) = prepare(line, options, env=env, cwd=folder, given={Gpus: Gpus()}).report().findings
    return finding


@pytest.mark.parametrize(
    ("gpus", "status", "said"),
    [
        ((0, 4, 4), Status.PASS, "8 workers on the Ray cluster's 8 GPUs"),
        ((8,), Status.PASS, "8 GPUs"),
        ((4, 2), Status.WARN, "trainer.nnodes=1"),
        ((3, 3, 3), Status.WARN, "trainer.n_gpus_per_node=3"),
        ((0,), Status.WARN, "ray start --address"),
    ],
)
def test_workers_are_counted_against_the_living_nodes(dashboard, tmp_path, gpus, status, said):
    dashboard.body = nodes(*gpus)
    finding = judge(tmp_path)
    assert finding.status is status
    assert said in f"{finding.summary} {finding.fix}"
    assert "secret" not in str(dashboard.headers)


@pytest.mark.parametrize(("status", "body", "said"), [(401, {}, "token"), (200, [1], "no list"), (500, {}, "no list")])
def test_a_dashboard_that_tells_nothing_leaves_it_unknown(dashboard, tmp_path, status, body, said):
    dashboard.status, dashboard.body = status, body
    finding = judge(tmp_path)
    assert finding.status is Status.UNKNOWN
    assert said in finding.summary


def test_another_clusters_dashboard_is_not_asked(dashboard, tmp_path):
    assert judge(tmp_path, "127.0.0.1:16380").status is Status.UNKNOWN
    assert dashboard.headers == []


def test_offline_asks_no_other_host(tmp_path):
    assert "--offline" in judge(tmp_path, "127.0.0.2:6379").summary
