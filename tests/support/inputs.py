"""Judges a script's or a framework's data, tokenizer and checkpoint, with the real readers and probes."""

import io
import json
import shlex
import zipfile
from dataclasses import replace

from preflight.catalog import Catalog
from preflight.core.findings import Status
from preflight.core.plugins import NotApplicable
from preflight.engine import Engine
from preflight.facts.job import Job, Program
from preflight.facts.python import PythonEnv
from preflight.facts.recipe import Recipe
from preflight.facts.request import Environ, Options
from preflight.facts.script import Script
from preflight.facts.training import Training
from preflight.job.context import Context
from preflight.job.edits import write_fix
from preflight.job.frameworks import read_recipe
from preflight.job.launchers.descriptors import TORCHRUN
from tests.support.scripts import Project

HEAD = """\
import json, os, torch
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from transformers import (AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling, Trainer,
                          TrainingArguments)
from trl import DPOTrainer, SFTConfig, SFTTrainer
"""
CHAT = {"messages": [{"role": "user", "content": "a"}]}


def archive():
    """What torch.save writes, in outline."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as file:
        file.writestr("data.pkl", "x" * 100)
    return content.getvalue()


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


class Folder(Project):
    may_be_unknown = False

    def __init__(self, folder, **stack):
        super().__init__(folder, **{"trl": "1.20.0", "datasets": "5.2.0"} | stack)

    def install(self, name, source):
        """Give the job's Python a file of a library."""
        self.write(self.site / name, source)

    def of_script(self, check, code, options=None, **job):
        self.read(HEAD, code, **job)
        return self._run(check, self.script, NotApplicable("no framework"), options)

    def of_framework(self, check, command):
        name, *arguments = shlex.split(command)
        self.read("")
        job = Job(launcher=TORCHRUN, program=Program(script=name, kind="executable", arguments=tuple(arguments)))
        job = replace(job, framework=name)
        self.recipe = read_recipe(job, Context(environ=self.environ, python=self.python, gpus=None))
        self.read("", recipe=self.recipe)
        return self._run(check, NotApplicable("a framework"), self.recipe, None)

    def _run(self, check, script, recipe, options):
        catalog = Catalog()
        for name in ("inputs", "data", "model", "shape"):
            catalog.load(name, f"preflight.probes.{name}")
        catalog.load(check, f"preflight_checks.{check}")
        assert not catalog.broken
        facts = {Script: script, Recipe: recipe, Training: self.training, Job: self.job, PythonEnv: self.python}
        facts |= {Environ: self.environ, Options: options or Options(offline=True)}
        found = Engine(catalog, facts, timeout=30).judge(catalog.checks)
        assert self.may_be_unknown or all(each.status is not Status.UNKNOWN for each in found), found
        return [write_fix(each, self.job, self.training) for each in found]


def loud(findings):
    """The warnings and failures, as "fail: summary"."""
    return [f"{each.status}: {each.summary}" for each in findings if each.status in (Status.WARN, Status.FAIL)]
