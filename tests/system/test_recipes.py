"""The recipes in examples/, each run as far as it can be without a GPU, Docker or Kubernetes."""

import configparser
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import rig
from tests.support.daemons import SLURM, start_slurm, wait_for
from tests.support.hosts import cluster
from tests.support.running import ROOT

EXAMPLES = ROOT / "examples"
BIN = Path(sys.executable).parent
INSTALL = f"mount -t tmpfs bin /usr/local/bin; ln -s {rig.PROGRAM} /usr/local/bin/"  # where the recipes expect it
LOST_GPU = {"gpu_faults": {"5": {"lost": True}}}
BUSY = {"shm": "64MiB", "processes": [{"kind": "job", "port": 29500, "holds": "78GiB"}]}

TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(f"sum {total.item():.0f}", flush=True)
dist.destroy_process_group()
"""


def on_gpu_node(line, **changes):
    if reason := rig.obstacle():
        pytest.skip(reason)
    return rig.enter(rig.resolve({"like": "a100-node", **changes}), line, capture_output=True)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs the program {program}")


def test_the_sbatch_script_launches_on_all_nodes_or_on_none(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    with cluster(3, needs=SLURM) as (login, *nodes):
        env = start_slurm(login, nodes, tmp_path / "slurm")
        env |= {"PATH": f"{BIN}:{env['PATH']}", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"}

        def submit(log):
            words = ("sbatch", "--parsable", f"--output={log}", EXAMPLES / "slurm/finetune.sbatch", "train.py")
            job = login.run(*words, env=env, cwd=tmp_path).stdout.strip()

            def ended():
                record = login.run("scontrol", "show", "job", job, env=env).stdout
                return ("=COMPLETED" in record or "=FAILED" in record) and record

            return wait_for(ended, "the job", 300), (tmp_path / log).read_text()

        record, log = submit("healthy.log")
        assert ("ExitCode=0:0" in record, log.count("sum 2")) == (True, 2), log
        nodes[1].sh("ip link set eth0 down; ip link set eth0 name ens1 up")
        record, log = submit("renamed.log")
        assert ("ExitCode=125:0" in record, log.count("sum 2")) == (True, 0), log
        assert "GLOO_SOCKET_IFNAME" in log


def test_the_prolog_drains_only_the_sick_node(tmp_path):
    """node2 is healthy, node3 lacks its GPUs, node4 has a typo in its settings, and node5's preflight is broken."""
    with cluster(5, needs=SLURM) as (login, *nodes):
        for node, setting in zip(nodes, ("", "expect-gpus = 999", "expect-gpsu = 999", ""), strict=True):
            layers = "lowerdir=/etc,upperdir=/mnt/upper,workdir=/mnt/work"
            node.sh("mount -t tmpfs etc /mnt; mkdir /mnt/upper /mnt/work; cp /etc/hosts /etc/resolv.conf /mnt/upper")
            node.sh(f"mount -t overlay -o {layers} etc /etc; echo '{setting}' > /etc/preflight.toml; {INSTALL}")
        nodes[3].sh("ln -sf /bin/false /usr/local/bin/preflight")
        env = start_slurm(login, nodes, tmp_path, f"Prolog={EXAMPLES}/slurm/prolog.sh\n")
        for node in nodes:
            login.run("sbatch", f"--nodelist={node.name}", "--wrap", f"touch {node.name}.ran", env=env, cwd=tmp_path)
        wait_for(lambda: len(list(tmp_path.glob("*.ran"))) == 3, "three jobs")
        drained = wait_for(lambda: login.run("sinfo", "-hR", "--format=%N %E", env=env).stdout, "a drained node")
    assert drained.startswith("node3 preflight: gpu-count: ")
    assert (drained.count("\n"), "999" in drained, (tmp_path / "node3.ran").exists()) == (1, True, False)


@pytest.mark.parametrize(("changes", "code", "start"), [(LOST_GPU, 2, "CRITICAL - gpu-health"), (BUSY, 0, "OK")])
def test_the_nhc_line_fails_only_a_sick_node(changes, code, start):
    words = shlex.split((EXAMPLES / "nhc.conf").read_text(), comments=True)
    command = shlex.join(words[words.index("/usr/local/bin/preflight") :])
    done = on_gpu_node(f"{INSTALL}; {command} --timeout 60", **changes)
    assert (done.returncode, done.stdout.startswith(f"PREFLIGHT {start}")) == (code, True)


def test_the_kubernetes_job_stops_with_its_code_and_a_message_that_fits():
    job = yaml.safe_load((EXAMPLES / "kubernetes-job.yaml").read_text())["spec"]
    (trainer,) = job["template"]["spec"]["containers"]
    line, pod = shlex.join(trainer["command"]), {"KUBERNETES_SERVICE_HOST": "10.77.0.9", "PREFLIGHT_TIMEOUT": "60"}
    size = job["template"]["spec"]["volumes"][0]["emptyDir"]["sizeLimit"] + "B"
    assert "LAUNCHED" in on_gpu_node(line, env=pod, shm=size).stdout
    stopped = on_gpu_node(line, env=pod, shm="32MiB")
    assert [stopped.returncode] == job["podFailurePolicy"]["rules"][0]["onExitCodes"]["values"]
    assert "emptyDir" in stopped.stderr[-2048:]  # what Kubernetes keeps of the log


def test_the_docker_entrypoint_checks_launchers_only():
    entrypoint = f"PREFLIGHT_TIMEOUT=60 {EXAMPLES}/docker/entrypoint.sh"
    jobs = "; ".join(f"{entrypoint} torchrun --nproc-per-node={ranks} train.py; echo $?" for ranks in (8, 9))
    done = on_gpu_node(f"{jobs}; {entrypoint} echo shell 2>&1")
    assert done.stdout.splitlines() == ["LAUNCHED torchrun --nproc-per-node=8 train.py", "0", "125", "shell"]


@needs("promtool")
def test_the_timers_service_writes_metrics_for_the_alerts():
    unit = configparser.ConfigParser()
    unit.read(EXAMPLES / "node-exporter/preflight.service")
    service = unit["Service"]
    metrics = Path(service["ExecStart"].split()[-1])
    setup = f"{INSTALL}; mount -t tmpfs lib /var/lib; mkdir -p {metrics.parent}"
    done = on_gpu_node(f"{setup}; {service['ExecStart']} --timeout 60; echo $?; cat {metrics.parent}/*", **LOST_GPU)
    code, _, text = done.stdout.partition("\n")
    assert (code, text.count("\npreflight_node_fault 1\n")) == (service["SuccessExitStatus"], 1)
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    subprocess.run(["promtool", "check", "rules", EXAMPLES / "node-exporter/alerts.yaml"], check=True)


def test_the_plugin_works_once_installed(tmp_path):
    source, target = shutil.copytree(EXAMPLES / "plugin", tmp_path / "source"), tmp_path / "target"
    install = ("install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", target, source)
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def check(mount):
        env = os.environ | {"PYTHONPATH": str(target), "SCRATCH_MOUNT": str(mount)}
        words = (rig.PROGRAM, "check", "--only=scratch", "--fault=node", "--format=json", "--timeout=60")
        done = subprocess.run(words, env=env, capture_output=True)
        return done.returncode, json.loads(done.stdout)["verdict"]

    assert [check("/proc"), check(tmp_path), check("")] == [(0, "pass"), (1, "fail"), (0, "skip")]
