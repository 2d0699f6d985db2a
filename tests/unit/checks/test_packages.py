from pathlib import Path

import pytest

from preflight.core.findings import Status
from preflight.facts.command import Command
from preflight.facts.request import Options
from preflight.probes.packages import requirements
from preflight_checks import packages
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project

CHECKS = (packages.imports_resolve, packages.flags_have_packages, packages.versions_fit, packages.one_nccl_wheel)


def judge(project, *words):
    facts = {"requirements": requirements(project.python), "options": Options()}
    command = Command(words=words or ("torchrun",))
    return project.judge(*CHECKS, packages.launcher_is_the_active_one, command=command, **facts)


def summaries(project, *words):
    return [(each.status, each.summary) for each in judge(project, *words)]


def test_only_a_known_name_is_offered_to_pip(tmp_path):
    [finding] = judge(Project(tmp_path).read("import yaml, my_utils"))
    assert "pip install PyYAML\n" in finding.fix
    assert "PYTHONPATH" in finding.fix


def test_an_import_hook_may_supply_it(tmp_path):
    project = Project(tmp_path)
    project.write(project.site / "hook.pth", "import some_hook")
    assert [status for status, _ in summaries(project.read("import wandb, mine"))] == [Status.WARN]


def test_a_wrapper_may_install_it(tmp_path):
    assert not judge(Project(tmp_path).read("import wandb", python={"may_change": True}))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--deepspeed '{}'", "deepspeed"),
        ("--optim paged_adamw_8bit", "bitsandbytes"),
        ("--attn_implementation flash_attention_2", "flash_attn"),
        ("--use_liger_kernel", "liger_kernel"),
        ("--report_to tensorboard", "tensorboard"),
        ("", "accelerate"),
    ],
)
def test_what_flags_need(tmp_path, line, name):
    source = HEAD + LOAD.replace(")", ", attn_implementation=options.attn_implementation)") + TRAIN
    [finding] = judge(Project(tmp_path / "without", **{name: ""}).read(source, line=line))
    assert (finding.status, finding.data["missing"]) == (Status.FAIL, [name.replace("_", "-")])
    assert not judge(Project(tmp_path / "with", **{name: "9.0"}).read(source, line=line))


def test_one_missing_package_is_one_failure(tmp_path):
    project = Project(tmp_path, peft="").read(HEAD, LOAD, "import peft\nmodel = peft.get_peft_model(model)\n", TRAIN)
    assert summaries(project) == [(Status.FAIL, "the job's Python lacks peft")]


def test_a_pin_that_transformers_enforces_fails(tmp_path):
    project = Project(tmp_path, tokenizers="0.21.0")
    project.write(project.site / "transformers-4.46.3.dist-info/METADATA", "Requires-Dist: tokenizers (<0.21,>=0.20)\n")
    assert summaries(project.read(TRAINER)) == [(Status.WARN, "transformers needs tokenizers<0.21,>=0.20, not 0.21.0")]
    table = 'deps = {\n    "tokenizers": "tokenizers>=0.20,<0.21",\n    "torch": "torch>=9",\n}'
    project.write(project.site / "transformers/dependency_versions_table.py", table)
    assert summaries(project) == [(Status.FAIL, "transformers needs tokenizers>=0.20,<0.21, not 0.21.0")]


def test_only_packages_that_the_job_uses_count(tmp_path):
    project = Project(tmp_path)
    lines = 'Requires-Dist: torch>=9\nRequires-Dist: numpy; extra == "dev"\n'
    project.write(project.site / "peft-0.13.2.dist-info/METADATA", lines)
    assert not judge(project.read(TRAINER))
    assert summaries(project.read(TRAINER, "import peft")) == [(Status.WARN, "peft needs torch>=9, not 2.5.1")]


def test_two_nccl_wheels(tmp_path):
    project = Project(tmp_path, nvidia_nccl_cu12="2.21.5", nvidia_nccl_cu13="2.29.7").read(TRAINER)
    assert summaries(project) == [(Status.WARN, "nvidia-nccl-cu12 and nvidia-nccl-cu13 overwrite each other")]
    assert not judge(project.read(nproc_per_node=1))


def test_a_launcher_from_another_environment(tmp_path):
    project = Project(tmp_path).read(TRAINER, python={"active_prefix": Path("/envs/mine")})
    assert summaries(project) == [(Status.WARN, "torchrun is not from the active environment")]
    assert not judge(project, "/opt/bin/torchrun")
    [finding] = judge(project.read("import absent", python={"active_prefix": Path("/envs/mine")}))
    assert "/envs/mine/bin/python" in finding.fix


@pytest.mark.parametrize(
    ("module", "has", "lacks"),
    [("tomllib", (3, 11), (3, 10)), ("zoneinfo", (3, 9), (3, 8)), ("imp", (3, 11), (3, 12)), ("spwd", (3, 8), (3, 13))],
)
def test_the_standard_library_is_that_of_the_jobs_python(tmp_path, module, has, lacks):
    assert summaries(Project(tmp_path).read(f"import {module}", python={"python": has})) == []
    project = Project(tmp_path).read(f"import {module}", python={"python": lacks})
    assert summaries(project) == [(Status.FAIL, f"the job's Python lacks {module}")]


def test_setuptools_supplies_distutils(tmp_path):
    assert summaries(Project(tmp_path, setuptools="80").read("import distutils", python={"python": (3, 12)})) == []
    assert summaries(Project(tmp_path / "bare").read("import distutils", python={"python": (3, 12)}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("__editable___tools_1_finder.py", "MAPPING: dict[str, str] = {'acme.tools': '/src/acme/tools'}\n"),
        ("sitecustomize.py", "import sys\nsys.path.append('/src')\n"),
    ],
)
def test_what_start_up_code_may_supply_is_not_missing(tmp_path, name, text):
    project = Project(tmp_path)
    assert summaries(project.read("import acme.tools"))
    project.write(project.site / name, text)
    assert summaries(project.read()) == []


def test_flash_attention_on_ascend_needs_no_flash_attn(tmp_path):
    source = HEAD + LOAD.replace(")", ", attn_implementation='flash_attention_2')") + TRAIN
    assert judge(Project(tmp_path / "nvidia", flash_attn="").read(source))
    assert not judge(Project(tmp_path / "ascend", flash_attn="", torch_npu="2.7.1").read(source))


def test_an_optimizer_of_torchao_needs_no_bitsandbytes(tmp_path):
    assert not judge(Project(tmp_path, bitsandbytes="").read(HEAD + LOAD + TRAIN, line="--optim ao_adamw_8bit"))
