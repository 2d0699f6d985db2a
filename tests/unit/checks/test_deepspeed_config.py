import json

import pytest

from preflight.core.findings import Status
from preflight.facts.job import AccelerateSettings
from preflight.job.edits import write_fix
from preflight_checks.deepspeed_config import config_is_consistent
from tests.support.scripts import TRAINER, Project
from tools.compare_deepspeed import BY_HAND

AUTO = {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": "auto"}
TRIPLE = {"train_batch_size": 128, "train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 16}


def judge(folder, config, source=TRAINER, line="", **job):
    project = Project(folder)
    project.write("ds.json", json.dumps(AUTO | config))
    return project.read(source, line=f"--deepspeed ds.json {line}", **job).judge(config_is_consistent)


def test_the_triple_is_one_failure_with_its_numbers(tmp_path):
    line = "--per_device_train_batch_size 1 --gradient_accumulation_steps 16"
    [finding] = judge(tmp_path, TRIPLE, line=line, nproc_per_node=7)
    assert (finding.status, finding.summary) == (Status.FAIL, "train_batch_size is 128, but 1 x 16 x 7 is 112")
    assert not judge(tmp_path, TRIPLE, line=line, nproc_per_node=4, nnodes=2, min_nodes=2)


@pytest.mark.parametrize("source", ["import house\nhouse.main()", BY_HAND.replace("None", "None, mpu=deepspeed.x")])
def test_ranks_that_may_not_share_the_batch_only_warn(tmp_path, source):
    assert [each.status for each in judge(tmp_path, TRIPLE, source, nproc_per_node=7)] == [Status.WARN]


def test_a_mismatch_names_both_values(tmp_path):
    [finding] = judge(tmp_path, {"optimizer": {"params": {"lr": 1e-4}}, "bf16": {"enabled": True}})
    assert finding.data == {
        "optimizer.params.lr": {"deepspeed": 1e-4, "trainer": 5e-5},
        "bf16.enabled": {"deepspeed": True, "trainer": False},
    }


def test_a_value_that_the_script_computes_is_not_compared(tmp_path):
    source = TRAINER.replace(
        "model = ", "training = TrainingArguments(deepspeed='ds.json', learning_rate=sys.f())\nmodel = "
    )
    assert not judge(tmp_path, {"optimizer": {"params": {"lr": 1e-4}}}, source)


def test_accelerates_accumulation_must_be_the_trainers(tmp_path):
    launched = AccelerateSettings(distributed_type="DEEPSPEED", deepspeed={"gradient_accumulation_steps": 4})
    project = Project(tmp_path).read(TRAINER, accelerate=launched)
    [finding] = project.judge(config_is_consistent)
    assert write_fix(finding, project.job, project.training).fix.endswith("--gradient_accumulation_steps 4")
    assert not project.read(line="--gradient_accumulation_steps 4", accelerate=launched).judge(config_is_consistent)


def test_a_config_that_the_script_edits_is_no_failure(tmp_path):
    edit = "training.deepspeed_plugin.deepspeed_config['train_batch_size'] = 112\n"
    source = TRAINER.replace("model = ", edit + "model = ")
    assert {each.status for each in judge(tmp_path, TRIPLE, source, nproc_per_node=7)} == {Status.WARN}


@pytest.mark.parametrize("write", ["open('made.json', 'w')", "pathlib.Path('made.json').write_text('')", "pass"])
def test_a_config_that_the_script_writes_need_not_exist(tmp_path, write):
    project = Project(tmp_path).read(f"import pathlib\n{write}\n", TRAINER, line="--deepspeed made.json")
    assert bool(project.training.problems) == (write == "pass")


def test_a_total_that_was_not_checked_is_unknown(tmp_path):
    judge(tmp_path, TRIPLE)
    line = "--deepspeed ds.json --per_device_train_batch_size 1 --gradient_accumulation_steps 16"
    [finding] = Project(tmp_path).read(line=line, nproc_per_node=None).findings(config_is_consistent)
    assert finding.status is Status.UNKNOWN
