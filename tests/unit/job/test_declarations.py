"""Keys, keywords, values and imports against the installed source."""

import json
import math
import random
import shlex
from types import SimpleNamespace

import pytest

from preflight.core.findings import Status
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.python import Package, PythonEnv
from preflight.facts.request import Options
from preflight.inspection import prepare
from preflight.job.declarations.choices import choices_of
from preflight.job.declarations.classes import declared_by
from preflight.job.declarations.exports import lacks
from preflight.job.declarations.mistakes import meant_value
from preflight.job.declarations.source import Installed
from preflight.knowledge.renames import nearest
from tests.support.declared import SOURCES, install

IMPORTS = "import transformers\nfrom transformers import HfArgumentParser, Trainer, TrainingArguments\nimport trl\n"
PARSED = "(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()\n"
TRAINS = PARSED + "Trainer(model=None, args=args).train()\n"
EVALUATES = PARSED + "Trainer(model=None, args=args, eval_dataset=[1]).train()\n"


class Job:
    def __init__(self, folder):
        self.folder = folder
        self.site = folder / "site-packages"
        install(self.site)

    def findings(self, line, files=None, gpus=0, **python):
        for name, text in (files or {}).items():
            (self.folder / name).write_text(text)
        packages = {"transformers": Package("5.0.0"), "trl": Package("1.20.0"), "deepspeed": Package("0.18.0")}
        environment = PythonEnv(
            executable=self.folder, prefix=self.folder, python=(3, 11), paths=(self.site,), packages=packages, **python
        )
        options = Options(only=("launch", "deepspeed-config"))
        devices = tuple(Gpu(index=index, name="A100") for index in range(gpus))
        given = {PythonEnv: environment, Gpus: Gpus(devices=devices)}
        inspection = prepare(shlex.split(line), options, env={}, cwd=self.folder, given=given)
        return inspection.report().findings

    def alarms(self, line, files=None, **python):
        findings = self.findings(line, files, **python)
        return [each for each in findings if each.status in (Status.WARN, Status.FAIL) and each.fault == "job"]

    def script(self, body, flags="", **files):
        return self.alarms(f"torchrun train.py {flags}", {"train.py": IMPORTS + body, **files})


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def pasted(finding):
    return [line.strip() for line in finding.fix.splitlines() if line.startswith("  ")]


@pytest.mark.parametrize(
    ("body", "last_line"),
    [
        ("Trainer(tokenizer=load('a'))", "processing_class=load('a')  # train.py:4"),
        ("transformers.Seq2SeqTrainer(beams=2, modle=m)", "model=m  # train.py:4"),
        ("trl.SFTConfig(max_seq_length=8)", "max_length=8  # train.py:4"),
        ("trl.SFTConfig(max_length=8, max_lenght=4)", "# remove max_lenght from train.py:4"),
        ("TrainingArguments(documented=1)", "# remove documented from train.py:4"),
        ("TrainingArguments(_n_gpu=1)", "# remove _n_gpu from train.py:4"),
        ("TrainingArguments(lr_scheduler_type='sine')", 'lr_scheduler_type="cosine"  # train.py:4'),
        ("class Mine(Trainer): pass\nMine(tokenizer=t)", "processing_class=t  # train.py:5"),
        ("from transformers import AdamW", "from torch.optim import AdamW"),
        ("from transformers.deepspeed import Trainer", "from transformers import Trainer"),
        ("from trl import SFTTrainr", "from trl import SFTTrainer as SFTTrainr"),
        (
            "from transformers import AutoModelForVision2Seq",
            "from transformers import AutoModelForImageTextToText as AutoModelForVision2Seq",
        ),
    ],
)
def test_a_scripts_mistake_fails_with_its_correction(job, body, last_line):
    (finding,) = job.script(body)
    assert finding.status is Status.FAIL
    assert pasted(finding)[-1] == last_line


