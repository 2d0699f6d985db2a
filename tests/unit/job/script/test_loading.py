"""Which model the script loads, in which form, and what part of it is trained."""

import pytest

from tests.support.scripts import HEAD, LOAD, TRAIN, Project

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
