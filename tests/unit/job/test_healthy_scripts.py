"""Scripts that work, written in odd ways. Each is paired with the mistake that it looks like, which must show."""

import pytest

from preflight.core.findings import Status
from tests.support.scripts import Project
from tests.unit.job.test_declarations import PARSED, Job

TRAIN = "Trainer(model=None, args=args).train()\n"
STALE_CALL = "Trainer(model=None, tokenizer=None)\n"
STALE_IMPORT = "from transformers.trainer_utils import Gone\n"


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def statuses(findings):
    return [finding.status for finding in findings]


@pytest.mark.parametrize(
    "change",
    [
        "args.__dict__.update(eval_strategy='no')",
        "args.__dict__['eval_strategy'] = 'no'",
        "vars(args)['eval_strategy'] = 'no'",
        "object.__setattr__(args, 'eval_strategy', 'no')",
        "args.__setattr__('eval_strategy', 'no')",
        "for each in [args]:\n    each.eval_strategy = 'no'",
    ],
)
def test_arguments_that_change_after_parsing(job, change):
    assert not job.script(f"{PARSED}{change}\n{TRAIN}", "--eval_strategy steps")
    other_field = change.replace("eval_strategy", "save_strategy")
    assert statuses(job.script(f"{PARSED}{other_field}\n{TRAIN}", "--eval_strategy steps")) == [Status.FAIL]


@pytest.mark.parametrize(
    ("mend", "stale"),
    [
        ("transformers.trainer_utils.__dict__['Gone'] = 1", STALE_IMPORT),
        ("vars(transformers.trainer_utils).setdefault('Gone', 1)", STALE_IMPORT),
        ("import importlib\nimportlib.import_module('transformers.trainer_utils').Gone = 1", STALE_IMPORT),
        ("import sys\nsys.modules.setdefault('transformers.gone', sys)", "import transformers.gone\n"),
        ("for cls in (Trainer, TrainingArguments):\n    setattr(cls, '__init__', print)", STALE_CALL),
        ("from unittest import mock\nmock.patch.object(Trainer, '__init__', print).start()", STALE_CALL),
        ("from unittest.mock import patch\npatch('transformers.Trainer.__init__', print).start()", STALE_CALL),
    ],
)
def test_a_library_that_is_patched(job, mend, stale):
    assert not job.script(f"{mend}\n{stale}")
    assert statuses(job.script(stale)) == [Status.FAIL]


def test_a_keyword_that_is_tried_with_parsed_arguments(job):
    old, new = "Trainer(args=args, tokenizer=None)", "Trainer(args=args, processing_class=None)"
    assert not job.script(f"{PARSED}try:\n    {old}\nexcept TypeError:\n    {new}\n")


@pytest.mark.parametrize(
    ("manager", "suppresses"),
    [
        ("@contextmanager\ndef guard():\n try:\n  yield\n except TypeError:\n  pass", True),
        ("@contextmanager\ndef guard():\n try:\n  yield\n finally:\n  print()", False),
        ("class guard:\n def __exit__(self, kind, *rest):\n  return kind is TypeError", True),
        ("class guard:\n def __exit__(self, *rest):\n  return False", False),
    ],
)
def test_a_context_manager_of_the_scripts_own(job, manager, suppresses):
    alarms = job.script(f"from contextlib import contextmanager\n{manager}\nwith guard():\n    {STALE_CALL}")
    assert statuses(alarms) == ([] if suppresses else [Status.FAIL])


def test_a_generator_that_is_never_asked(job):
    assert not job.script(f"def rows():\n    {STALE_CALL}    yield 1\nsource = rows()\n")
    assert job.script(f"def rows():\n    {STALE_CALL}    return (lambda: (yield))\nsource = rows()\n")


def test_a_helper_that_ends_the_program(job):
    helper = "import sys, signal\ndef finish(*given):\n    sys.exit(0)\n"
    assert not job.script(f"{helper}if '--dry' in sys.argv:\n    finish()\n{STALE_CALL}", "--dry")
    assert job.script(f"{helper}if '--dry' in sys.argv:\n    finish()\n{STALE_CALL}")
    assert job.script(f"{helper}def listen():\n    signal.signal(15, finish)\nlisten()\n{STALE_CALL}")


@pytest.mark.parametrize(
    ("keywords", "change"),
    [
        ("load_best_model_at_end=True", "alias = given\nalias |= {'eval_strategy': 'steps'}"),
        ("note=1", "given.popitem()"),
        ("note=1", "given.__delitem__('note')"),
    ],
)
def test_keywords_that_change_in_place(job, keywords, change):
    assert not job.script(f"given = dict({keywords})\n{change}\nTrainingArguments(**given)\n")
    assert job.script(f"given = dict({keywords})\nTrainingArguments(**given)\n")


