"""Parsers of flags, config files and the defaults of libraries."""

import argparse

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.edits import spelt
from tests.support.scripts import HEAD, LOAD, TRAIN, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


TRL = """
    from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser, get_peft_config, get_quantization_config
    training, model = TrlParser((SFTConfig, ModelConfig)).parse_args_and_config()
    training.model_init_kwargs = dict(dtype=model.dtype, quantization_config=get_quantization_config(model))
    SFTTrainer(model.model_name_or_path, args=training, peft_config=get_peft_config(model)).train()
"""


@pytest.mark.parametrize(
    ("version", "expected"), [("0.18.0", ("fp32", None, False)), ("1.0.0", ("bf16", "fp32", True))]
)
def test_trl_defaults_follow_its_version(tmp_path, version, expected):
    project = Project(tmp_path, trl=version).read(TRL, line="--model_name_or_path org/m")
    seen = [project.seen(name) for name in ("precision", "weights_dtype", "gradient_checkpointing")]
    assert seen == [(value, True) for value in expected]
    assert project.seen("tuning") == ("full", True)


def test_trl_config_file_under_its_flags(tmp_path):
    project = Project(tmp_path, trl="1.0.0")
    project.write("c.yaml", "model_name_or_path: org/m\nuse_peft: true\nload_in_4bit: true\nmax_length: 64\nlora_r: 2")
    project.read(TRL, line="--config c.yaml --lora_r 32")
    seen = [project.seen(name) for name in ("model", "tuning", "lora_rank", "seq_len")]
    assert seen == [("org/m", True), ("qlora", True), (32, True), (64, True)]
    assert spelt(project.training, "seq_len", 7) == "max_length: 7  # in c.yaml"


def test_a_yaml_that_the_script_loads_itself(project):
    project.write("c.yaml", "train: {per_device_train_batch_size: 6}")
    start = "import yaml\ntraining = TrainingArguments(**yaml.safe_load(open(sys.argv[2]))['train'])\n"
    assert project.read(HEAD, LOAD, start, TRAIN, line="--config c.yaml").seen("micro_batch") == (6, True)


def test_fire_fills_parameters(project):
    body = (
        "import fire, transformers\ndef go(base='a/b'):\n transformers.AutoModel.from_pretrained(base)\nfire.Fire(go)"
    )
    assert project.read(body, line="--base c/d").seen("model") == ("c/d", True)


def test_click_overrules_defaults(project):
    body = "import click, transformers\n@click.command()\ndef go(base='a/b'):\n transformers.AutoModel.from_pretrained(base)\ngo()"  # noqa: E501
    assert project.read(body).seen("model") == ("a/b", False)


OPTIONS = [
    ("--rank-size", {"type": int, "default": 3}, ["7", "-2"]),
    ("--rate", {"type": float, "default": "0.5"}, ["1e-3", "2"]),
    ("--name", {"default": "x"}, ["007", "a b", "True"]),
    ("--quick", {"action": "store_true"}, [None]),
    ("--no-cache", {"action": "store_false", "dest": "cache"}, [None]),
    ("--odd", {"type": bool, "default": False}, ["False", "1"]),
    ("--level", {"nargs": "?", "const": "c"}, [None, "d"]),
]


@settings(max_examples=80)
@given(st.lists(st.tuples(st.sampled_from(OPTIONS), st.integers(0, 5), st.booleans(), st.booleans()), max_size=5))
def test_flags_are_read_as_argparse_reads_them(tmp_path_factory, chosen):
    words = []
    for (flag, _, choices), index, joined, shortened in chosen:
        flag, value = flag[:-1] if shortened else flag, choices[index % len(choices)]
        words += [flag] if value is None else [f"{flag}={value}"] if joined else [flag, value]
    real, source = argparse.ArgumentParser(), "import argparse, os\np = argparse.ArgumentParser()\n"
    for flag, keywords, _ in OPTIONS:
        real.add_argument(flag, **keywords)
        shown = ", ".join(f"{key}={getattr(value, '__name__', repr(value))}" for key, value in keywords.items())
        source += f"p.add_argument({flag!r}, {shown})\n"
    expected = {name: str(value) for name, value in vars(real.parse_args(words)).items()}
    source += "a = p.parse_args()\n" + "".join(f"os.environ[{name!r}] = f'{{a.{name}}}'\n" for name in expected)
    project = Project(tmp_path_factory.getbasetemp() / "argparse")
    assert project.read(source, program={"arguments": tuple(words)}).script.environment == expected
