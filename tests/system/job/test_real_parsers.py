"""Our readers beside the real torchrun, deepspeed and accelerate, on generated command lines."""

import base64
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.python import Package, PythonEnv
from preflight.facts.request import Environ
from preflight.job.context import Context, Refused
from preflight.job.launchers import accelerate_flags, deepspeed, read_launch, torchrun

GPUS = 4
REFUSED = "refused"
REAL_REFUSALS = (SystemExit, ValueError, RuntimeError, AssertionError, IndexError)


def ours(words, env, cwd=Path("/")):
    packages = {name: Package(version(name)) for name in ("torch", "deepspeed", "accelerate")}
    python = PythonEnv(executable=Path(sys.executable), prefix=Path(), python=sys.version_info[:2], packages=packages)
    gpus = Gpus(devices=tuple(Gpu(index=index) for index in range(GPUS)))
    context = Context(environ=Environ(variables=env, cwd=cwd, home=cwd), python=python, gpus=gpus, hostname="a")
    try:
        return read_launch(words, context).job
    except Refused:
        return None


def lines(options, switches):
    def spelt(choice):
        (flag, value), hyphens, joined = choice
        flag = flag.replace("_", "-") if hyphens else flag
        return [flag] if value is None else [f"{flag}={value}"] if joined else [flag, value]

    pairs = [(flag, value) for flag, values in options.items() for value in values] + [(f, None) for f in switches]
    option = st.tuples(st.sampled_from(pairs), st.sampled_from([False, False, False, True]), st.booleans()).map(spelt)
    tail = st.lists(
        st.sampled_from(["--lr", "1e-5", "-3", "--master_port=1", "--bf16", "a b", "--n", "-m"]), max_size=3
    )
    return st.tuples(st.lists(option, max_size=5), tail).map(
        lambda parts: [word for words in parts[0] for word in words] + ["train.py", *parts[1]]
    )


TORCHRUN_OPTIONS = {
    "--nnodes": ["1", "2", "1:3", "0", "x"],
    "--nnode": ["2"],
    "--nproc_per_node": ["1", "8", "many"],
    "--nproc_per": ["3"],
    "--nproc": ["2"],
    "--master_port": ["29501", "70000", "port"],
    "--master_p": ["1234"],
    "--master_addr": ["10.0.0.1", "head"],
    "--rdzv_backend": ["c10d", "static"],
    "--rdzv_endpoint": ["head:1234", "head", "[::1]:99", ""],
    "--rdzv_conf": ["is_host=1", "broken"],
    "--start_method": ["fork", "thread"],
    "--max_restarts": ["3"],
    "-r": ["3"],
    "--bogus": ["1"],
}


def real_torchrun(words, env):
    from torch.distributed import run
    from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

    with mock.patch.dict(os.environ, env), mock.patch.object(run, "elastic_launch") as launch:
        try:
            run.run(run.parse_args(words))
            config = launch.call_args.kwargs["config"]
            host, port = parse_rendezvous_endpoint(config.rdzv_endpoint, 29400 if config.rdzv_backend == "c10d" else -1)
        except REAL_REFUSALS:
            return REFUSED
    arguments = launch.return_value.call_args.args
    after_script = arguments[arguments.index("train.py") + 1 :] if "train.py" in arguments else arguments
    found = (config.max_nodes, config.nproc_per_node, config.rdzv_backend, host, port or None, after_script)
    return REFUSED if port == -1 else found


@settings(max_examples=400)
@given(
    lines(TORCHRUN_OPTIONS, ["--standalone", "-m", "--no_python"]),
    st.sampled_from([{}, {"PET_NPROC_PER_NODE": "5"}, {"PET_MASTER_PORT": "4000"}, {"MASTER_PORT": "4000"}]),
)
def test_torchrun(words, env):
    job = ours(["torchrun", *words], env)
    read = job and (
        job.nnodes,
        job.nproc_per_node,
        job.rendezvous,
        job.master_addr,
        job.master_port,
        job.program.arguments,
    )
    assert (read or REFUSED) == real_torchrun(words, env)


DEEPSPEED_OPTIONS = {
    "--num_gpus": ["1", "2", "two"],
    "--num_gpu": ["3"],
    "--num_nodes": ["1", "2"],
    "--num": ["1"],
    "--include": ["localhost:1,3", "localhost", "a:0@b:0", "a", "0,1"],
    "--exclude": ["localhost:0", "a:1", "b"],
    "--hostfile": ["hosts"],
    "--master_port": ["29501", "x"],
    "--launcher": ["pdsh"],
}