def test_a_field_that_is_declared_under_a_condition(job):
    cls = "class Mine(TrainingArguments):\n    if transformers.__version__ > '4':\n        alpha: int = 1\n"
    assert not job.script(cls + "Mine(alpha=2)\n")
    assert job.script(cls + "Mine(beta=2)\n")


def test_a_subclass_that_widens_a_set_of_choices(job):
    parse = "HfArgumentParser(Mine).parse_args_into_dataclasses()\n"
    assert not job.script("class Mine(trl.SFTConfig):\n    mode: str = ''\n" + parse, "--mode keep_ends")
    assert job.script("class Mine(trl.SFTConfig):\n    pass\n" + parse, "--mode keep_ends")


@pytest.mark.parametrize(
    "write",
    [
        "(pathlib.Path.cwd() / 'rows.jsonl').write_text('')",
        "open(os.path.join(os.getcwd(), 'rows.jsonl'), 'w')",
        "table.to_json(pathlib.Path('data') / 'rows.jsonl')",
    ],
)
def test_a_file_that_is_written_by_a_computed_path(tmp_path, write):
    assert Project(tmp_path).read("import os, pathlib\n", write).script.written_files == {"rows.jsonl"}


@pytest.mark.parametrize(
    "change",
    [
        "globals()['when'] = 'no'",
        "globals().update(when='no')",
        "def override(key, value):\n    globals()[key] = value\noverride(*input().split())",
        "exec(open('overrides.py').read())",
        "try:\n    from site_settings import *\nexcept ImportError:\n    pass",
    ],
)
def test_a_constant_that_is_set_anew(job, change):
    rest = "Trainer(args=TrainingArguments(eval_strategy=when))\n"
    assert not job.script(f"when = 'steps'\n{change}\n{rest}")
    assert job.script(f"when = 'steps'\n{rest}")
    assert job.script(f"when = 'steps'\n{change}\n{STALE_CALL}")  # all else is still known


@pytest.mark.parametrize(
    ("members", "use"),
    [
        (" @property\n def on(self):\n  pass\n @on.setter\n def on(self, value):\n  {}", "Switch().on = False"),
        (" @property\n def on(self):\n  {}\n @on.setter\n def on(self, value):\n  pass", "print(Switch().on)"),
        (" def __enter__(self):\n  {}", "with Switch():\n pass"),
        (" def __exit__(self, *error):\n  {}", "with Switch():\n pass"),
    ],
)
def test_methods_that_python_calls_by_itself(job, members, use):
    switch = "class Switch:\n" + members.format("args.eval_strategy = 'no'")
    assert not job.script(f"{PARSED}{switch}\n{use}\n{TRAIN}", "--eval_strategy steps")
    assert job.script(f"{PARSED}{switch}\n{TRAIN}", "--eval_strategy steps")


def test_a_subclass_that_makes_its_instances_itself(job):
    assert not job.script("class Mine(Trainer):\n def __new__(cls, alpha):\n  return Trainer()\nMine(alpha=1)\n")


def test_a_flag_whose_action_sets_other_options(job):
    script = (
        "import argparse\n"
        "class Quick(argparse.Action):\n def __call__(self, parser, found, *rest):\n  found.when = 'no'\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--when', default='steps')\n"
        "parser.add_argument('--quick', action=Quick, nargs=0)\n"
        "Trainer(args=TrainingArguments(eval_strategy=parser.parse_args().when))\n"
    )
    assert not job.script(script, "--quick")
    assert job.script(script)


def test_a_default_that_is_never_made(job):
    plan = "@dataclass\nclass Plan:\n    trainer: object = field(default_factory=make)\n"
    assert not job.script(f"from dataclasses import dataclass, field\ndef make():\n    {STALE_CALL}{plan}Plan(1)\n")


@pytest.mark.parametrize(
    ("ending", "is_clean"),
    [
        ("raise SystemExit", True),
        ("raise SystemExit(0)", True),
        ("os.execv('/other/python', ['python'])", True),
        ("raise SystemExit('no data')", False),
    ],
)
def test_other_ways_to_end_before_a_stale_line(job, ending, is_clean):
    alarms = job.script(f"import os\nif os.path.exists('done'):\n    {ending}\n{STALE_CALL}")
    assert statuses(alarms) == ([] if is_clean else [Status.FAIL])
