import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.core.findings import Status
from preflight.facts.job import Launch
from preflight_checks.launch.flags import one_device_per_rank, takes_its_flags, takes_local_rank, trainer_takes_keywords
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project

PARSER = "import argparse, sys\np = argparse.ArgumentParser()\np.add_argument('--learning-rate')\n"


def judge(project):
    checks = takes_local_rank, takes_its_flags, trainer_takes_keywords, one_device_per_rank
    return project.judge(*checks, launch=Launch(job=project.job))


@pytest.mark.parametrize("given", ["--local-rank", "--local_rank", "--learning_rate", "--learn"])
@pytest.mark.parametrize(
    "rest",
    [
        "p.parse_args()",
        "p.add_argument('--local_rank')\np.parse_args()",
        "p.add_argument_group('g').add_argument('--local-rank', '--local_rank')\np.parse_args(sys.argv[1:])",
        "p.parse_known_args()",
        "p.parse_args([])",
        "class Lax(argparse.ArgumentParser):\n def error(self, message): pass\nLax().parse_args()",
        "for n in ('local-rank', 'local_rank', 'learning_rate', 'learn'): p.add_argument('--' + n)\np.parse_args()",
        "kept = sys.argv\nsys.argv = kept[:1]\np.parse_args()\nsys.argv = kept",
        "p.error = print\np.parse_args()",
        "list(map(p.add_argument, ['--local-rank', '--local_rank', '--learning_rate', '--learn']))\np.parse_args()",
        "del sys.argv[1]\np.parse_args()",
        "sys.argv = sys.argv[:1]\np.parse_args()",
        "argparse.ArgumentParser(parents=[p], add_help=False, allow_abbrev=False).parse_args()",
    ],
)
def test_a_flag_fails_exactly_when_argparse_refuses_it(tmp_path, rest, given):
    program = {"injected": given} if "local" in given else {"arguments": (f"{given}=0",)}
    findings = judge(Project(tmp_path).read(PARSER, rest, program=program))
    real = subprocess.run([sys.executable, "-S", "train.py", f"{given}=0"], cwd=tmp_path, capture_output=True)
    assert [each.status for each in findings] == [Status.FAIL] * bool(real.returncode)


@pytest.mark.parametrize("given", ["p", "{'all': [p]}", "p.add_argument", "sys.argv"])
def test_a_library_may_add_flags(tmp_path, given):
    rest = f"import house\nhouse.extend({given})\np.parse_args()"
    assert not judge(Project(tmp_path).read(PARSER, rest, line="--other"))


@pytest.mark.parametrize(
    ("change", "python", "fails"),
    [
        ("", {}, True),
        ("", {"may_change": True}, False),
        ("del given['old']", {}, False),
        ("import house\nhouse.modernise(given)", {}, False),
        ("os.system('pip install transformers==4.30')", {}, False),
    ],
)
def test_a_keyword_fails_only_if_it_reaches_this_version(tmp_path, change, python, fails):
    project = Project(tmp_path)
    project.write(project.site / "transformers/training_args.py", "class TrainingArguments:\n    output_dir: str")
    project.read(HEAD, "given = {'old': 1}\n", change, "\nTrainingArguments(**given)", python=python)
    assert bool(judge(project)) is fails


@pytest.mark.parametrize(("version", "refused"), [("4.45.2", True), ("4.46.0", False)])
def test_the_trainers_parser_learnt_hyphens(tmp_path, version, refused):
    project = Project(tmp_path, transformers=version)
    assert len(judge(project.read(TRAINER, program={"injected": "--local-rank"}))) == refused
    assert not judge(project.read(line="--unseen_flag", program={"injected": "--local_rank"}))


def test_against_the_installed_training_arguments(tmp_path):
    transformers = pytest.importorskip("transformers")
    project = Project(tmp_path)
    shutil.copy(Path(transformers.__file__).with_name("training_args.py"), project.site / "transformers")
    every = " ".join(f"--{field.name} 1" for field in dataclasses.fields(transformers.TrainingArguments) if field.init)
    assert not judge(project.read(TRAINER, line=every + " --no_remove_unused_columns"))
    for source, line in (
        (TRAINER, "--evaluation_strategy no"),
        (HEAD + "TrainingArguments(evaluation_strategy=0)", ""),
    ):
        [finding] = judge(project.read(source, line=line))
        assert finding.status is Status.FAIL
        assert finding.fix.replace("-", "_").endswith("eval_strategy")


def test_device_map_auto_under_several_ranks(tmp_path):
    project = Project(tmp_path).read(HEAD, LOAD.replace(")", ", device_map='auto')"), TRAIN)
    assert [each.status for each in judge(project)] == [Status.WARN]
    assert not judge(project.read(nproc_per_node=1))
