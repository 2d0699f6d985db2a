"""The `launch` check's view of a script's flags, beside the real argparse and TrainingArguments."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.core.findings import Status
from preflight.facts.job import Launch
from preflight_checks.launch import keys_are_declared
from preflight_checks.launch.flags import one_device_per_rank, takes_its_flags, takes_local_rank
from tests.support.scripts import HEAD, TRAINER, Project

PARSER = "import argparse, sys\np = argparse.ArgumentParser()\np.add_argument('--learning-rate')\n"


def judge(project):
    checks = takes_local_rank, takes_its_flags, keys_are_declared, one_device_per_rank
    return project.judge(*checks, launch=Launch(job=project.job), keys=project.review())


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


def test_against_the_installed_training_arguments(tmp_path):
    transformers = pytest.importorskip("transformers")
    project = Project(tmp_path)
    shutil.copy(Path(transformers.__file__).with_name("training_args.py"), project.site / "transformers")
    every = " ".join(f"--{field.name} 1" for field in dataclasses.fields(transformers.TrainingArguments) if field.init)
    assert not judge(project.read(TRAINER, line=every + " --no_remove_unused_columns"))
    for source, line, offer in (
        (TRAINER, "--evaluation_strategy no", "__eval_strategy no  # in place of __evaluation_strategy"),
        (HEAD + "TrainingArguments(evaluation_strategy=0)", "", "eval_strategy=0  # train.py:12"),
    ):
        [finding] = judge(project.read(source, line=line))
        assert finding.status is Status.FAIL
        assert finding.fix.replace("-", "_").endswith(offer)