@pytest.mark.parametrize(
    "body",
    [
        "Trainer(old_model=m)",
        "transformers.Seq2SeqTrainer(legacy=1, beams=2, processing_class=t)",
        "trl.Lenient(anything=1)",
        "trl.SFTConfig(mode='custom')",
        "trl.SFTConfig(output_dir='o', lr_scheduler_type='cosine')",
        "try:\n    Trainer(tokenizer=t)\nexcept TypeError:\n    Trainer(processing_class=t)",
        "try:\n    from transformers import AdamW\nexcept ImportError:\n    pass",
        "import contextlib\nwith contextlib.suppress(Exception):\n    from transformers import AdamW",
        "if transformers.__version__ < '5':\n    Trainer(tokenizer=t)",
        "class Mine(Trainer):\n    def __init__(self, tokenizer, **rest): super().__init__(**rest)\nMine(tokenizer=t)",
        "from dataclasses import dataclass\n@dataclass\nclass A(TrainingArguments):\n    own: int = 1\nA(own=2)",
        "import unsloth\nTrainer(tokenizer=t)",
        "Trainer.__init__ = patched\nTrainer(tokenizer=t)",
        "transformers.AdamW = object\nfrom transformers import AdamW",
        "from transformers import AutoModelForCausalLM, BertTokenizerFast, trainer_utils",
        "TrainingArguments(load_best_model_at_end=True, **settings())",
    ],
)
def test_a_healthy_look_alike_is_left_alone(job, body):
    assert not job.script(body)


@pytest.mark.parametrize("keyword", ["mode='keep_ends'", "report_to='wand'", "report_to=['WandB']"])
def test_a_value_that_is_only_undeclared_warns(job, keyword):
    (finding,) = job.script(f"trl.SFTConfig({keyword})")
    assert finding.status is Status.WARN


def test_a_keyword_moves_from_the_trainer_to_its_arguments(job):
    (finding,) = job.script("c = trl.SFTConfig(max_length=8)\ntrl.SFTTrainer(m, args=c, packing=True)")
    assert pasted(finding) == ["# remove packing from train.py:5", "packing=True  # train.py:4"]


@pytest.mark.parametrize(
    ("body", "flags", "fix"),
    [
        (TRAINS, "--eval_strategy steps", "--eval_strategy no"),
        (TRAINS, "--ddp_backend glo", "--ddp_backend gloo"),
        (TRAINS, "--lr_scheduler_type reduce_lr_on_plateau", "--lr_scheduler_type linear"),
        (TRAINS, "--save_steps 2.5", "--save_steps 2"),
        (TRAINS, "--load_best_model_at_end", "# remove --load_best_model_at_end"),
        (EVALUATES, "--load_best_model_at_end --eval_strategy epoch", "--save_strategy epoch"),
        (EVALUATES, "--load_best_model_at_end --eval_strategy steps --eval_steps 300", "--save_steps 600"),
        (EVALUATES, "--load_best_model_at_end --eval_strategy steps --save_steps 100", "--save_steps 500"),
        (EVALUATES, "--load_best_model_at_end --eval_strategy steps --eval_steps 100", None),
        (EVALUATES, "--load_best_model_at_end --eval_strategy epoch --save_strat epoch", None),
        (EVALUATES, "--load_best_model_at_end false --eval_strategy epoch --backend gloo", None),
    ],
)
def test_the_trainers_rules(job, body, flags, fix):
    assert [line for finding in job.script(body, flags) for line in pasted(finding)] == ([fix] if fix else [])


@pytest.mark.parametrize(
    ("call", "fails"),
    [
        ("parse_args_and_config()", True),
        ("parse_args_and_config(fail_with_unknown_args=False)", False),
        ("parse_args_and_config(return_remaining_strings=True)", False),
        ("parse_yaml_file('a.yaml')", True),
        ("parse_yaml_file('a.yaml', allow_extra_keys=True)", False),
    ],
)
def test_a_scripts_file_is_judged_only_if_its_parser_refuses(job, call, fails):
    alarms = job.script(f"trl.TrlParser(trl.SFTConfig).{call}", "--config a.yaml", **{"a.yaml": "max_seq_length: 8"})
    assert [pasted(each)[-1] for each in alarms] == (["max_length: 8  # in a.yaml"] if fails else [])


