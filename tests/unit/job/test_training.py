"""The Training fact: flags, config files, recipes and our own options, and which of them wins."""

import base64
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.core.edits import Spelling
from preflight.facts.job import AccelerateSettings
from preflight.facts.recipe import Recipe
from preflight.facts.request import Options
from preflight.facts.training import Dialect, Fsdp, Setting, Source
from tests.support.edits import spelt
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project

HIDDEN = "import house\nhouse.main()"
BY_HAND = """
    import argparse, deepspeed
    args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args()
    deepspeed.initialize(args=args, model=None)
"""
ZERO3 = '{"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}'


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("--bf16", "precision", "bf16"),
        ("--bf16 False --fp16 YES", "precision", "fp16"),
        ("--bf16 --bf16=0", "precision", "fp32"),
        ("", "micro_batch", 8),
        ("--per-device-train-batch-size=2", "micro_batch", 2),
        ("--per_device_train_batch 3", "micro_batch", 3),
        ("--model_name_or_path 007", "model", "007"),
        ("--model_max_length 99", "seq_len", 99),
        ("--report_to none", "report_to", ()),
        ("--report_to wandb mlflow", "report_to", ("wandb", "mlflow")),
        ("--save_strategy no", "saves_checkpoints", False),
        ("--eval_strategy steps --per_device_eval_batch_size 4", "eval_batch", 4),
        ("--gradient_checkpointing", "gradient_checkpointing", True),
        ("--fsdp ''", "strategy", "ddp"),
        ("--fsdp 'full_shard offload'", "offload", "all"),
    ],
)
def test_a_flag_that_reaches_the_trainer_is_certain(project, line, field, value):
    assert project.read(TRAINER, line=line).seen(field) == (value, True)


@pytest.mark.parametrize(
    ("line", "field", "value"),
    [
        ("--bf16", "precision", "bf16"),
        ("--lora_enable True", "tuning", "lora"),
        ("--lora_enable False --lora_r 8", "tuning", "full"),
        ("--lora_r 8 --q_lora False", "tuning", "lora"),
        ("--use_peft --load_in_4bit", "tuning", "qlora"),
        ("--bits 4", "tuning", "qlora"),
        ("--lora_target all", "lora_targets", ("all-linear",)),
        ("--base_model org/m", "model", "org/m"),
        ("--model org/m", "model", "org/m"),
        ("--model resnet50", "model", None),
        ("--cutoff_len 300", "seq_len", 300),
        ("--use_flash_attn", "attention", "flash"),
        ("--zero_stage 2", "strategy", "zero2"),
        ("--tensor_parallel_size 2 --use_vllm", "unmodelled", ("tensor parallelism", "vLLM")),
    ],
)
def test_a_flag_of_a_hidden_script_is_a_guess(project, line, field, value):
    assert project.read(HIDDEN, line=line).seen(field) == (value, False)


def test_16_bit_weights_without_mixed_precision_are_pure(project):
    load = LOAD.replace(")", ", dtype=torch.bfloat16)")
    assert project.read(HEAD, load, TRAIN).seen("pure") == (True, True)
    assert project.training.precision == "bf16"
    assert not project.read(line="--bf16").training.pure


def test_a_lone_json_file(project):
    project.write("a.json", '{"model_name_or_path": "org/m", "bf16": true, "per_device_train_batch_size": 2}')
    project.read(TRAINER.replace("parse_args_into_dataclasses()", "parse_json_file(sys.argv[1])"), line="a.json")
    assert [project.seen(name) for name in ("model", "precision", "micro_batch")] == [
        ("org/m", True), ("bf16", True), (2, True),
    ]  # fmt: skip
    project.write("a.json", '{"bf16": true,}')
    [problem] = project.read(line="a.json").training.problems
    assert problem.certain
    assert "a.json is not valid JSON" in problem.summary


def test_a_hidden_script_may_read_its_config_in_its_own_way(project):
    project.write("c.yaml", "model: !include other.yaml")
    assert not project.read(HIDDEN, line="--config c.yaml").training.problems
    assert [each.certain for each in project.read(line="--config gone.yaml").training.problems] == [False]


@pytest.mark.parametrize(
    ("version", "line", "expected"),
    [
        ("4.46.3", "--fsdp 'full_shard auto_wrap'", Fsdp()),
        ("4.46.3", "--fsdp shard_grad_op", Fsdp(sharding="grad_op", wrapped=False)),
        ("5.27.1", "--fsdp", Fsdp(version=2)),
        ("5.27.1", "--fsdp hybrid_shard --fsdp_config f.json", Fsdp(sharding="hybrid", state_dict_type="sharded")),
        ("5.27.1", """--fsdp --fsdp_config '{"reshard_after_forward": false}'""", Fsdp(version=2, sharding="grad_op")),
    ],
)
def test_fsdp_of_the_trainer(tmp_path, version, line, expected):
    project = Project(tmp_path, transformers=version)
    project.write("f.json", '{"fsdp_version": 1, "state_dict_type": "SHARDED_STATE_DICT"}')
    assert project.read(TRAINER, line=line).seen("fsdp") == (expected, True)


