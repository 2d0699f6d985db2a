"""Mistakes with a trainer, read from scripts, each beside a healthy twin."""

import pytest

from preflight.probes.packages import requirements
from preflight_checks._issues import reporter
from preflight_checks.packages import versions_fit
from tests.support import frameworks
from tests.support.scripts import HEAD, LOAD, TRAIN, Project

INSTALLED_TRAINER = """
class Trainer:
    def _inner_training_loop(self):
        loss = self.training_step(model, inputs, num_items_in_batch)

    def training_step(self, model: Module, inputs: dict, num_items_in_batch=None):
        return self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)

    def compute_loss(self, model: Module, inputs: dict, return_outputs: bool = False, num_items_in_batch=None): ...

    def _maybe_log_save_evaluate(self):
        self.log(logs, start_time)
        self._save_checkpoint(model, trial)

    def log(self, logs, start_time=None): ...

    def _save_checkpoint(self, model, trial): ...

    def get_train_dataloader(self):
        return self._get_dataloader(sampler_fn=self._get_train_sampler)

    def _get_dataloader(self, sampler_fn):
        return sampler_fn(dataset)

    def _get_train_sampler(self, train_dataset=None): ...
"""
OLD_LOSS = "def compute_loss(self, model, inputs, return_outputs=False): ..."


def statuses(project):
    return [finding.status.value for finding in project.judge(reporter("launch"), reporter("packages"))]


def stale_methods(tmp_path, *methods, last="Mine(model=model, args=training).train()", installed=INSTALLED_TRAINER):
    project = Project(tmp_path)
    project.write(project.site / "transformers/trainer.py", installed)
    body = "".join(f"    {line}\n" for line in methods)
    return project.read(HEAD, LOAD, f"class Mine(Trainer):\n{body}{last}\n").review().problems


@pytest.mark.parametrize(
    ("method", "certain", "says"),
    [
        (OLD_LOSS, True, "no keyword num_items_in_batch"),
        ("def training_step(self, model, inputs, **others): ...", True, "no place for num_items_in_batch"),
        ("def log(self, logs): ...", False, "no place for start_time"),
        ("def _save_checkpoint(self, model, trial, metrics): ...", False, "gets no metrics"),
        ("def _get_train_sampler(self): ...", False, "no place for dataset"),
    ],
)
def test_a_stale_override_is_found_and_its_fix_clears_it(tmp_path, method, certain, says):
    [problem] = stale_methods(tmp_path, method)
    assert problem.certain == certain
    assert says in problem.cause
    assert stale_methods(tmp_path, problem.fix.splitlines()[-1].strip() + " ...") == ()


@pytest.mark.parametrize(
    "methods",
    [
        ["def compute_loss(self, model, inputs, **others): ..."],
        ["def compute_loss(self, model, inputs, *, num_items_in_batch): ..."],
        ["def training_step(self, *given): ..."],
        ["def _save_checkpoint(self, model, trial, metrics=None): ..."],
        [OLD_LOSS, "def training_step(self, model, inputs, items=None): ..."],
        ["@torch.compile", OLD_LOSS],
    ],
)
def test_an_override_that_fits_or_may_not_be_called_is_left_alone(tmp_path, methods):
    assert stale_methods(tmp_path, *methods) == ()


@pytest.mark.parametrize(
    "last",
    [
        "Mine(model=model, args=training).predict([])",
        "Trainer.training_step = print\nMine(model=model, args=training).train()",
        "trainer = Mine(model=model, args=training)\ntrainer.training_step = print\ntrainer.train()",
        "import unsloth\nMine(model=model, args=training).train()",
    ],
)
def test_a_trainer_that_is_patched_or_never_trains_is_left_alone(tmp_path, last):
    assert stale_methods(tmp_path, OLD_LOSS, last=last) == ()


def test_a_mixin_behind_the_trainer_overrides_nothing(tmp_path):
    last = f"class Mixin:\n    {OLD_LOSS}\nclass Both(Mine, Mixin): ...\nBoth(model=model, args=training).train()"
    assert stale_methods(tmp_path, "pass", last=last) == ()


def test_an_override_that_takes_one_of_the_trainers_calls_is_no_failure(tmp_path):
    call = "        return self.compute_loss(model, inputs, num"
    choice = "        if self.model_accepts_loss_kwargs:\n            return self.compute_loss(model, inputs)\n"
    [problem] = stale_methods(tmp_path, OLD_LOSS, installed=INSTALLED_TRAINER.replace(call, choice + call))  # as 4.47.0
    assert not problem.certain


GRPO = """
from trl import GRPOConfig, GRPOTrainer
GRPOTrainer(model="a/b", args=GRPOConfig(output_dir="out", {})).train()
"""


