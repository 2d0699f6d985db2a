"""The script reader: what it sees, and that it is never sure of what it didn't see."""

import argparse
import ast
import os
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight.job.script import modules
from tests.support.edits import spelt
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project

PEFT = "from peft import LoraConfig, get_peft_model\n"
ADAPT = "model = get_peft_model(model, LoraConfig(r=4, target_modules=['q_proj']))\n"


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def loading(keywords):
    return f"model = AutoModelForCausalLM.from_pretrained(options.model_name_or_path, {keywords})\n"


@pytest.mark.parametrize(
    ("before", "keywords", "line", "expected"),
    [
        ("", "", "", (None, True)),
        ("", "", "--torch_dtype bfloat16", (None, True)),  # declared, but never used
        ("", "torch_dtype=torch.bfloat16", "", ("bf16", True)),
        ("", "dtype='float16'", "", ("fp16", True)),
        ("from torch import half as small\n", "dtype=small", "", ("fp16", True)),
        ("", "torch_dtype=options.torch_dtype", "--torch_dtype auto", ("auto", True)),
        ("", "torch_dtype=getattr(torch, options.torch_dtype)", "--torch_dtype=bfloat16", ("bf16", True)),
        ("", "dtype=torch.bfloat16 if training.bf16 else torch.float32", "--bf16", ("bf16", True)),
        ("", "dtype=torch.bfloat16 if training.bf16 else torch.float32", "--bf16 no", ("fp32", True)),
        ("", "dtype={'a': torch.half}[options.torch_dtype]", "--torch_dtype a", ("fp16", True)),
        ("more = {}\nif training.fp16:\n more['dtype'] = torch.half\n", "**more", "--fp16", ("fp16", True)),
        ("more = {}\nif training.fp16:\n more['dtype'] = torch.half\n", "**more", "", (None, True)),
        ("more = {}\nif torch.ok():\n more.update(dtype=torch.half)\n", "**more", "", ("fp16", False)),
        ("def pick(x=torch.half):\n return x\n", "dtype=pick()", "", ("fp16", True)),
        ("class C:\n @property\n def kind(self):\n  return torch.half\n", "dtype=C().kind", "", ("fp16", True)),
        ("", "dtype=torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.half", "", ("bf16", False)),
        ("kind = torch.half\nfor _ in os.listdir():\n kind = torch.float\n", "dtype=kind", "", ("fp32", False)),
        ("import house\n", "**house.settings()", "", (None, False)),
        ("import house\nhouse.adjust(options)\n", "dtype=options.torch_dtype", "", (None, False)),
        ("setattr(options, sys.stdin.read(), 1)\n", "dtype=options.torch_dtype", "", (None, False)),
    ],
)
def test_dtype_at_load(project, before, keywords, line, expected):
    assert project.read(HEAD, before, loading(keywords), TRAIN, line=line).seen("weights_dtype") == expected


@pytest.mark.parametrize(
    ("body", "line", "expected"),
    [
        ("", "", ("full", True)),
        ("", "--use_lora", ("full", True)),
        (PEFT + ADAPT, "", ("lora", True)),
        (PEFT + "if options.use_lora:\n " + ADAPT, "", ("full", True)),
        (PEFT + "if options.use_lora:\n " + ADAPT, "--use_lora", ("lora", True)),
        (PEFT + "if os.path.exists('x'):\n " + ADAPT, "", ("lora", False)),
        (PEFT + "def unused(model):\n " + ADAPT, "", ("full", True)),
        ("from peft import PeftModel\nmodel = PeftModel.from_pretrained(model, 'a')\n", "", ("lora", True)),
        ("for p in model.parameters():\n p.requires_grad = False\n", "", ("full", False)),
        ("model.model.requires_grad_(False)\n", "", ("full", False)),
        ("import house\nhouse.adapt(model)\n", "", ("full", False)),
        ("import house\nhouse.adapt(model)\n", "--lora_r 8", ("lora", False)),
        ("import house\nmodel = house.other()\n", "", ("full", False)),
    ],
)
def test_tuning(project, body, line, expected):
    assert project.read(HEAD, LOAD, body, TRAIN, line=line).seen("tuning") == expected


def test_qlora(project):
    config = "transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)"
    load = loading(f"quantization_config={config}, device_map={{'': 0}}, attn_implementation='flash_attention_2'")
    read = project.read(HEAD, PEFT, load, ADAPT, TRAIN).training
    assert (read.tuning, read.lora_rank, read.lora_targets, read.double_quantization) == ("qlora", 4, ("q_proj",), True)
    assert (read.device_map, read.attention) == ("device", "flash")


def test_the_trained_model_is_told_from_a_teacher(project):
    teacher = "teacher = AutoModelForCausalLM.from_pretrained('org/big')\n"
    assert project.read(HEAD, teacher, LOAD, TRAIN).seen("model") == ("org/default", True)


@pytest.mark.parametrize("before", ["torch.hub.download('x', 'org/default')\n", "os.chdir('..')\n"])
def test_a_path_that_the_script_may_make_or_move_is_a_guess(project, before):
    assert project.read(HEAD, before, LOAD, TRAIN).seen("model") == ("org/default", False)