def test_fsdp_of_accelerate(project):
    launched = AccelerateSettings(distributed_type="FSDP", mixed_precision="bf16", fsdp={"fsdp_offload_params": True})
    project.read(TRAINER, accelerate=launched)
    assert project.seen("fsdp") == (Fsdp(wrapped=False, cpu_ram_efficient_loading=True), True)
    assert (project.seen("offload"), project.seen("precision")) == (("all", True), ("bf16", True))
    project.read(env={"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "SIZE_BASED_WRAP"})
    assert project.training.fsdp == Fsdp(version=2, state_dict_type="sharded")


def test_deepspeed_of_accelerate(project):
    keys = {"zero_stage": 3, "offload_param_device": "cpu", "zero3_init_flag": False}
    read = project.read(TRAINER, accelerate=AccelerateSettings(distributed_type="DEEPSPEED", deepspeed=keys)).training
    assert (read.strategy, read.offload, read.deepspeed.zero_init) == ("zero3", "all", False)


@pytest.mark.parametrize("name", ["ds.json", f"'{ZERO3}'", base64.urlsafe_b64encode(ZERO3.encode()).decode()])
def test_deepspeed_config_as_a_file_inline_or_base64(project, name):
    project.write("ds.json", ZERO3.replace(" ", "\r\n\t"))
    project.read(TRAINER, line=f"--deepspeed {name}")
    assert (project.seen("strategy"), project.seen("offload")) == (("zero3", True), ("optimizer", True))


@pytest.mark.parametrize(
    ("saved", "trainer_says", "deepspeed_says"),
    [
        (ZERO3[:-1] + ", // note\n}", "not valid JSON", None),
        ("\ufeff" + ZERO3, "byte-order mark", None),
        ('{"a": 1, "a": 2, ' + ZERO3[1:], None, 'repeats the key "a"'),
        (ZERO3[:-3], "not valid JSON", "not valid Hjson"),
        ("[]", "JSON object", "JSON object"),
        (None, "does not exist", "does not exist"),
    ],
)
def test_each_reader_refuses_what_the_real_one_does(project, saved, trainer_says, deepspeed_says):
    if saved:
        project.write("ds.json", saved)
    for source, flag, says in ((TRAINER, "--deepspeed", trainer_says), (BY_HAND, "--deepspeed_config", deepspeed_says)):
        read = project.read(source, line=f"{flag} ds.json").training
        assert [(says in each.summary, each.certain) for each in read.problems] == [(True, True)] * bool(says)
        assert (read.strategy == "zero3") is not bool(trainer_says and deepspeed_says)
    unseen = project.read(HIDDEN, line="--deepspeed ds.json").training
    assert bool(unseen.problems) == bool(trainer_says and deepspeed_says)


def test_a_pipe_as_config_is_left_alone(project):
    os.mkfifo(project.folder / "ds.json")
    project.read(TRAINER, line="--deepspeed ds.json")
    assert (project.training.problems, project.training.certain("strategy")) == ((), False)


def test_precedence(project):
    project.write("ds.json", ZERO3)
    chosen = {"strategy": "fsdp", "lora_targets": ["a"], "nnodes": 4}
    options = Options(job=chosen, job_defaults={"micro_batch": 9, "optimizer": "sgd"})
    read = project.read(TRAINER, line="--deepspeed ds.json --per_device_train_batch_size 2", options=options).training
    assert (read.strategy, read.deepspeed, read.offload, read.lora_targets) == ("fsdp", None, "none", ("a",))
    assert (read.micro_batch, read.optimizer, read.sources["strategy"]) == (2, "sgd", Source("option", "--strategy"))
    assert project.read(options=Options(job={"strategy": "zero3"})).training.deepspeed.zero_init


def test_a_recipe_takes_the_place_of_flags(project):
    arguments = {"bf16": True, "per_device_train_batch_size": 2, "deepspeed": json.loads(ZERO3)}
    dialect = Dialect(fields={"micro_batch": Spelling("yaml key", "mb", "f.yaml")})
    source = Source("file", "f.yaml")
    given = {name: Setting(value, source) for name, value in arguments.items()}
    recipe = Recipe(framework="f", arguments=given, settings={"micro_batch": Setting(4, source)}, dialect=dialect)
    read = project.read(TRAINER, line="--fp16", recipe=recipe).training
    assert (read.precision, read.strategy, read.micro_batch, spelt(read, "micro_batch", 7)) == (
        "bf16",
        "zero3",
        4,
        "mb: 7  # in f.yaml",
    )


KEYS = st.sampled_from(
    "zero_optimization stage offload_param device bf16 enabled train_micro_batch_size_per_gpu fsdp fsdp_config "  # noqa: SIM905
    "deepspeed version model report_to lora_r bits save_strategy data_path max_length tp_size config".split()
)
SCALARS = st.sampled_from([None, True, 0, 3, -1, 1e400, float("nan"), "", "auto", "{", "x.json", "\0", "9" * 5000])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=6)


@settings(max_examples=int(os.environ.get("PREFLIGHT_TEST_EXAMPLES", 80)))
@given(st.dictionaries(KEYS, VALUES), st.lists(KEYS.map("--{}".format) | SCALARS.map(str)), st.booleans())
def test_odd_input_gives_a_well_formed_training(tmp_path_factory, document, words, hidden):
    project = Project(tmp_path_factory.getbasetemp() / "odd")
    project.write("x.json", json.dumps(document))
    line = ("x.json", *(word for word in words if word != "\0"))
    read = project.read(HIDDEN if hidden else TRAINER, program={"arguments": line}).training
    assert read.strategy in ("ddp", "fsdp", "zero1", "zero2", "zero3")
    assert (type(read.micro_batch), type(read.lora_rank)) == (int, int)
    assert read.micro_batch > 0
    assert all(each.spelling.line(1).text for each in read.settings.values() if each.spelling)