@pytest.mark.parametrize(
    ("trl", "keywords", "expected"),
    [
        ("1.20.0", "per_device_train_batch_size=3", ["fail"]),
        ("1.20.0", "per_device_train_batch_size=3, num_generations=6", []),
        ("1.20.0", "per_device_train_batch_size=1, gradient_accumulation_steps=4", []),
        ("0.16.0", "per_device_train_batch_size=1, gradient_accumulation_steps=4", ["fail"]),
        ("0.14.0", "per_device_train_batch_size=3", []),
        ("1.20.0", "per_device_train_batch_size=3, steps_per_generation=4", []),
        ("1.20.0", "per_device_train_batch_size=3, num_generations=int(input())", []),
        ("1.20.0", "per_device_train_batch_size=3, **eval(input())", []),
        ("1.20.0", "per_device_eval_batch_size=1, eval_strategy='steps'", ["fail"]),
        ("1.20.0", "per_device_eval_batch_size=1, eval_strategy='steps', num_generations_eval=2", []),
        ("1.20.0", "per_device_eval_batch_size=1", []),
    ],
)
def test_grpo_needs_whole_groups(tmp_path, trl, keywords, expected):
    assert statuses(Project(tmp_path, trl=trl).read(GRPO.format(keywords))) == expected


@pytest.mark.parametrize(
    ("before", "after", "batch", "expected"),
    [
        ("", "", 3, ["fail"]),
        ("", "config.run_name = 'mine'", 3, ["fail"]),
        ("", "config.per_device_train_batch_size = 1", 4, ["fail"]),  # a launch ends in a mismatch of shapes
        ("parser.set_defaults(gradient_accumulation_steps=2)", "config.gradient_accumulation_steps = 1", 2, []),
        ("", "config.eval_strategy = 'steps'", 4, []),
        ("parser.set_defaults(num_generations=6)", "", 3, []),
        ("parser.set_defaults(num_generations=5)", "", 4, ["fail"]),
        ("sys.argv += ['--num_generations', '6']", "", 3, []),
        ("sys.argv.extend(input().split())", "", 3, []),
        ("os.environ['WORLD_SIZE'] = input()", "", 3, []),
    ],
)
def test_grpos_numbers_as_its_config_sees_them(tmp_path, before, after, batch, expected):
    script = f"""
        import os, sys, trl
        parser = trl.TrlParser(trl.GRPOConfig)
        {before}
        (config,) = parser.parse_args_and_config()
        {after}
        trl.GRPOTrainer(model="a/b", args=config).train()
    """
    line = f"--per_device_train_batch_size {batch} --per_device_eval_batch_size {5 if 'eval' in after else 8}"
    assert statuses(Project(tmp_path, trl="1.20.0").read(script, line=line)) == expected


def test_a_flag_that_grpo_never_gets_is_not_its_number(tmp_path):
    parser = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--num_generations', type=int)\n"
    script = parser + "p.parse_args()\n" + GRPO.format("per_device_train_batch_size=4")
    assert statuses(Project(tmp_path, trl="1.20.0").read(script, line="--num_generations 3")) == []


def test_an_argument_that_is_set_after_training_is_not_what_training_had(tmp_path):
    change = "training.per_device_train_batch_size = 64\n"
    line = "--per_device_train_batch_size 2"
    assert Project(tmp_path).read(HEAD, LOAD, change, TRAIN, line=line).seen("micro_batch") == (64, True)
    assert Project(tmp_path).read(HEAD, LOAD, TRAIN, change, line=line).seen("micro_batch") == (2, False)


def test_a_model_that_is_adapted_after_the_trainer_got_it(tmp_path):
    script = """
        import peft, trl
        trl.SFTTrainer(model=model, args=training, peft_config=peft.LoraConfig()).train()
        model = peft.get_peft_model(model, peft.LoraConfig())
        print(model)
    """
    assert statuses(Project(tmp_path, trl="1.20.0").read(HEAD, LOAD, script)) == []


def test_a_subclass_may_have_another_number_of_generations(tmp_path):
    script = """
        import dataclasses, trl
        @dataclasses.dataclass
        class Config(trl.GRPOConfig):
            num_generations: int = 6
        trl.GRPOTrainer(model="a/b", args=Config(output_dir="out", per_device_train_batch_size=3)).train()
    """
    assert statuses(Project(tmp_path, trl="1.20.0").read(script)) == []


@pytest.mark.parametrize(("batch", "whole"), [(1, 4), (3, 4), (9, 8)])
def test_the_offered_batch_holds_whole_groups(tmp_path, batch, whole):
    project = Project(tmp_path, trl="1.20.0").read(GRPO.format(f"per_device_train_batch_size={batch}"))
    [finding] = project.judge(reporter("launch"))
    assert f"per_device_train_batch_size to {whole}" in finding.fix


