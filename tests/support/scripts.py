"""A folder with a training script in it, read as a launch would have it read."""

import shlex
import sys
import textwrap
import time
from pathlib import Path

from preflight.core.findings import Status
from preflight.core.plugins import Unavailable
from preflight.facts.job import Job, Program
from preflight.facts.python import Package, PythonEnv
from preflight.facts.request import Environ, Options
from preflight.job.arguments import read_arguments
from preflight.job.declarations.review import review
from preflight.job.launchers.descriptors import TORCHRUN
from preflight.job.script import read_script
from preflight.job.training import read_training

STACK = {"torch": "2.5.1", "transformers": "4.46.3", "accelerate": "1.1.1", "deepspeed": "0.15.4", "peft": "0.13.2"}
HEAD = """\
import os, sys, torch, transformers
from dataclasses import dataclass, field
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments
@dataclass
class Options:
    model_name_or_path: str = "org/default"
    model_max_length: int = field(default=512)
    torch_dtype: str | None = None
    attn_implementation: str | None = None
    use_lora: bool = False
options, training = HfArgumentParser((Options, TrainingArguments)).parse_args_into_dataclasses()
"""
LOAD = "model = AutoModelForCausalLM.from_pretrained(options.model_name_or_path)\n"
TRAIN = "trainer = Trainer(model=model, args=training)\ntrainer.train()\n"
TRAINER = HEAD + LOAD + TRAIN


class Project:
    def __init__(self, folder, **stack):
        self.folder = Path(folder)
        self.site = self.folder / "venv/lib/site-packages"
        self.stack = {name: version for name, version in (STACK | stack).items() if version}
        for name, version in self.stack.items():
            self.write(self.site / name / "__init__.py", "")
            self.write(self.site / f"{name}-{version}.dist-info/METADATA", f"Name: {name}\n")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())

    def read(self, *parts, line="", options=None, recipe=None, program=None, python=None, **job):
        """The parts are those of train.py. With none, it stays as it is."""
        if parts:
            self.write("train.py", "".join(map(textwrap.dedent, parts)))
        self.environ = Environ(cwd=self.folder)
        program = Program(**{"script": "train.py", "arguments": tuple(shlex.split(line)), **(program or {})})
        self.job = Job(**{"launcher": TORCHRUN, "program": program, "nproc_per_node": 2, **job})
        self.python = PythonEnv(
            executable=self.folder / "venv/bin/python",
            prefix=self.folder / "venv",
            paths=(self.site,),
            site_packages=(self.site,),
            packages={
                name.replace("_", "-"): Package(version, self.site / f"{name}-{version}.dist-info")
                for name, version in self.stack.items()
            },
            **{"python": sys.version_info[:2], **(python or {})},
        )
        self.arguments = read_arguments(program.arguments, self.environ)
        try:
            self.script = read_script(self.job, self.arguments, self.environ, self.python, time.monotonic() + 60)
        except Unavailable as reason:
            self.script, self.unread = None, reason.reason
        facts = {"script": self.script, "recipe": recipe, "python": self.python}
        self.training = read_training(self.job, self.arguments, options or Options(), self.environ, **facts)
        return self

    def judge(self, *checks, **facts):
        """The warnings and failures of these checks."""
        return [each for each in self.findings(*checks, **facts) if each.status in (Status.WARN, Status.FAIL)]

    def findings(self, *checks, **facts):
        facts = vars(self) | facts
        return [each for check in checks for each in check(**{n.name: facts.get(n.name) for n in check.needs})]

    def review(self):
        """The job's keys and keywords, against the packages in its site folder."""
        return review(self.job, self.training, self.environ, self.python, self.script, None, time.monotonic() + 60)

    def seen(self, field):
        """A field of the Training, and whether it is certain."""
        return getattr(self.training, field), self.training.certain(field)
