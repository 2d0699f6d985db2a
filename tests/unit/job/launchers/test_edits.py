"""A launcher's settings are spelt so that its own reader, or the framework's, reads the new value back."""

import shlex
from pathlib import Path

import pytest

from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.python import Package, PythonEnv
from preflight.job.command import read_command
from preflight.job.context import Context
from preflight.job.frameworks import read_framework_launch
from preflight.job.launchers import launch_commands, read_launch
from preflight.job.launchers.descriptors import LAUNCHERS
from preflight.job.launchers.edits import apply, spell

LINES = [
    "torchrun --nproc_per_node 8 a.py --lr 1",
    "nohup torchrun --nproc-per-node=8 --master-port 1234 -m package.a",
    "torchrun --nproc_per=8 --master_p 1234 -- a.py --log x",
    "torchrun --nproc_per_node 8 --rdzv_backend c10d --rdzv_endpoint [::1]:1234 a.py",
    "python -m torch.distributed.launch --nproc_per_node 8 a.py",
    "deepspeed a.py",
    "deepspeed --include localhost:0,1,2,3 a.py",
    "deepspeed --num_gpus 8 --module package.a",
    "accelerate launch --multi_gpu --num_processes 8 a.py --num_processes 3",
    "accelerate launch --num_machines 2 --num_processes 16 --main_process_ip head a.py",
    "trl sft --model_name_or_path m --main_process_port 1234",
    "axolotl train a.yaml",
    "axolotl train a.yaml -- --main_process_port 1234",
    "axolotl train a.yaml --launcher torchrun",
    "axolotl train a.yaml --launcher torchrun -- --nproc_per_node 8",
    "tune run --nproc_per_node 8 full_finetune_distributed --config a.yaml epochs=1",
    "tune run --nproc_per_node 8 --rdzv_endpoint head:1234 full_finetune_distributed --config a.yaml",
    "MASTER_PORT=1234 llamafactory-cli train a.yaml",
    "env NPROC_PER_NODE=8 swift sft --model m",
    "litgpt finetune_lora m --devices 8",
]


def read(argv):
    command, environ = read_command(argv, {"HOME": "/nowhere"}, Path("/nowhere"))
    python = PythonEnv(executable=Path(), prefix=Path(), python=(3, 12), packages={"torch": Package("2.5.0")})
    gpus = Gpus(devices=tuple(Gpu(index=index) for index in range(8)))
    context = Context(environ=environ, python=python, gpus=gpus, hostname="node1")
    launch = read_framework_launch(command.inner, context) or read_launch(command.inner, context)
    return command, launch.job


def edited(line, **settings):
    command, job = read(shlex.split(line))
    return job, read(apply(command, job, spell(job, settings)))[1]


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize(("setting", "value"), [("master_port", 30001), ("nproc_per_node", 2), ("nproc_per_node", 1)])
def test_a_setting_is_read_back(line, setting, value):
    before, after = edited(line, **{setting: value})
    assert getattr(after, setting) == value
    assert after.nnodes == before.nnodes
    if not before.framework:
        assert after.program == before.program


@pytest.mark.parametrize("line", LINES)
def test_devices_are_read_back(line):
    assert edited(line, devices=[4, 5])[1].env["CUDA_VISIBLE_DEVICES"] == "4,5"


@pytest.mark.parametrize(
    ("line", "settings", "lines"),
    [
        ("torchrun a.py", {"nproc_per_node": 8, "nnodes": 4}, ["--nproc_per_node=8", "--nnodes 4"]),
        ("accelerate launch a.py", {"nproc_per_node": 8, "nnodes": 4}, ["--num_processes 32", "--num_machines 4"]),
        ("trl sft --model_name_or_path m", {"nnodes": 2}, ["--num_machines 2", "--num_processes 16"]),
        ("deepspeed --include localhost:0,1 a.py", {"nproc_per_node": 1}, ["--num_gpus 1  # in place of --include"]),
        ("deepspeed a.py", {"nnodes": 2}, []),
        ("torchrun --rdzv_endpoint a:7 a.py", {"master_addr": "b"}, ["--rdzv_endpoint=b:7"]),
        ("axolotl train a.yaml --launcher torchrun", {"master_port": 7}, ["-- --master_port=7"]),
        ("NPROC_PER_NODE=2 swift sft --model m", {"is_host": True}, ["PET_RDZV_CONF=is_host=1 ..."]),
    ],
)
def test_the_lines_to_paste(line, settings, lines):
    _, job = read(shlex.split(line))
    assert [argument.line for argument in spell(job, settings)] == lines


@pytest.mark.parametrize(
    "line", ["deepspeed -i localhost:0,1 a.py", "deepspeed --num_accelerators 4 a.py", "deepspeed -e localhost:0 a.py"]
)
def test_a_flag_is_replaced_under_any_of_its_names(line):
    assert edited(line, nproc_per_node=1)[1].nproc_per_node == 1
    assert edited(line, devices="6,7")[1].env["CUDA_VISIBLE_DEVICES"] == "6,7"


@pytest.mark.parametrize(("name", "subcommands"), launch_commands().items())
def test_every_name_leads_to_its_launcher(name, subcommands):
    start = ["python", "-m", name] if "." in name else [name]
    _, job = read([*start, *subcommands, "a.py"])
    (launcher,) = [each for each in LAUNCHERS.values() if name in each.commands or name in each.modules]
    assert (job.launcher.reader, job.program.script) == (launcher.reader, "a.py")