@pytest.mark.parametrize(
    ("line", "file", "fix"),
    [
        ("trl sft --config a.yaml", "max_seq_length: 8", "max_length: 8  # in a.yaml"),
        ("trl sft --config a.yaml --learning_rte 1", "learning_rate: 2", "--learning_rate 1"),
        ("trl sft --lr 1", "", "--learning_rate 1"),
        ("trl sft --config a.yaml", "save_strategy: no", 'save_strategy: "no"  # in a.yaml'),
        ("trl sft --config a.yaml --max-length 8 --pack --no_remove_unused_columns", "num_processes: 1", None),
        ("trl sft --config a.yaml --nproc_per_node 1", "env: {A: b}\nnum-machines: 1", None),
        ("torchrun -m trl.scripts.sft --config a.yaml", "unknown: 1", None),
        ("llamafactory-cli train a.yaml", "cutoff_length: 8", "cutoff_len: 8  # in a.yaml"),
        ("llamafactory-cli train a.yaml", "cutoff: 8", "cutoff_len: 8  # in a.yaml"),
        ("llamafactory-cli train a.yaml template=llama-3", "template: qwen", "template=llama3"),
        ("llamafactory-cli train a.yaml", "finetuning_type: LoRA", "finetuning_type: lora  # in a.yaml"),
        ("llamafactory-cli train a.yaml", "eval_strategy: steps", "val_size: 0.1  # in a.yaml"),
        ("llamafactory-cli train a.yaml", "eval_strategy: steps\nval_size: 10", None),
        ("ALLOW_EXTRA_ARGS=1 llamafactory-cli train a.yaml", "cutoff_length: 8", None),
        ("swift sft --train_type lora", "", "--tuner_type lora"),
        ("swift sft a.yaml", "torch_dtype: bf16", "torch_dtype: bfloat16  # in a.yaml"),
        ("swift sft --train_type lora --ignore_args_error true", "", None),
    ],
)
def test_a_frameworks_keys(job, line, file, fix):
    alarms = job.alarms(line, {"a.yaml": file})
    assert [(each.status, pasted(each)[-1]) for each in alarms] == ([(Status.FAIL, fix)] if fix else [])


@pytest.mark.parametrize(
    ("zero", "fix"),
    [
        ({"overlap_com": True}, '"overlap_comm": true  # in ds.json, under zero_optimization'),
        (
            {"offload_optimizer": {"device": "CPU"}},
            '"device": "cpu"  # in ds.json, under zero_optimization.offload_optimizer',
        ),
        (
            {"offload_optimizer": {"pin_memroy": True}},
            '"pin_memory": true  # in ds.json, under zero_optimization.offload_optimizer',
        ),
        ({"stage3_max_live_parameters": 1, "anything": "auto"}, None),
    ],
)
def test_deepspeeds_keys(job, zero, fix):
    config = {"train_batch_size": "auto", "ignored_by_deepspeed": 1, "zero_optimization": {"stage": 2, **zero}}
    alarms = job.script(TRAINS, "--deepspeed ds.json", **{"ds.json": json.dumps(config)})
    assert [pasted(each)[-1] for each in alarms if each.check == "deepspeed-config"] == ([fix] if fix else [])


def test_trl_hands_torchruns_flags_to_torchrun_if_this_release_does(job):
    (finding,) = job.alarms("trl sft --nnodes 2 --node_rank 2")
    assert "rank" in finding.summary
    (job.site / "trl/cli/commands/training.py").write_text("launch_args = rest")
    (finding,) = job.alarms("trl sft --nproc_per_node 2")
    assert finding.summary.endswith("has no --nproc_per_node")


def test_spare_gpus_are_no_fault_where_swift_generates_on_them(job):
    line = "NPROC_PER_NODE=3 swift rlhf --rlhf_type grpo"
    assert job.alarms(line, gpus=4)
    assert not job.alarms(f"{line} --use_vllm true", gpus=4)


def test_an_editable_install_is_read_in_its_checkout(job):
    checkout = job.folder / "checkout"
    checkout.mkdir()
    (job.site / "swift").rename(checkout / "swift")
    (job.site / "__editable___swift_finder.py").write_text(f"MAPPING = {{'swift': '{checkout}/swift'}}")
    assert job.alarms("swift sft --train_type lora", site_packages=(job.site,))


def test_a_strategy_turns_do_eval_on(job):
    body = PARSED + "Trainer(args=args, eval_dataset=[1] if args.do_eval else None).train()"
    assert not job.script(body, "--do_eval false --eval_strategy epoch")


