import pytest

from preflight.core.findings import Status
from preflight.facts.gpus import Gpu, Gpus
from preflight.facts.model import Model
from preflight_checks.precision import gpus_support_it, settings_agree
from tests.support.scripts import HEAD, LOAD, TRAIN, Project

SCRIPT = (
    HEAD + LOAD.replace(")", ", dtype=options.torch_dtype, attn_implementation=options.attn_implementation)") + TRAIN
)
FLASH = "--attn_implementation flash_attention_2"
P100, V100, T4, A100 = (6, 0), (7, 0), (7, 5), (8, 0)
FAIL, WARN = [Status.FAIL], [Status.WARN]


def judge(project, *capabilities, **facts):
    gpus = Gpus(devices=tuple(Gpu(index=at, name="GPU", capability=each) for at, each in enumerate(capabilities)))
    return [each.status for each in project.judge(gpus_support_it, settings_agree, gpus=gpus, **facts)]


@pytest.mark.parametrize(
    ("line", "gpu", "torch", "expected"),
    [
        ("--bf16", V100, "2.2.2", FAIL),
        ("--bf16", T4, "2.3.0", WARN),
        ("--bf16", A100, "2.0.1", []),
        ("--torch_dtype bfloat16", V100, "2.2.2", WARN),  # nobody asks torch whether it is supported
        ("--fp16", V100, "2.0.1", []),
        ("--fp16 --tf32 True", T4, "2.5.1", FAIL),
        ("--fp16 --tf32 False", T4, "2.5.1", []),
        (f"--fp16 {FLASH}", T4, "2.5.1", FAIL),
        (f"--bf16 --tf32 1 {FLASH}", A100, "2.5.1", []),
        (FLASH, A100, "2.5.1", FAIL),  # in fp32
        (f"--torch_dtype bfloat16 {FLASH}", A100, "2.5.1", []),
        ("--fp16 --bf16", A100, "2.5.1", FAIL),
        ("--fp16 --torch_dtype float16", V100, "2.5.1", WARN),
        ("--fp16 --torch_dtype float16 --fsdp full_shard", V100, "2.5.1", []),
        ("--fp16 --deepspeed '{}'", P100, "2.5.1", FAIL),
    ],
)
def test_settings_against_the_gpu(tmp_path, line, gpu, torch, expected):
    assert judge(Project(tmp_path, torch=torch).read(SCRIPT, line=line), gpu, gpu) == expected


@pytest.mark.parametrize(("gpu", "expected"), [(T4, []), (V100, FAIL)])
def test_flash_attention_1_runs_on_turing(tmp_path, gpu, expected):
    project = Project(tmp_path, **{"flash-attn": "1.0.9"}).read(SCRIPT, line=f"--fp16 {FLASH}")
    assert judge(project, gpu, gpu) == expected


def test_only_the_jobs_gpus_count(tmp_path):
    project = Project(tmp_path).read(SCRIPT, line=f"--bf16 {FLASH}", env={"CUDA_VISIBLE_DEVICES": "1,2"})
    assert judge(project, T4, A100, A100) == []


def test_a_flag_that_may_be_ignored_only_warns(tmp_path):
    assert judge(Project(tmp_path, torch="2.0.1").read("import house", line=f"--bf16 {FLASH}"), V100, V100) == WARN * 2


@pytest.mark.parametrize(("version", "expected"), [("4.57.1", []), ("5.0.0", WARN)])
def test_transformers_5_loads_fp16_as_stored(tmp_path, version, expected):
    project = Project(tmp_path, transformers=version).read(SCRIPT, line="--fp16")
    assert judge(project, V100, V100, model=Model(name="m", origin="folder", stored_dtype="fp16")) == expected
