"""Which of TRL's trainers never hold the logits whole, and when GRPO holds a second model."""

import pytest

from preflight.memory.setup import setup_of
from tests.support.scripts import Project
from tests.support.workloads import workload
from tests.unit.job.test_frameworks import read

SCRIPT = """
from trl import {name}Config, {name}Trainer
{name}Trainer(model="org/m", args={name}Config(output_dir="out", {settings})).train()
"""


@pytest.mark.parametrize(
    ("name", "settings", "version", "fused"),
    [
        ("SFT", "loss_type='nll'", "1.14.2", False),
        ("SFT", "loss_type='nll'", "1.15.0", True),
        ("SFT", "use_liger_kernel=False", "1.20.0", True),
        ("DPO", "", "1.14.2", False),
        ("DPO", "", "1.20.0", True),
        ("KTO", "", "1.20.0", True),
        ("GRPO", "", "1.20.0", True),
        ("RLOO", "", "1.20.0", True),
        ("Reward", "", "1.20.0", False),
    ],
)
def test_a_script_fuses_as_its_trl_does(tmp_path, name, settings, version, fused):
    project = Project(tmp_path, trl=version).read(SCRIPT.format(name=name, settings=settings))
    assert project.training.fused_loss is fused


@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "grpo", "rloo"])
@pytest.mark.parametrize(("version", "fused"), [("1.6.0", False), ("1.15.0", True)])
def test_the_command_fuses_as_its_trl_does(tmp_path, task, version, fused):
    assert read(f"trl {task} --model_name_or_path org/m", tmp_path, trl=version).training.fused_loss is fused


@pytest.mark.parametrize(("beta", "second_model"), [(0.0, False), (0.04, True)])
def test_grpo_loads_a_reference_only_for_a_beta(beta, second_model):
    assert setup_of(workload(objective="grpo", arguments={"beta": beta})).second_model is second_model
