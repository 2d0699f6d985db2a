import pytest

from preflight.core.findings import Status
from preflight.facts.job import Launch
from preflight_checks.launch import keys_are_declared
from preflight_checks.launch.flags import one_device_per_rank, takes_its_config_file, takes_its_flags, takes_local_rank
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project

PARSER = "import argparse, sys\np = argparse.ArgumentParser()\np.add_argument('--learning-rate')\n"


def judge(project):
    checks = takes_local_rank, takes_its_flags, keys_are_declared, one_device_per_rank
    return project.judge(*checks, launch=Launch(job=project.job), keys=project.review())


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
    declaration = "@dataclass\nclass TrainingArguments:\n    output_dir: str"
    project.write(project.site / "transformers/training_args.py", declaration)
    project.read(HEAD, "given = {'old': 1}\n", change, "\nTrainingArguments(**given)", python=python)
    assert bool(judge(project)) is fails


@pytest.mark.parametrize(("version", "refused"), [("4.45.2", True), ("4.46.0", False)])
def test_the_trainers_parser_learnt_hyphens(tmp_path, version, refused):
    project = Project(tmp_path, transformers=version)
    assert len(judge(project.read(TRAINER, program={"injected": "--local-rank"}))) == refused
    assert not judge(project.read(line="--unseen_flag", program={"injected": "--local_rank"}))


def test_device_map_auto_under_several_ranks(tmp_path):
    project = Project(tmp_path).read(HEAD, LOAD.replace(")", ", device_map='auto')"), TRAIN)
    assert [each.status for each in judge(project)] == [Status.WARN]
    assert not judge(project.read(nproc_per_node=1))


@pytest.mark.parametrize(
    ("rest", "line", "fails"),
    [
        ("p.parse_args()", "run.yaml --learning-rate 1", True),
        ("p.parse_args()", "--config run.yaml", False),
        ("p.parse_known_args()", "run.yaml", False),
        ("p.add_argument('file', nargs='?')\np.parse_args()", "run.yaml", False),
        ("p.parse_args(sys.argv[2:])", "run.yaml", False),
        ("file = sys.argv.pop(1)\np.parse_args()", "run.yaml", False),
        ("if not sys.argv[1].endswith('.yaml'):\n p.parse_args()", "run.yaml", False),
    ],
)
def test_a_config_file_without_its_flag(tmp_path, rest, line, fails):
    project = Project(tmp_path)
    project.write("run.yaml", "seed: 1")
    alarms = project.read(PARSER, "p.add_argument('--config')\n", rest, line=line).judge(takes_its_config_file)
    assert [alarm.fix.splitlines()[-1] for alarm in alarms] == (["  --config run.yaml"] if fails else [])