def real_deepspeed(words, env):
    from deepspeed.launcher import runner

    accelerator = SimpleNamespace(
        visible_devices_envs=lambda: ["CUDA_VISIBLE_DEVICES"], device_count=lambda: GPUS, export_envs=list
    )
    with (
        mock.patch.dict(os.environ, env),
        mock.patch.object(runner, "get_accelerator", lambda: accelerator),
        mock.patch.object(runner.PDSHRunner, "backend_exists", lambda self: True),
        mock.patch.object(runner, "signal"),
        mock.patch.object(runner, "subprocess") as process,
    ):
        process.Popen.return_value.returncode = 0
        process.check_output.return_value = b"10.0.0.1"
        try:
            runner.main(words)
        except REAL_REFUSALS:
            return REFUSED
    flags = dict(
        word.split("=", 1)
        for word in reversed(process.Popen.call_args.args[0])
        if word.startswith("--") and "=" in word
    )
    world = json.loads(base64.urlsafe_b64decode(flags["--world_info"]))
    return (
        (list(world), ",".join(map(str, next(iter(world.values())))), int(flags["--master_port"])) if world else REFUSED
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("launch")
    (path / "hosts").write_text("# the cluster\na slots=4\n\nb   slots=4\r\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path)
        yield path


@settings(max_examples=400)
@given(words=lines(DEEPSPEED_OPTIONS, ["--module", "--no_local_rank"]), devices=st.sampled_from(["", "2,3", "GPU-1"]))
def test_deepspeed(folder, words, devices):
    env = {"CUDA_VISIBLE_DEVICES": devices} if devices else {}
    job = ours(["deepspeed", *words], env, folder)
    read = job and (list(job.hosts or ["localhost"]), job.env["CUDA_VISIBLE_DEVICES"], job.master_port)
    assert (read or REFUSED) == real_deepspeed(words, env)


ACCELERATE_OPTIONS = {
    "--num_processes": ["1", "2", "4", "x"],
    "--num_process": ["2"],
    "--main_process_port": ["29577"],
    "--mixed_precision": ["fp16", "half"],
    "--gpu_ids": ["0,1", "2", "all"],
    "--config_file": ["MULTI_GPU.yaml", "FSDP.yaml", "NO.yaml", "nodes.yaml", "strange.yaml", "absent.yaml"],
    "--fsdp_offload_params": ["true"],
    "--megatron_lm_tp_degree": ["2"],
}


@pytest.fixture(scope="module")
def configs(folder):
    files = {kind: {"distributed_type": kind, "num_processes": 3} for kind in ("MULTI_GPU", "FSDP", "NO")}
    files["strange"] = files["FSDP"] | {"num_proceses": 2}
    files["nodes"] = files["MULTI_GPU"] | {
        "num_machines": 2,
        "num_processes": 8,
        "main_process_ip": "h",
        "main_process_port": 9,
    }
    for name, config in files.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return folder


def real_accelerate(words):
    from accelerate.commands import launch
    from accelerate.utils import launch as utilities

    seen = []
    backend = ("cuda", SimpleNamespace(device_count=lambda: GPUS))

    def distributed(args):
        seen.append(
            (
                args.num_machines,
                int(args.nproc_per_node),
                args.main_process_port,
                os.environ.get("CUDA_VISIBLE_DEVICES"),
            )
        )

    with (
        mock.patch.multiple(
            launch,
            _run_torchrun=distributed,
            default_config_file="absent",
            get_torch_accelerator_backend=lambda: backend,
        ),
        mock.patch.object(
            launch,
            "simple_launcher",
            lambda args: seen.append((1, 1, None, {"all": None}.get(args.gpu_ids, args.gpu_ids))),
        ),
        mock.patch.multiple(
            utilities, is_port_in_use=lambda port: False, get_torch_accelerator_backend=lambda **_: backend
        ),
    ):
        try:
            launch.launch_command(launch.launch_command_parser().parse_args(words))
        except (*REAL_REFUSALS, FileNotFoundError):
            return REFUSED
    return seen[0] if seen[0][1] else REFUSED


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it hooks into accelerate 1.16, which needs Python 3.11")
@settings(max_examples=300)
@given(words=lines(ACCELERATE_OPTIONS, ["--multi_gpu", "--use_fsdp", "--cpu", "--debug"]))
def test_accelerate(configs, words):
    job = ours(["accelerate", "launch", *words], {}, configs)
    read = job and (job.nnodes, job.nproc_per_node, job.master_port, job.env.get("CUDA_VISIBLE_DEVICES"))
    assert (read or REFUSED) == real_accelerate(words)


def test_every_real_flag_is_known_with_its_arity():
    from accelerate.commands.launch import launch_command_parser
    from deepspeed.launcher import runner
    from torch.distributed.run import get_args_parser

    with mock.patch("argparse.ArgumentParser.parse_args", lambda parser, args: parser):
        deepspeed_parser = runner.parse_args()
    pairs = [(torchrun, get_args_parser()), (deepspeed, deepspeed_parser), (accelerate_flags, launch_command_parser())]
    for module, parser in pairs:
        for action in parser._actions:
            for spelling in set(action.option_strings) - {"-h", "--help", "--print-completion", "--print_completion"}:
                value = [] if action.nargs == 0 else [next(iter(action.choices or "1"))]
                assert module.GRAMMAR.parse([spelling, *value, "train.py"], None).script == "train.py"
