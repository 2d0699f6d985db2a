import pytest

from preflight.core.findings import Status
from preflight.facts.gpus import Gpus
from preflight_checks.precision import gpus_support_it, settings_agree
from tests.support.scripts import HEAD, LOAD, TRAIN, Project


@pytest.mark.parametrize("keywords", [{"bf16": True}, {"bf16": True, "use_cpu": True}, {"bf16": True, "fp16": True}])
def test_on_the_cpu_against_the_real_trainer(tmp_path, keywords):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    try:
        transformers.TrainingArguments(str(tmp_path), **keywords)
        expected = []
    except ValueError:
        expected = [Status.FAIL]
    project = Project(tmp_path, transformers=transformers.__version__)
    project.read(HEAD, LOAD, TRAIN, line=" ".join(f"--{name}" for name in keywords), on_cpu=True)
    findings = project.judge(gpus_support_it, settings_agree, gpus=Gpus(devices=()))
    assert [each.status for each in findings] == expected