def test_without_declarations_there_is_a_note_and_no_finding(job):
    (job.site / "trl/trainer.py").unlink()
    findings = job.findings("trl sft --nonsense 1")
    assert not job.alarms("trl sft --nonsense 1")
    assert any(note.startswith("Not compared") and "trl sft" in note for each in findings for note in each.notes)


def test_nothing_is_judged_where_other_releases_may_be_installed(job):
    assert not job.alarms("trl sft --nonsense 1", may_change=True)


def test_damaged_source_never_raises(tmp_path):
    install(tmp_path)
    generator = random.Random(14)
    for _ in range(150):
        path = tmp_path / generator.choice([name for name, source in SOURCES.items() if source])
        whole = path.read_text()
        start = generator.randrange(len(whole))
        path.write_text(whole[:start] + generator.choice("\n(\"'\\@:\0") + whole[start + generator.randrange(30) :])
        installed = Installed([tmp_path])
        for name in ("trl.SFTConfig", "transformers.Seq2SeqTrainer", "llamafactory.hparams.parser._TRAIN_ARGS"):
            declared = declared_by(installed, [name])
            for field in declared.fields if declared else ():
                choices = choices_of(installed, declared, field, by_parser=False)
                assert choices is None or choices.values
        assert lacks(installed, installed.module("trl"), "Absent", math.inf)
        path.write_text(whole)


def test_a_base_class_that_is_called_by_name(job):
    subclass = "class Mine(Trainer):\n    def __init__(self, heat, **rest):\n        Trainer.__init__(self, **rest)\n"
    assert job.script(subclass + "Mine(heat=2, model=m)") == []
    (finding,) = job.script(subclass + "Mine(heat=2, modle=m)")
    assert finding.summary == "the installed Trainer has no modle"


def test_meaning_goes_before_spelling():
    assert nearest("lora_rank", ["local_rank", "lora_r"]) == "lora_r"
    assert nearest("locl_rank", ["local_rank", "lora_r"]) == "local_rank"
    choices = SimpleNamespace(values=("cosine", "cosine_with_restarts", "constant_with_warmup"))
    assert meant_value("cosine_with_warmup", choices) == "cosine"
    assert meant_value("cosine_with_restart", choices) == "cosine_with_restarts"


def test_a_decorator_may_give_a_class_other_keywords(job):
    assert (
        job.script("import mixins\n@mixins.heated\nclass Mine(Trainer): pass\nMine(heat=2)", **{"mixins.py": ""}) == []
    )


def test_a_keyword_is_named_as_the_call_has_it(job):
    parsed = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--length')\n"
    (finding,) = job.script(parsed + "trl.SFTConfig(max_seq_length=p.parse_args().length)", "--length 8")
    assert finding.summary == "the installed SFTConfig has no max_seq_length"


def test_a_key_that_is_spread_into_a_call_is_mended_in_its_config(job):
    body = "import hydra\n@hydra.main('.', 'app', version_base=None)\n"
    body += "def main(cfg):\n    trl.SFTConfig(**cfg.train)\nmain()"
    (finding,) = job.script(body, "+train.max_lenght=8", **{"app.yaml": "train: {}"})
    assert pasted(finding) == ["# remove ++train.max_lenght", "++train.max_length=8"]


@pytest.fixture
def job_with_datasets(job):
    (job.site / "datasets").mkdir()
    (job.site / "datasets/__init__.py").write_text("from .load import load_dataset, is_xpu_available\n")
    (job.site / "datasets/ops.py").write_text("import sys\nthis_module.__dict__[name] = make(name)\n")
    return job


def test_a_name_that_datasets_has_dropped(job_with_datasets):
    (finding,) = job_with_datasets.script("from datasets import load_dataset, load_metric")
    assert finding.status is Status.FAIL
    assert pasted(finding) == ["from evaluate import load as load_metric  # after pip install evaluate"]


def test_a_test_for_one_device_is_not_offered_for_another(job_with_datasets):
    (finding,) = job_with_datasets.script("from datasets import is_tpu_available")
    assert pasted(finding) == []


@pytest.mark.parametrize(
    "body", ["import sys\nsys.path.insert(0, ROOT)\nfrom datasets import build", "from datasets.ops import Builder"]
)
def test_names_that_may_come_from_elsewhere(job_with_datasets, body):
    assert job_with_datasets.script(body) == []
