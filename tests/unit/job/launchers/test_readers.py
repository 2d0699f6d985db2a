"""What the launchers do in the versions that aren't installed here, and with files as people save them."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.core.plugins import Unavailable
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.python import Package, PythonEnv
from preflight.facts.request import Environ
from preflight.job.command import read_command
from preflight.job.context import Context, Refused
from preflight.job.launchers import read_launch
from preflight.job.launchers.edits import spell


def read(line, cwd=Path("/nowhere"), python=(3, 11), **versions):
    command, environ = read_command(shlex.split(line) if isinstance(line, str) else line, {"HOME": str(cwd)}, cwd)
    packages = {name: Package(version) for name, version in versions.items()}
    environment = PythonEnv(executable=Path(), prefix=Path(), python=python, packages=packages)
    gpus = Gpus(devices=tuple(Gpu(index=index) for index in range(8)))
    return read_launch(
        command.inner or ["x"], Context(environ=environ, python=environment, gpus=gpus, hostname="node1")
    )


@pytest.mark.parametrize(
    ("line", "versions", "port", "if_taken"),
    [
        ("torchrun a.py", {"torch": "2.11.0"}, 29500, "fatal"),
        ("torchrun a.py", {"torch": "2.12.0+cu130"}, None, "joins"),
        ("torchrun --nnodes 2 a.py", {"torch": "2.12.0"}, 29500, "fatal"),
        ("torchrun --standalone a.py", {"torch": "2.0.1"}, 29400, "joins"),
        ("torchrun --standalone --master_port 1 a.py", {"torch": "2.1.0"}, None, "joins"),
        ("MASTER_PORT=1 deepspeed a.py", {}, 29500, "fatal"),
        ("accelerate launch a.py", {"accelerate": "1.7.0", "torch": "2.13.0"}, 29500, "fatal"),
        ("accelerate launch a.py", {"accelerate": "1.8.0"}, 29500, "moves"),
        ("accelerate launch --main_process_port 0 a.py", {"accelerate": "1.7.0"}, None, "fatal"),
        ("python -u -m torch.distributed.launch --master_port 7 a.py", {}, 7, "fatal"),
    ],
)
def test_the_port(line, versions, port, if_taken):
    job = read(line, **versions).job
    assert (job.master_port, job.if_port_taken) == (port, if_taken)


@pytest.mark.parametrize(
    ("line", "versions", "says"),
    [
        ("torchrun --nproc_per_node= a.py", {}, "--nproc_per_node can't be ''"),
        ("torchrun --master_port --nnodes 1 a.py", {}, "--master_port has no value"),
        ("torchrun --nproc_per_node a.py", {}, "no script"),
        ("torchrun --nnodes 2 --node_rank 2 a.py", {}, "node rank 2"),
        ("torchrun --master_port 0 --nproc_per_node 2 a.py", {}, "port 0"),
        ("torchrun --logs_specs x a.py", {"torch": "2.2.0"}, "has no --logs_specs"),
        ("torchrun a.py --log x", {"torch": "2.5.0"}, "--log is ambiguous"),
        ("torchrun --log_line_prefix_template x a.py", {"torch": "2.13.0"}, "has no --log_line"),
        ("deepspeed --no_ssh --node_rank 0 a.py", {"deepspeed": "0.14.4"}, "has no --node_rank"),
        ("deepspeed --num-gpus 2 a.py", {"deepspeed": "0.15.4"}, "no flag --num-gpus"),
        ("deepspeed --include localhost a.py", {"deepspeed": "0.15.4"}, "leaves no device"),
        ("accelerate launch --main_process_port 0 a.py", {"accelerate": "1.6.0"}, "port 0"),
        ("accelerate launch --multi_gpu --num_machines 2 a.py", {}, "no main_process_ip"),
    ],
)
def test_refusals(line, versions, says):
    with pytest.raises(Refused, match=says) as refusal:
        read(line, **versions)
    assert refusal.value.problem.certain
    assert refusal.value.problem.fix


@pytest.mark.parametrize(
    ("line", "versions"),
    [
        ("torchrun --log-line-prefix-template x a.py", {"torch": "2.14.1"}),
        ("deepspeed --ssh_port 2 --bind_cores a.py", {"deepspeed": "0.10.2"}),
        ("accelerate launch --use_tp a.py", {"accelerate": "1.5.0"}),
        ("accelerate launch --config_file tp.yaml a.py", {"accelerate": "1.5.0"}),
    ],
)
def test_flags_and_keys_of_other_releases(tmp_path, line, versions):
    (tmp_path / "tp.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2\ntp_config: {}\n")
    assert read(line, tmp_path, **versions).job.program.script == "a.py"


@pytest.mark.parametrize(
    ("line", "programs"),
    [
        ("deepspeed a.py", ()),
        ("deepspeed -H two a.py", ("ssh", "pdsh")),
        ("deepspeed -H two --num_nodes 1 a.py", ("ssh",)),
        ("deepspeed -H two --launcher OpenMPI --no_ssh_check --master_addr a a.py", ("ompi_info",)),
        ("deepspeed -H two --no_ssh --node_rank 0 --master_addr a a.py", ()),
        ("accelerate launch --use_deepspeed --num_machines 2 --deepspeed_hostfile two a.py", ("ssh", "pdsh")),
    ],
)
def test_what_deepspeed_reaches_the_hosts_with(tmp_path, line, programs):
    (tmp_path / "two").write_text("node1 slots=8\nnode2 slots=8\n")
    assert read(line, tmp_path).job.programs == programs


@pytest.mark.parametrize(
    ("devices", "version", "warns"),
    [("2", "0.10.2", True), ("1,0", "0.14.4", False), ("4,5", "0.15.2", False), ("8,9", "0.14.4", False)],
)
def test_old_deepspeed_counts_slots_under_the_variable(devices, version, warns):
    assert bool(read(f"CUDA_VISIBLE_DEVICES={devices} deepspeed a.py", deepspeed=version).problems) == warns


@pytest.mark.parametrize(
    ("stored", "flags", "warns"),
    [
        ("deepspeed_config: {deepspeed_config_file: a.json, zero_stage: 2}", "", True),
        ("deepspeed_config: {zero_stage: 2}", "--deepspeed_config_file a.json", True),
        ("deepspeed_config: {deepspeed_config_file: a.json}\nmixed_precision: 'no'", "", True),
        ("deepspeed_config: {deepspeed_config_file: a.json}\nmixed_precision: 'no'", "--mixed_precision bf16", False),
        ("deepspeed_config: {deepspeed_config_file: a.json, zero3_init_flag: true}", "--zero_stage 3", False),
        ("deepspeed_config: {zero_stage: 2}\nmixed_precision: bf16", "", False),
    ],
)
def test_accelerates_file_may_not_repeat_the_json(tmp_path, stored, flags, warns):
    (tmp_path / "a.yaml").write_text(f"distributed_type: DEEPSPEED\nnum_processes: 2\n{stored}\n")
    assert bool(read(f"accelerate launch --config_file a.yaml {flags} a.py", tmp_path).problems) == warns


def test_a_newer_launcher_may_have_newer_flags():
    with pytest.raises(Unavailable):
        read("torchrun --brand-new 3 a.py", torch="2.99.0")


def test_newer_pythons_leave_the_scripts_prefixes_alone():
    assert read("torchrun a.py --log x", python=(3, 13), torch="2.5.0").job.program.arguments == ("--log", "x")


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"node1 slots=8\r\nnode2\tslots=8", None),
        (b"\xef\xbb\xbfnode1 slots=8\n", "byte-order mark"),
        ("node1 slots=8\n".encode("utf-16"), "not UTF-8"),
        (b"node1 slots=8\nnode2\n", "line 2"),
        (b"node1 slots=8\nnode1 slots=8\n", "listed twice"),
        (b"# nothing\n", "no host"),
    ],
)
def test_hostfiles(tmp_path, content, says):
    (tmp_path / "hosts").write_bytes(content)
    if says:
        with pytest.raises(Refused, match=says):
            read("deepspeed -H hosts a.py", tmp_path)
    else:
        job = read("deepspeed -H hosts a.py", tmp_path).job
        assert (job.hosts, job.node_rank, job.doubt) == (("node1", "node2"), 0, "")


def test_deepspeed_env_counts_on_several_nodes_only(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\nb slots=2\n")
    (tmp_path / ".deepspeed_env").write_text("NCCL_SOCKET_IFNAME=ib0\n")
    job = read("deepspeed -H hosts a.py", tmp_path).job
    assert job.env["NCCL_SOCKET_IFNAME"] == "ib0"
    assert "not in the hostfile" in job.doubt
    (tmp_path / ".deepspeed_env").write_text("A=1\n\n")
    assert "A" not in read("deepspeed a.py", tmp_path).job.env
    with pytest.raises(Refused, match="line 2"):
        read("deepspeed -H hosts a.py", tmp_path)


@pytest.mark.parametrize(("version", "stage"), [("1.4.0", 2), ("1.5.0", 3)])
def test_accelerates_default_file_and_its_precedence(tmp_path, version, stage):
    path = tmp_path / ".cache/huggingface/accelerate/default_config.yaml"
    path.parent.mkdir(parents=True)
    path.write_bytes(
        b"\xef\xbb\xbfdistributed_type: DEEPSPEED\r\nnum_processes: 2\r\ndeepspeed_config: {zero_stage: 2}"
    )
    job = read("accelerate launch --zero_stage 3 a.py", tmp_path, accelerate=version).job
    assert (job.nproc_per_node, job.accelerate.deepspeed["zero_stage"]) == (2, stage)


def test_a_task_of_srun():
    line = "SLURM_PROCID=9 SLURM_STEP_NUM_TASKS=16 'SLURM_STEP_TASKS_PER_NODE=8(x2)' MASTER_PORT=5 python a.py"
    job = read(line).job
    assert (job.nnodes, job.nproc_per_node, job.node_rank, job.per_task, job.is_host) == (2, 8, 1, True, False)


@pytest.mark.parametrize(
    ("line", "wrappers", "variables"),
    [
        ("A=1 env -u HOME B=2 nohup torchrun a.py", ("env", "nohup"), {"A": "1", "B": "2"}),
        ("env -i A=1 numactl -N 0 --membind=0 torchrun a.py", ("env", "numactl"), {"A": "1"}),
        ("timeout -k 5 2h taskset -c 0-7 nice -n5 torchrun a.py", ("timeout", "taskset", "nice"), {"HOME": "/h"}),
        ("uv run --with rich --no-sync torchrun a.py", ("uv",), {"HOME": "/h"}),
        ("conda run -n torchrun --no-capture-output torchrun a.py", ("conda",), {"HOME": "/h"}),
        ("srun -J python --gres=gpu:8 torchrun a.py", ("srun",), {"HOME": "/h"}),
        ("docker run --gpus all image torchrun a.py", ("docker",), {"HOME": "/h"}),
    ],
)
def test_wrappers(line, wrappers, variables):
    command, environ = read_command(shlex.split(line), {"HOME": "/h"}, Path("/"))
    assert (command.inner, command.wrappers, environ.variables) == (("torchrun", "a.py"), wrappers, variables)


WORDS = "torchrun deepspeed accelerate launch python -m -c env uv run srun timeout -- - --nnodes --nproc_per_node=2 "
WORDS += "--include --num_processes --rdzv_endpoint --master_port 2 0 -1 a.py A=1 localhost:0 {} --multi_gpu"


@given(st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=4), min_size=1, max_size=8))
def test_any_line_gives_a_job_or_a_reason(words):
    try:
        job = read(words).job
    except (Refused, Unavailable) as reason:
        assert str(reason)
    else:
        assert job.nnodes >= 1
        assert spell(job, {"master_port": 1})


@pytest.mark.parametrize("wrapper", ["env -C", "uv run --directory", "conda run --cwd", "mamba run --cwd"])
def test_paths_are_relative_to_where_the_job_starts(wrapper):
    _, environ = read_command([*wrapper.split(), "sub", "python"], {}, Path("/top"))
    assert environ == Environ(variables={}, cwd=Path("/top/sub"), home=environ.home)
