"""The rows of known issues against jobs that have them, and healthy look-alikes."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from preflight.catalog import discover
from preflight.facts.cuda import CudaDriver
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.model import Model
from preflight.facts.nccl import NcclLibrary, NcclSearch
from preflight.facts.packages import Requirements
from preflight.facts.python import Package, PythonEnv
from preflight.facts.training import Training
from preflight.knowledge.issues import ISSUES
from preflight.knowledge.issues.row import KnownIssue
from preflight_checks._issues import evaluate, reporter
from tests.support.judging import JOB, SCRIPT, judge, rehearsal, status
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project

LORA = "import peft\nmodel = peft.get_peft_model(model, peft.LoraConfig())\n"
ZERO3 = {"zero_optimization": {"stage": 3}}
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}


def with_zero(folder, config, *parts, **stack):
    project = Project(folder, **stack)
    project.write("ds.json", json.dumps(config))
    return project.read(*parts, line="--model_name_or_path org/model --deepspeed ds.json")


def model_of(**config):
    return Model(name="model", origin="config", config=config)


def python_with(may_change=False, **installed):
    packages = {name.replace("_", "-"): Package(version) for name, version in installed.items()}
    return PythonEnv(
        executable=Path("py"), prefix=Path("/env"), python=(3, 11), packages=packages, may_change=may_change
    )


def four(name, capability, driver="570.86.15"):
    devices = tuple(Gpu(index=index, name=name, capability=capability) for index in range(4))
    return Gpus(devices=devices, driver=driver, cuda=(12, 8))


ROW = KnownIssue(
    id="row",
    check="packages",
    source="a test",
    confirmed=True,
    fatal=True,
    versions={"torch": ">=2.4"},
    error="",
    summary="torch {torch}",
    cause="It stops.",
    fix=("Mend it.",),
)


def test_each_check_that_has_rows_reports_them():
    reporting = {check.id for check in discover().checks if check.function.__name__ == "known_issues"}
    assert reporting == {issue.check for issue in ISSUES}


def test_a_reporter_asks_only_for_what_its_rows_need():
    assert Model not in reporter("nccl").facts_needed
    assert Gpus not in reporter("packages").facts_needed


@pytest.mark.parametrize(
    ("row", "python", "expected"),
    [
        (ROW, python_with(torch="2.4.0a0+git"), "fail"),
        (ROW, python_with(torch="2.3.1"), None),
        (ROW, python_with(), None),
        (ROW, python_with(torch="nightly"), "warn"),
        (ROW, python_with(torch="2.3.1", may_change=True), "warn"),
        (ROW, None, "warn"),
        (ROW._replace(versions={"torch": "<2.4"}), None, None),
        (ROW._replace(confirmed=False), python_with(torch="2.4.0"), "warn"),
        (ROW._replace(fatal=False), python_with(torch="2.4.0"), "warn"),
    ],
)
def test_only_what_is_seen_confirmed_and_fatal_fails(row, python, expected):
    finding = evaluate(row, {"python": python})
    assert (finding and finding.status.value) == expected


@pytest.mark.parametrize(
    ("version", "cuda", "capability", "summary", "wheel"),
    [
        ((2, 7, 6), (11, 0), (8, 6), "NCCL 2.7.6 has no code for sm_86", ">=2.7.8"),
        ((2, 14, 3), (11, 7), (9, 0), "NCCL 2.14.3 has no code for sm_90", ">=2.15.1"),
        ((2, 21, 5), (12, 4), (10, 0), "NCCL 2.21.5 has no code for sm_100", ">=2.25.1"),
        ((2, 21, 5), (12, 4), (12, 0), "NCCL 2.21.5 has no code for sm_120", ">=2.25.1"),
        ((2, 27, 7), (13, 0), (7, 0), "NCCL for CUDA 13 has no code for sm_70", "==2.27.7"),
        ((2, 26, 2), (12, 8), (12, 0), "NCCL 2.26.2 is known to crash on sm_120", ">2.26.2"),
    ],
)
def test_nccl_against_the_gpu(version, cuda, capability, summary, wheel):
    search = NcclSearch(library=NcclLibrary(version=version, cuda=cuda))
    changes = (search, four("card", capability), CudaDriver(version=(12, 8), error=0))
    [finding] = judge(reporter("nccl"), *changes)
    assert (finding.status.value, finding.summary) == ("warn", summary)
    assert f"nvidia-nccl-cu12{wheel}" in finding.fix
    assert status(reporter("nccl"), *changes, rehearsal()) == "pass"
    assert not judge(reporter("nccl"), *changes, NcclSearch(library=NcclLibrary(version=(2, 27, 5), cuda=(12, 8))))


@pytest.mark.parametrize(
    ("driver", "accelerate", "changes", "expected"),
    [
        ("535.54.03", "1.0.0", (), ["fail"]),
        ("550.40.07", "1.0.0", (), []),
        ("550.40.07", "0.28.0", (), ["fail"]),
        ("535.54.03", "0.24.0", (), ["warn"]),
        ("535.54.03", "1.0.0", (Training(),), ["warn"]),
        ("535.54.03", "1.0.0", (SCRIPT._replace(sets_any_variable=True),), ["warn"]),
        ("535.54.03", "1.0.0", (SCRIPT._replace(environment={"NCCL_P2P_DISABLE": "1"}),), []),
        ("535.54.03", "1.0.0", (replace(JOB, launcher=JOB.launcher._replace(sets_rtx40_switches=True)),), []),
    ],
)
def test_rtx_40(driver, accelerate, changes, expected):
    machine = four("NVIDIA GeForce RTX 4090", (8, 9), driver)
    findings = judge(reporter("nccl"), machine, python_with(accelerate=accelerate), *changes)
    assert [finding.status.value for finding in findings] == expected


@pytest.mark.parametrize(
    ("transformers", "flash_attn", "more", "fails"),
    [
        ("4.46.3", "2.0.9", {}, True),
        ("4.46.3", "2.1.0", {}, False),
        ("5.27.0", "2.3.2", {}, True),
        ("5.27.0", "2.3.2", {"kernels": "0.9"}, False),
    ],
)
def test_the_least_flash_attn(tmp_path, transformers, flash_attn, more, fails):
    project = Project(
        tmp_path, transformers=transformers, flash_attn=flash_attn, torch="2.9.0", accelerate="1.12.0", **more
    )
    project.read(HEAD, LOAD.replace(")", ", attn_implementation='flash_attention_2')"), TRAIN)
    findings = project.judge(
        reporter("packages"), requirements=Requirements(present=frozenset(project.python.packages))
    )
    assert [finding.status.value for finding in findings] == (["fail"] if fails else [])


@pytest.mark.parametrize(
    ("keyword", "transformers", "warns"),
    [
        ("low_cpu_mem_usage=True", "4.50.3", True),
        ("low_cpu_mem_usage=True", "4.51.0", False),
        ("device_map={'': 0}", "5.0.0", True),
        ("device_map=None", "4.50.3", False),
    ],
)
def test_what_zero3_refuses_at_the_load(tmp_path, keyword, transformers, warns):
    project = with_zero(
        tmp_path, ZERO3, HEAD, LOAD.replace("path)", f"path, {keyword})"), TRAIN, transformers=transformers
    )
    assert bool(project.judge(reporter("deepspeed-config"))) == warns


def test_a_load_before_the_arguments_is_not_partitioned(tmp_path):
    script = """
        from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
        model = AutoModelForCausalLM.from_pretrained("a/b", low_cpu_mem_usage=True)
        Trainer(model, TrainingArguments(deepspeed="ds.json")).train()
    """
    project = with_zero(tmp_path, ZERO3, script)
    assert project.training.strategy == "zero3"
    assert not project.judge(reporter("deepspeed-config"))


@pytest.mark.parametrize(
    ("optimizer", "extra", "warns"),
    [
        ("torch.optim.AdamW([])", {}, True),
        ("torch.optim.AdamW([])", {"zero_force_ds_cpu_optimizer": False}, False),
        ("deepspeed.ops.adam.DeepSpeedCPUAdam([])", {}, False),
        ("None", {}, False),
    ],
)
def test_offload_with_the_scripts_optimizer(tmp_path, optimizer, extra, warns):
    script = f"import deepspeed, torch\ndeepspeed.initialize(model=None, optimizer={optimizer}, config='ds.json')"
    assert bool(with_zero(tmp_path, OFFLOAD | extra, script).judge(reporter("deepspeed-config"))) == warns


@pytest.mark.parametrize(("transformers", "warns"), [("4.28.1", True), ("4.31.0", False)])
def test_offload_with_the_trainers_optimizer(tmp_path, transformers, warns):
    project = with_zero(tmp_path, OFFLOAD, TRAINER, transformers=transformers)
    assert bool(project.judge(reporter("deepspeed-config"))) == warns


@pytest.mark.parametrize(
    ("value", "hidden", "transformers", "fails"),
    [
        ("auto", 4096, "4.44.2", True),
        ("auto", 5120, "4.44.2", False),
        ("auto", 4096, "4.45.0", False),
        (3774873.6, 4096, "4.45.0", True),
        (5e8, 4096, "4.44.2", False),
    ],
)
def test_the_prefetch_bucket(tmp_path, value, hidden, transformers, fails):
    config = {"zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": value}}
    project = with_zero(tmp_path, config, TRAINER, transformers=transformers)
    assert bool(project.judge(reporter("deepspeed-config"), model=model_of(hidden_size=hidden))) == fails


@pytest.mark.parametrize(
    ("adapter", "transformers", "warns"), [(LORA, "4.57.1", 1), (LORA, "5.0.0", 0), ("", "4.57.1", 0)]
)
def test_an_adapter_that_is_not_gathered(tmp_path, adapter, transformers, warns):
    project = with_zero(tmp_path, ZERO3, HEAD, LOAD, adapter, TRAIN, transformers=transformers)
    assert len(project.judge(reporter("checkpoint-save"))) == warns


@pytest.mark.parametrize(
    ("stack", "warns"),
    [
        ({"torch": "2.3.1", "numpy": "2.0.0", "deepspeed": "0.14.3"}, True),
        ({"torch": "2.3.1", "numpy": "1.26.4", "deepspeed": "0.14.3"}, False),
        ({"torch": "2.4.0", "numpy": "2.0.0", "deepspeed": "0.14.4"}, False),
    ],
)
def test_names_that_old_deepspeed_imports(tmp_path, stack, warns):
    assert bool(with_zero(tmp_path, ZERO3, TRAINER, **stack).judge(reporter("packages"))) == warns


def test_the_upgrade_needs_no_pip_where_uv_made_the_environment(tmp_path):
    project = with_zero(tmp_path, ZERO3, TRAINER, torch="2.4.0", deepspeed="0.14.3")
    (finding,) = project.judge(reporter("packages"), python=replace(project.python, uses_uv=True))
    assert "\n  uv pip install --python " in finding.fix
