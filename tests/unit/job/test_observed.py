"""What a smoke run saw overrules what was read, and reaches the memory estimate."""

import pytest

from preflight.facts.observed import Observed
from preflight.facts.request import Options
from preflight.job.training import read_training
from preflight.memory.estimate import gpu_need
from tests.support.scripts import Project
from tests.support.workloads import workload

GiB = 2**30
SEEN = {"tuning": "full", "strategy": "ddp", "offload": "none", "optimizer": "adamw_torch", "precision": "bf16"}
SEEN |= {"weights_dtype": "bf16", "micro_batch": 4, "gradient_checkpointing": False}


@pytest.fixture
def trained(tmp_path):
    def read(observed, line="--max_length 2048", options=None):
        project = Project(tmp_path).read("import runpy; runpy.run_path('elsewhere')", line=line)
        facts = {"script": project.script, "python": project.python, "observed": observed}
        return read_training(project.job, project.arguments, options or Options(), project.environ, **facts)

    return read


def need(training):
    return gpu_need(workload(ranks=8)._replace(training=training)).free


def test_a_script_that_was_not_read_can_be_sure_to_fail(trained):
    assert need(trained(None)).low < 10 * GiB
    assert need(trained(Observed(SEEN))).low > 45 * GiB


def test_a_flag_without_effect_is_overruled_but_not_our_option(trained):
    line = "--per_device_train_batch_size 1"
    assert trained(Observed(SEEN), line).micro_batch == 4
    assert trained(Observed(SEEN), line, Options(job={"micro_batch": 2})).micro_batch == 2


@pytest.mark.parametrize(("longest", "is_known", "length"), [(90, True, 90), (90, False, 2048), (3000, False, 3000)])
def test_a_sample_never_shortens_the_length(trained, longest, is_known, length):
    assert trained(Observed(SEEN, longest_row=longest, longest_is_known=is_known)).seq_len == length


def test_a_sample_gives_no_length_where_none_was_read(trained):
    assert trained(Observed(SEEN, longest_row=90), line="").seq_len is None


def test_only_a_sure_length_raises_the_low_end(trained):
    seen = Observed(SEEN, longest_row=2048, longest_is_known=True)
    assert need(trained(seen._replace(sure_length=2048))).low > need(trained(seen)).low + 10 * GiB


def test_frozen_layers_keep_their_weights_and_have_no_states(trained):
    frozen = need(trained(Observed(SEEN, trainable_parameters=10**8)))
    assert 12 * GiB < frozen.low < 16 * GiB


def test_a_second_model_is_not_modelled(trained):
    assert trained(Observed(SEEN, models=("student", "teacher"))).unmodelled == ("a second model",)