def test_arguments_set_in_code_beat_flags_and_give_their_spelling(project):
    project.read(
        """
        import argparse
        from transformers import *
        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--bs", type=int, default=3)
            args = parser.parse_args()
            model = AutoModelForCausalLM.from_pretrained("org/small")
            made = TrainingArguments("o", per_device_train_batch_size=args.bs, gradient_accumulation_steps=4, bf16=True)
            Trainer(model, made).train()
        if __name__ == "__main__":
            main()
        """,
        line="--bs 5 --fsdp full_shard",
    )
    assert [project.seen(name) for name in ("micro_batch", "precision", "strategy", "output_dir")] == [
        (5, True), ("bf16", True), ("ddp", True), ("o", True),
    ]  # fmt: skip
    assert spelt(project.training, "micro_batch", 7) == "--bs 7"
    assert spelt(project.training, "gradient_accumulation", 7) == "gradient_accumulation_steps=7  # train.py:9"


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


def test_subclassed_trainer(project):
    own = "class Mine(Trainer):\n def __init__(self, *a, extra, **k):\n  super().__init__(*a, **k)\n"
    project.read(HEAD, LOAD, own, "Mine(model=model, args=training, extra=1).train()", line="--fp16")
    assert (project.script.trainer, project.seen("precision")) == ("transformers.Trainer", ("fp16", True))


def test_hand_written_fsdp(project):
    loop = """
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel as FSDP, MixedPrecision, ShardingStrategy
        torch.distributed.init_process_group("nccl")
        model = FSDP(model, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, cpu_offload=CPUOffload(offload_params=True),
                     mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
        torch.optim.SGD(model.parameters())
        torch.utils.data.DataLoader([], batch_size=7)
    """  # noqa: E501
    read = project.read(HEAD, LOAD, loop).training
    assert (read.strategy, read.fsdp.sharding, read.fsdp.wrapped, read.offload) == ("fsdp", "grad_op", False, "all")
    assert (read.precision, read.optimizer, read.micro_batch, project.script.backend) == ("bf16", "sgd", 7, "nccl")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("print(1)", (None, False, False)),
        ("import house\nhouse.main()", (None, None, False)),
        ("import runpy\nrunpy.run_module('house')", (None, None, False)),
        ("import torch.distributed as dist\ndist.init_process_group('gloo')", ("gloo", True, True)),
        ("import torch\ntorch.distributed.init_process_group('gloo')\ntorch.ones(1).cuda()", ("gloo", True, False)),
        ("import torch\ntorch.distributed.init_process_group('nccl' if torch.x() else 'gloo')", (None, True, False)),
    ],
)
def test_process_groups(project, body, expected):
    script = project.read(body).script
    assert (script.backend, script.distributed, script.cpu_only) == expected


def test_trackers_and_environment(project):
    script = project.read("import os, wandb\nos.environ['WANDB_MODE'] = 'offline'\nwandb.init()").script
    assert script.trackers == (("wandb", "train.py:3", True, "offline", False),)
    assert script.environment == {"WANDB_MODE": "offline"}


@pytest.mark.parametrize(
    ("use", "certain"),
    [
        ("open(a.data_path)", True),
        ("open('d/' + a.data_path)", False),
        ("os.stat(a.data_path)\nopen(a.data_path)", False),
    ],
)
def test_a_data_file_is_certain_only_where_it_is_opened_as_named(project, use, certain):
    body = "import argparse, os\np = argparse.ArgumentParser()\np.add_argument('--data_path')\na = p.parse_args()\n"
    assert project.read(body, use, line="--data_path x.json").seen("data_files") == (("x.json",), certain)


@pytest.mark.parametrize("place", ["beside", "package", "pythonpath", "editable", "sys.path", "module"])
def test_own_modules_are_followed(project, place):
    folder = {"beside": ".", "package": "pkg", "module": "pkg"}.get(place, "src")
    project.write(f"{folder}/inner.py", TRAINER)
    project.write("pkg/__init__.py", "")
    project.write("pkg/__main__.py", "from . import inner")
    if place == "editable":
        mapping = f"MAPPING: dict[str, str] = {{'inner': '{project.folder}/src/inner'}}"
        project.write(project.site / "__editable___inner_1_finder.py", mapping)
    entry = {"package": "from pkg.inner import model", "sys.path": "import sys\nsys.path.append('src')\nimport inner"}
    project.read(
        entry.get(place, "import inner"),
        env={"PYTHONPATH": "src"} if place == "pythonpath" else {},
        program={"script": "pkg", "kind": "module"} if place == "module" else None,
    )
    assert (project.script.trainer, project.script.missing) == ("transformers.Trainer", ())


def test_installed_libraries_are_not_read(project):
    project.write(project.site / "house.py", TRAINER)
    assert project.read("import house").script.files == (project.folder / "train.py",)


def test_nothing_is_run(project):
    project.read("open('ran', 'w')\nimport os\nos.mkdir('made')")
    assert not {"ran", "made"} & {*os.listdir(project.folder), *os.listdir()}


