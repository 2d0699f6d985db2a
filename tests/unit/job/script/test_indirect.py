"""Settings and models that reach the Trainer by a roundabout way."""

from dataclasses import replace

import pytest

from preflight.memory.estimate import gpu_need
from preflight.memory.unfavourable import deciding_guesses
from tests.support.scripts import HEAD, LOAD, TRAIN, Project
from tests.support.workloads import workload

CLASSES = HEAD.rpartition("options, training")[0]
BOTH = "HfArgumentParser((Options, TrainingArguments))"
LINE = "--model_name_or_path org/m"
OWN_PARSER = """
class Parser(HfArgumentParser):
    def parse(self):
        found = self.parse_args_into_dataclasses()
        return found[0] if len(found) == 1 else found
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    "parsing",
    [
        "options = HfArgumentParser(Options).parse_args_into_dataclasses()[0]",
        "options = HfArgumentParser(Options).parse_args_into_dataclasses(return_remaining_strings=True)[0]",
        f"options, training = {BOTH}.parse_args_into_dataclasses(return_remaining_strings=True)[:2]",
        OWN_PARSER + "options = Parser(Options).parse()",
        OWN_PARSER + "options, training = Parser((Options, TrainingArguments)).parse()",
    ],
)
def test_a_part_of_what_a_parser_returns(project, parsing):
    assert project.read(CLASSES, parsing + "\n", LOAD, TRAIN, line=LINE).seen("model") == ("org/m", True)


def test_the_end_of_a_tuple_of_unknown_length_is_unknown(project):
    parsing = "options = HfArgumentParser(Options).parse_args_into_dataclasses(return_remaining_strings=True)[-2]\n"
    assert not project.read(CLASSES, parsing, LOAD, TRAIN, line=LINE).training.certain("model")


@pytest.mark.parametrize(("other", "certain"), [("options.model_name_or_path", True), ("'org/other'", False)])
def test_a_model_that_each_branch_loads(project, other, certain):
    branches = (
        f"if torch.cuda.is_bf16_supported():\n {LOAD}else:\n model = AutoModelForCausalLM.from_pretrained({other})\n"
    )
    assert project.read(HEAD, branches, TRAIN, line=LINE).seen("model") == ("org/m", certain)


def test_a_model_inside_a_module_of_the_scripts_own(project):
    module = """
        class Scorer(torch.nn.Module):
            def __init__(self, body):
                self.body = body
        teacher = AutoModelForCausalLM.from_pretrained("org/teacher")
        model = Scorer(AutoModelForCausalLM.from_pretrained(options.model_name_or_path, torch_dtype=torch.bfloat16))
        """
    project.read(HEAD, module, TRAIN, line=LINE)
    assert project.seen("model") == ("org/m", True)
    assert project.seen("weights_dtype") == ("bf16", True)
    assert project.seen("tuning") == ("full", False)  # its forward pass may keep no gradients


def test_a_model_that_gets_a_chat_format(project):
    chat = "import trl\nmodel, tokenizer = trl.setup_chat_format(model, None)\n"
    assert project.read(HEAD, LOAD, chat, TRAIN, line=LINE).seen("model") == ("org/m", True)


@pytest.mark.parametrize(
    ("freezing", "whole"),
    [
        ("model.requires_grad_(False)", True),
        ("for p in model.parameters():\n p.requires_grad = False", True),
        ("for p in model.base_model.parameters():\n p.requires_grad_(False)", True),
        ("model.lm_head.requires_grad_(False)", False),
        ("for p in model.parameters():\n if p.ndim == 1:\n  p.requires_grad = False", False),
        ("if options.use_lora:\n model.requires_grad_(False)", False),
        ("import peft\nmodel.requires_grad_(False)\nmodel = peft.get_peft_model(model, peft.LoraConfig())", False),
    ],
)
def test_a_frozen_model_is_no_full_finetune(project, freezing, whole):
    project.read(HEAD, LOAD, freezing + "\n", TRAIN)
    assert project.training.unmodelled == (("frozen layers",) if whole else ())
    assert project.seen("strategy") == ("ddp", True)


@pytest.mark.parametrize(
    ("load", "objective"),
    [
        ("AutoModel.from_pretrained('m')", "embedding"),
        ("LlamaModel.from_pretrained('m')", "embedding"),
        ("AutoModelForSequenceClassification.from_pretrained('m')", "classification"),
        ("AutoModelForMaskedLM.from_pretrained('m')", "other"),
        ("AutoModel.from_pretrained('m', trust_remote_code=True)", "other"),
    ],
)
def test_the_class_says_whether_there_are_logits(project, load, objective):
    assert project.read(HEAD, f"model = transformers.{load}\n", TRAIN).training.objective == objective


def test_a_classifier_that_trl_trains_is_a_reward_model(project):
    load = "model = transformers.AutoModelForSequenceClassification.from_pretrained('m')\n"
    assert project.read(HEAD, load, "import trl\ntrl.RewardTrainer(model, training)").training.objective == "reward"


def test_a_model_without_an_output_layer_needs_no_room_for_logits():
    job = workload(tuning="lora", micro_batch=32, seq_len=2048, gradient_checkpointing=True)
    needs = {
        objective: gpu_need(job._replace(training=replace(job.training, objective=objective))).allocated
        for objective in ("other", "embedding", "classification")
    }
    assert needs["embedding"] == needs["classification"] < needs["other"]


@pytest.mark.parametrize(("stage", "certain"), [("3", True), ("house.stage()", False)])
def test_zeros_stage_in_a_config_with_computed_parts(project, stage, certain):
    start = f"""
        import deepspeed, house
        config = {{"zero_optimization": {{"stage": {stage}}}, "train_batch_size": house.batch()}}
        deepspeed.initialize(model=model, config=config)
        """
    training = project.read(HEAD, LOAD, start).training
    assert (training.strategy == "zero3" and training.certain("strategy")) == certain
    assert not training.certain("deepspeed")


def guessed_savings(project, is_too_large):
    """The savings of which the user is told that they could not be confirmed."""
    job = workload()._replace(training=project.training)
    return deciding_guesses(job, lambda reading: int(is_too_large(reading.training)))


def test_adapters_stay_on_in_unread_hands(project):
    adapt = "import peft, house\nmodel = peft.get_peft_model(model, peft.LoraConfig())\nhouse.patch(model)\n"
    project.read(HEAD, LOAD, adapt, TRAIN)
    assert project.seen("tuning") == ("lora", False)
    assert not guessed_savings(project, lambda training: training.tuning == "full")


@pytest.mark.parametrize(
    ("patch", "doubted"),
    [("transformers.models.llama.modeling_llama.LlamaAttention.forward = fast", []), ("", ["attention"])],
)
def test_attention_that_the_script_replaces(project, patch, doubted):
    kernel = "import flash_attn\ndef fast(*tensors):\n return flash_attn.flash_attn_func(*tensors)\n"
    project.read(HEAD, kernel, patch + "\n", LOAD, TRAIN)
    assert project.seen("attention") == ("sdpa", False)
    assert guessed_savings(project, lambda training: training.attention is None) == doubted


@pytest.mark.parametrize(
    ("change", "unmodelled"),
    [
        ("model = house.Steered(model)", ("house's wrapper of the model",)),
        ("import peft\nmodel = house.Steered(peft.get_peft_model(model, 1))", ("house's wrapper of the model",)),
        ("house.Watcher(model)", ()),
    ],
)
def test_another_librarys_wrapper(project, change, unmodelled):
    assert project.read(HEAD, LOAD, f"import house\n{change}\n", TRAIN).training.unmodelled == unmodelled


@pytest.mark.parametrize(
    ("rest", "trains"),
    [("", False), ("model(1).loss.backward()", True), ("import house\nhouse.tune(model)", True)],
)
def test_a_script_that_only_generates(project, rest, trains):
    script = "import transformers\nmodel = transformers.AutoModelForCausalLM.from_pretrained('m')\nmodel.generate(1)\n"
    assert project.read(script, rest).training.unmodelled == (() if trains else ("a run without training",))
