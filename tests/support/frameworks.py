"""A file for each framework, and a line read as a launch would have it read."""

import json
import shlex
from types import SimpleNamespace

from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.python import Package, PythonEnv
from preflight.facts.request import Options
from preflight.job.arguments import read_arguments
from preflight.job.command import read_command
from preflight.job.context import Context, Refused
from preflight.job.frameworks import read_framework_launch, read_recipe
from preflight.job.launchers import read_launch
from preflight.job.training import read_training

FILES = {
    "lf.yaml": "model_name_or_path: org/m\nstage: sft\ndo_train: true\ndataset: alpaca\nbf16: true\noutput_dir: out\n",
    "ax.yml": "base_model: org/m\nsequence_len: 4096\nmicro_batch_size: 2\nadapter:\ndeepspeed:\nfsdp:\n",
    "ax_fsdp.yml": "base_model: org/m\nfsdp_version: 2\nfsdp_config:\n  fsdp_offload_params: true\n",
    "trl.yaml": "model_name_or_path: org/m\nnum_processes: 2\nuse_peft: true\nenv:\n  CUDA_VISIBLE_DEVICES: 2,3\n",
    "tune.yaml": (
        "root: /models\nmodel:\n  _component_: torchtune.models.llama3.qlora_llama3_8b\n  lora_rank: 16\n"
        "  lora_attn_modules: [q_proj, output_proj]\ncheckpointer:\n  checkpoint_dir: ${root}/m\nbatch_size: 2\n"
        "optimizer:\n  _component_: torch.optim.AdamW\ntokenizer:\n  max_seq_len: 512\ndtype: bf16\n"
    ),
    "swift.yaml": "ENV:\n  NPROC_PER_NODE: 8\nmodel: org/m\ntuner_type: full\nmax_length: 1024\ndeepspeed: zero3\n",
    "lit.yaml": "checkpoint_dir: org/m\ndevices: 2\nprecision: bf16-true\ntrain:\n  micro_batch_size: 4\n",
    "z3.json": json.dumps({"zero_optimization": {"stage": 3}}),
    "twice.yaml": "bf16: true\nbf16: false\n",
    "list.yaml": "- a\n",
    "mine.py": "import transformers\n",
    "custom.py": "from llamafactory.train.tuner import run_exp\nrun_exp()\n",
}  # fmt: skip


def write_files(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


def read(line, folder, *, gpus=8, capability=(8, 0), **versions):
    words = shlex.split(line) if isinstance(line, str) else line
    command, environ = read_command(words, {"HOME": str(folder)}, folder)
    packages = {name: Package(version) for name, version in {"torch": "2.6.0", **versions}.items()}
    python = PythonEnv(executable=folder, prefix=folder, python=(3, 12), paths=(folder / "site",), packages=packages)
    cards = None if gpus is None else Gpus(devices=tuple(Gpu(index=n, capability=capability) for n in range(gpus)))
    context = Context(environ=environ, python=python, gpus=cards)
    try:
        launch = read_framework_launch(command.inner, context) or read_launch(command.inner, context)
    except Refused as refusal:
        return SimpleNamespace(job=None, recipe=None, training=None, problems=[refusal.problem])
    job = launch.job
    recipe = read_recipe(job, context)
    arguments = read_arguments(job.program.arguments, environ)
    training = read_training(job, arguments, Options(), environ, recipe=recipe, python=python)
    return SimpleNamespace(job=job, recipe=recipe, training=training, problems=[*launch.problems, *training.problems])