def test_an_import_cycle_ends(project):
    project.write("a.py", "from b import *\nimport train")
    project.write("b.py", "import a\n" + TRAINER)
    assert project.read("import a").script.trainer


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + TRAINER.encode(),
        TRAINER.replace("\n", "\r\n").encode(),
        TRAINER.replace("    ", "\t").encode(),
        b"# coding: latin-1\n# caf\xe9\n" + TRAINER.encode(),
        TRAINER.encode() + b"'\\d'",
    ],
)
def test_as_people_save_it(project, saved, recwarn):
    project.write("train.py", saved)
    assert project.read().seen("tuning") == ("full", True)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"x = 1\nlazy fancy import y", "train.py:2 can't be parsed as Python 3."),
        (b"\0", "can't be parsed"),
        (b"(" * 5000, "can't be parsed"),
        (b"#" * (modules.FILE_LIMIT + 1), "over the limit"),
    ],
    ids=["syntax", "binary", "deep", "large"],
)
def test_what_cannot_be_parsed_is_unavailable(project, source, reason):
    project.write("train.py", source)
    assert project.read(line="--bf16").script is None
    assert reason in project.unread
    assert project.seen("precision") == ("bf16", False)


def test_a_pipe_is_not_opened(project):
    os.mkfifo(project.folder / "piped.py")
    project.read(HEAD, "import piped\n", LOAD, TRAIN)
    assert "not a regular file" in project.script.unread[0]
    assert project.seen("tuning") == ("full", False)


@pytest.mark.parametrize(
    "bomb",
    [
        "a = 'x' * 10 ** 12\nb = 9 ** 9 ** 9 ** 9\nc = f'{1:{10 ** 12}}'\nd = '%999999999999d' % 1",
        "a = 'xx'\n" + "a = a + a\n" * 99,
        "a = 99\n" + "a = a * a\n" * 99,
        "a = [1]\n" + "a = [a, a]\n" * 99 + "a == a\nstr(a)\nimport torch\ntorch.f(a)",
        "a = [1]\n" + "a = [*a, *a]\n" * 99,
        "a = [1]\na.append(a)\nb = {}\nb[1] = b\na == b",
        "def f0(): pass\n" + "".join(f"def f{n + 1}(): f{n}(); f{n}(); f{n}()\n" for n in range(20)) + "f20()",
        "x = " + "1 + " * 900 + "1",
    ],
    ids=range(8),
)
def test_bombs_end(project, bomb):
    project.read(TRAINER, bomb)
    assert project.script is None or project.script.trainer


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


NAMES = st.sampled_from("abc")
ATOMS = NAMES | st.sampled_from(["0", "1", "2", "None", "True", "''", "'s'", "HIDDEN", "d.get('k')", "o.x"])
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(["and", "or", "==", "!="]), inner)
        | st.builds("({} if {} else {})".format, inner, inner, inner)
        | st.builds(str.format, st.sampled_from(["(not {})", "(f({}) is None)", "({} in (1, None))", "f({})"]), inner)
    ),
    max_leaves=4,
)
TARGETS = NAMES | st.sampled_from(["d['k']", "o.x"])


def nested(head, *bodies):
    return head.format(*(textwrap.indent("\n".join(body), " ") for body in bodies))


STATEMENTS = st.recursive(
    st.builds("{} = {}".format, TARGETS, EXPRESSIONS),
    lambda inner: st.builds(
        nested,
        st.builds(lambda test: f"if {test}:\n{{}}\nelse:\n{{}}", EXPRESSIONS)
        | st.builds(lambda test: f"if {test}:\n{{}}", EXPRESSIONS)
        | st.just("for _ in range(HIDDEN * 3):\n{}")
        | st.just("try:\n{}\n 1 / HIDDEN\nexcept Exception:\n{}"),
        st.lists(inner, min_size=1, max_size=3),
        st.lists(inner, min_size=1, max_size=2),
    ),
    max_leaves=6,
)


@settings(max_examples=int(os.environ.get("PREFLIGHT_TEST_EXAMPLES", 80)))
@given(st.lists(STATEMENTS, min_size=1, max_size=4))
def test_a_value_that_is_called_certain_is_what_python_computes(tmp_path_factory, statements):
    """HIDDEN is known only to the run, so the reader's answer must hold for each of its values."""
    start = "class O: x = 0\ndef f(v):\n if v: return 1\n return v\na, b, c, d, o = 0, 1, None, {}, O()\n"
    shown = ["a", "b", "c", "d.get('k')", "o.x"]
    body = start + "\n".join(statements) + "\n" + "".join(f'seen["{name}"] = str({name})\n' for name in shown)
    project = Project(tmp_path_factory.getbasetemp() / "sound")
    claimed = project.read("from os import environ as seen\n", body).script.environment
    for hidden in (0, 1):
        seen = {}
        exec(compile(ast.parse(body), "generated", "exec"), {"HIDDEN": hidden, "seen": seen})
        assert all(claimed[name] in (None, seen[name]) for name in shown), body
