"""Tokens and passwords reach no output, wherever they come from."""

import socket
import subprocess
import sys

import pytest

from preflight.cluster import traits
from preflight.core.redaction import redact
from preflight.facts.job import Job, Launcher, Program
from preflight.facts.request import Environ
from preflight.report import FORMATS
from tests.support.fuzzing import inspect_here, write_project
from tests.support.running import environment, preflight

SECRET = "zq7zq7zq7zq7zq7"
JOB = "torchrun --nproc_per_node 2 train.py"


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (f"HF_TOKEN={SECRET} {JOB} --model_name_or_path org/{SECRET} --output_dir /proc/{SECRET}", {}),
        (f"HTTPS_PROXY=me:{SECRET}@127.0.0.1:9 {JOB} --model_name_or_path http://me:{SECRET}@127.0.0.1:9/m", {}),
        (f"{JOB} --deepspeed http://127.0.0.1:9/{'x' * 20}?X-Amz-Signature={SECRET}", {}),
        (f"{JOB} --deepspeed http://{'me' * 20}:{SECRET}@127.0.0.1:9/ds.json", {}),
        (f"{JOB} --output_dir https://127.0.0.1:9/out?sv=1&sig={SECRET}", {}),
        (f'{JOB} --deepspeed {{"comet":{{"api_key":"{SECRET}"}},}}', {}),
        (f"torchrun --hub_token={SECRET} train.py", {}),
        (f"torchrun --rdzv_conf password={SECRET},x --nnodes 2 train.py", {}),
        (f"docker run -e HF_TOKEN={SECRET} -e KEY=1 image {JOB} --hf_token {SECRET}", {}),
        (f"llamafactory-cli train factory.yaml --hf_hub_token {SECRET}", {}),
        ("llamafactory-cli train factory.yaml", {"factory.yaml": f"hf_hub_token: {SECRET}: x"}),
        ("llamafactory-cli train factory.yaml", {"factory.yaml": f"hf_hub_token: !!int {SECRET}"}),
        ("deepspeed --hostfile hostfile train.py", {"hostfile": f"{'h' * 10} WANDB_API_KEY={SECRET}"}),
        ("deepspeed --hostfile hostfile train.py", {".deepspeed_env": f"HF_TOKEN {SECRET}"}),
    ],
)
def test_of_the_job(tmp_path, line, files):
    write_project(tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    report = inspect_here(tmp_path, line.split())
    for format in FORMATS:
        assert SECRET[:6] not in report.render(format, verbose=True)


@pytest.mark.parametrize(
    "line",
    [
        f"--config {{'hub_token': '{SECRET}'}}",
        f"-H Authorization: Basic {SECRET}",
        f"-H X-Api-Key: {SECRET}",
        f"--wandb_key {SECRET}",
        f"--logger.wandb.key {SECRET}",
        f"--use_wandb {SECRET * 3}",
        f"OPENAI_KEY={SECRET} python",
        f"https://host/?key={SECRET}",
        f"https://me:{SECRET}@x@host/",
    ],
)
def test_by_their_shape(line):
    assert SECRET not in redact(line)


@pytest.mark.parametrize("flag", ["--use_wandb", "--logger.wandb.key"])
def test_a_wandb_key_among_the_flags_does_not_travel(flag):
    job = Job(launcher=Launcher(name="deepspeed"), program=Program(arguments=(flag, SECRET * 3, "--use-wandb", "True")))
    sent = traits.fit_to_send(traits.of_job(job, Environ()), job)
    assert SECRET not in str(sent)
    assert sent["job"]["--use-wandb"] == "True"


def test_ordinary_text_stays():
    line = "no token: set HF_TOKEN; eos_token: </s>, 'pad_token': '<pad>', text_key=content, git@host:org/x"
    assert redact(line) == line


def test_of_other_processes_and_of_our_own_options(tmp_path):
    env = environment(HF_TOKEN=SECRET, HTTPS_PROXY=f"http://me:{SECRET}@127.0.0.1:9", NCCL_TOKEN=SECRET)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        words = [sys.executable, "-c", "input()", "--api-key", "other" + SECRET[::-1], f"https://x/{SECRET}"]
        holder = subprocess.Popen(words, stdin=subprocess.PIPE, pass_fds=[server.fileno()], env=env)
    with holder:
        lines = [
            f"check --verbose --format json --only port -- torchrun --master_port {port} train.py",
            "snapshot",
            f"check --format {SECRET}",
            f"run -- {SECRET}",
        ]
        runs = [preflight(*line.split(), env=env | {"PREFLIGHT_TIMEOUT": "120"}) for line in lines]
        holder.kill()
    said = [done.stdout + done.stderr for done in runs]
    assert "--api-key ***" in said[0]
    assert [text for text in said if SECRET in text or SECRET[::-1] in text] == []
