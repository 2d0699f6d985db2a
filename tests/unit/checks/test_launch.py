"""The `launch` check stops no healthy command, and its rules hold behind a framework's."""

import shlex
from pathlib import Path

import pytest

from preflight import Status
from preflight.core.plugins import Unavailable
from preflight.facts.command import Executable
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.host import Login
from preflight.facts.job import ScriptFile
from preflight.facts.python import Package, PythonEnv
from preflight.job.command import read_command
from preflight.job.context import Context, Refused
from preflight.job.frameworks import read_framework_launch
from preflight.job.launchers import read_launch
from preflight_checks.launch import launcher_accepts, survives_logout
from preflight_checks.launch.files import launcher_exists, script_exists


def read(line, cwd=Path("/nowhere"), **versions):
    command, environ = read_command(shlex.split(line), {"HOME": str(cwd)}, cwd)
    packages = {name: Package(version) for name, version in versions.items()}
    python = PythonEnv(executable=Path(), prefix=Path(), python=(3, 11), packages=packages, paths=(cwd,))
    gpus = Gpus(devices=tuple(Gpu(index=index) for index in range(8)))
    context = Context(environ=environ, python=python, gpus=gpus, hostname="node1")
    return command, read_framework_launch(command.inner, context) or read_launch(command.inner, context)


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("torchrun a.py", True),
        ("torchrun --signals_to_handle SIGTERM a.py", False),
        ("torchrun --signals_to_handle SIGTERM,SIGHUP a.py", True),
        ("accelerate launch a.py", True),
        ("accelerate launch --main_process_port 0 a.py", True),
        ("accelerate launch --use_fsdp --num_processes 1 a.py", True),
        ("accelerate launch --num_processes 1 a.py", False),
        ("accelerate launch --use_deepspeed --num_machines 2 --deepspeed_hostfile two a.py", False),
        ("llamafactory-cli train a.yaml", True),
        ("env CUDA_VISIBLE_DEVICES=0 llamafactory-cli train a.yaml", False),
        ("env PET_SIGNALS_TO_HANDLE=SIGTERM llamafactory-cli train a.yaml", False),
        ("env NPROC_PER_NODE=2 swift sft --model m", True),
        ("swift sft --model m", False),
        ("axolotl train a.yaml", True),
        ("trl sft --model_name_or_path m", True),
        ("tune run --nproc_per_node 2 full_finetune_distributed --config a.yaml", True),
        ("litgpt finetune_lora m --devices 2", False),
    ],
)
def test_nohup_is_no_help_wherever_the_agent_runs(tmp_path, line, warns):
    (tmp_path / "two").write_text("node1 slots=8\nnode2 slots=8\n")
    command, launch = read(f"nohup {line}", tmp_path)
    assert bool(list(survives_logout(command, launch, Login(terminal=True, ignores_hangup=False)))) == warns


@pytest.mark.parametrize("line", ["NPROC_PER_NODE=2 swift sft --model m", "trl sft --rdzv_backend c10d"])
def test_the_address_for_torchrun_reaches_it_behind_a_framework(line):
    _, launch = read(f"PET_LOCAL_ADDR=127.0.0.1 {line}", torch="2.13.0")
    assert (launch.job.rendezvous, launch.job.local_addr) == ("c10d", "127.0.0.1")


def test_a_pass_does_not_vouch_for_a_frameworks_keys():
    (finding,) = launcher_accepts(*read("trl sft --no_such_key 1"), None)
    assert "not all of its settings were checked" in finding.summary


@pytest.mark.parametrize(
    ("line", "versions"),
    [
        ("torchrun --nproc 2 a.py", {"torch": "1.13.1"}),
        ("python --check-hash-based-pycs never a.py", {}),
        ("exec numactl -P 0,1 torchrun a.py", {}),
        ("deepspeed -H two --no_ssh a.py", {"deepspeed": "0.14.4"}),
        ("accelerate launch --config_file unquoted.yaml a.py", {"accelerate": "1.16.0"}),
        ("accelerate launch --config_file template.yaml a.py", {"accelerate": "1.16.0"}),
        ("accelerate launch --config_file newer.yaml a.py", {"accelerate": "9.0.0"}),
        ("accelerate launch --use_deepspeed --num_machines 2 --num_processes 1 --deepspeed_hostfile two a.py", {}),
    ],
)
def test_healthy_lines(tmp_path, line, versions):
    (tmp_path / "two").write_text("node1 slots=8\nnode2 slots=8\n")
    (tmp_path / "unquoted.yaml").write_text("distributed_type: NO\nnum_processes: 1\n")
    (tmp_path / "template.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2\nmachine_rank: $RANK\n")
    (tmp_path / "newer.yaml").write_text("distributed_type: BRAND_NEW\nnum_processes: 2\n")
    _, launch = read(line, tmp_path, **versions)
    assert (launch.job.program.script, launch.problems) == ("a.py", ())


def install(site, name, text):
    (site / name).parent.mkdir(parents=True)
    (site / name).write_text(text)


def test_a_fork_may_declare_more_flags(tmp_path):
    install(tmp_path, "deepspeed/launcher/runner.py", 'parser.add_argument("-a",\n "--account")\nrun(["--other"])')
    with pytest.raises(Unavailable, match="--account"):
        read("deepspeed --account me a.py", tmp_path, deepspeed="0.12.4")
    with pytest.raises(Refused, match="no flag --other"):
        read("deepspeed --other me a.py", tmp_path, deepspeed="0.12.4")


def test_a_fork_may_declare_more_keys(tmp_path):
    (tmp_path / "a.yaml").write_text("distributed_type: 'NO'\nvendor_config: {}\n")
    line = "accelerate launch --config_file a.yaml a.py"
    with pytest.raises(Refused, match="vendor_config"):
        read(line, tmp_path, accelerate="1.0.0")
    install(tmp_path, "accelerate/commands/config/config_args.py", "class ClusterConfig:\n    vendor_config: dict\n")
    assert read(line, tmp_path, accelerate="1.0.0")[1].job


@pytest.mark.parametrize(
    ("line", "statuses"),
    [
        ("uv run --no-sync a.py", []),
        ("uv run --no-sync -m package.train", []),
        ("poetry run train", [Status.UNKNOWN]),
        ("source go.sh", [Status.UNKNOWN]),
        ("timeout -vk 5 2h torchrun a.py", [Status.UNKNOWN]),
        ("time -vo times torchrun a.py", [Status.UNKNOWN]),
        ("nohup torchrn a.py", [Status.FAIL]),
        ("uv run --no-sync torchrun a.py", [Status.FAIL]),
    ],
)
def test_a_word_that_is_not_on_path(line, statuses):
    command, _ = read_command(shlex.split(line), {}, Path("/"))
    missing = Executable(name=command.inner[0], path=None, exists=False)
    python = PythonEnv(executable=Path(), prefix=Path(), python=(3, 11))
    assert [finding.status for finding in launcher_exists(missing, command, python)] == statuses


@pytest.mark.parametrize(("hosts", "status"), [("node1", Status.FAIL), ("node3", Status.WARN)])
def test_the_script_may_be_on_the_hosts_only(tmp_path, hosts, status):
    (tmp_path / "two").write_text(f"{hosts} slots=8\nnode2 slots=8\n")
    command, launch = read("deepspeed -H two a.py", tmp_path)
    file = ScriptFile(name="a.py", folder="/", exists=False, usable=False)
    assert [finding.status for finding in script_exists(file, launch, command)] == [status]