@pytest.mark.parametrize(
    ("line", "config", "expected"),
    [
        ("model = get_peft_model(model, lora)", "lora", ["fail"]),
        ("model = get_peft_model(model, lora)", "None", []),
        (
            "def adapt(model):\n    model = get_peft_model(model, lora)\n    return model\nmodel = adapt(model)",
            "lora",
            ["fail"],
        ),
        ("def count(model):\n    model = get_peft_model(model, lora)\n    model.describe()\ncount(model)", "lora", []),
        ("if False:\n    model = get_peft_model(model, lora)\nget_peft_model(model, lora)", "lora", []),
        ("model = get_peft_model(model, lora, mixed=True)", "lora", []),
        ("adapted = get_peft_model(model, lora)", "lora", []),
        ("model = get_peft_model(model, lora).merge_and_unload()", "lora", []),
        ("if input():\n    model = get_peft_model(model, lora)", "lora", []),
    ],
)
def test_a_model_that_is_adapted_twice(tmp_path, line, config, expected):
    head = "from peft import LoraConfig, get_peft_model\nfrom trl import SFTTrainer\nlora = LoraConfig()\n"
    train = f"\nSFTTrainer(model=model, args=training, peft_config={config}).train()\n"
    assert statuses(Project(tmp_path, trl="1.20.0").read(HEAD, head, LOAD, line, train)) == expected


@pytest.mark.parametrize(
    ("keywords", "line", "expected"),
    [
        ("load_in_8bit=True", "--fsdp full_shard", ["warn"]),
        ("load_in_4bit=True", "--fsdp full_shard", ["warn"]),
        ("load_in_4bit=True, bnb_4bit_quant_storage=torch.bfloat16", "--fsdp full_shard", []),
        ("load_in_4bit=True", "--fsdp full_shard --bnb_4bit_quant_storage bfloat16", []),
        ("load_in_8bit=True", "", []),
    ],
)
def test_quantized_weights_under_fsdp(tmp_path, keywords, line, expected):
    load = f"""
        import peft
        bits = transformers.BitsAndBytesConfig({keywords})
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("a/b", quantization_config=bits), None)
    """
    assert statuses(Project(tmp_path).read(HEAD, load, TRAIN, line=line)) == expected


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        ("trainer.evaluate()\ntrainer.train()", True),
        ("trainer.train()\ntrainer.evaluate()", False),
        ("if input():\n    trainer.train()\ntrainer.evaluate()", False),
        ("model.train()\ntrainer.predict([])", True),
    ],
)
def test_an_evaluation_before_training(tmp_path, lines, found):
    script = Project(tmp_path).read(HEAD, LOAD, "trainer = Trainer(model=model, args=training)\n", lines).script
    assert bool(script.early_evaluation) == found


@pytest.mark.parametrize(("keywords", "expected"), [("", ["warn"]), ("use_liger_kernel=True", [])])
def test_liger_that_the_trainer_is_not_told_of(tmp_path, keywords, expected):
    script = f"""
        from liger_kernel.transformers import AutoLigerKernelForCausalLM
        from trl import SFTConfig, SFTTrainer
        model = AutoLigerKernelForCausalLM.from_pretrained("a/b")
        SFTTrainer(model=model, args=SFTConfig(output_dir="out", {keywords})).train()
    """
    assert statuses(Project(tmp_path, trl="0.19.0", liger_kernel="0.6.0").read(script)) == expected


@pytest.mark.parametrize(
    ("newest", "line", "refuses"),
    [
        ("4.45.0", "lmf train lf.yaml", True),
        ("4.45.0", "DISABLE_VERSION_CHECK=0 lmf train lf.yaml", True),
        ("4.45.0", "torchrun plain.py lf.yaml", True),
        ("4.49.0", "lmf train lf.yaml", False),
        ("4.45.0", "DISABLE_VERSION_CHECK=1 lmf train lf.yaml", False),
        ("4.45.0", "USE_V1=1 lmf sft --model org/m", False),
        ("4.45.0", "torchrun disables.py lf.yaml", False),
        ("4.45.0", "torchrun checkout/train.py lf.yaml", False),
    ],
)
def test_llama_factorys_own_test_of_versions(tmp_path, newest, line, refuses):
    project = Project(frameworks.write_files(tmp_path), llamafactory="0.9.2")
    code = f'\ndef check_dependencies() -> None:\n    check_version("transformers>=4.41,<={newest}")\n'
    project.write(project.site / "llamafactory/extras/misc.py", code)
    starts = "from llamafactory.train.tuner import run_exp\nrun_exp()\n"
    project.write("plain.py", starts)
    project.write("disables.py", "import os\nos.environ['DISABLE_VERSION_CHECK'] = '1'\n" + starts)
    project.write("checkout/train.py", starts)
    project.write("checkout/llamafactory/__init__.py", "")
    launch = frameworks.read(line, tmp_path)
    findings = project.read(HEAD).judge(
        versions_fit, requirements=requirements(project.python), job=launch.job, recipe=launch.recipe
    )
    refusal = "llamafactory needs transformers>=4.41,<=4.45.0, not 4.46.3"
    assert [finding.summary for finding in findings] == ([refusal] if refuses else [])


def test_a_file_of_arguments_is_no_config_file(tmp_path):
    assert Project(tmp_path).read(HEAD, line="@settings.yaml").arguments.file is None
