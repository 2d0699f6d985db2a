"""What becomes a guess once code that was not read has had a hand in it."""

import pytest

from tests.support.scripts import HEAD, LOAD, TRAIN, Project

HOUSE = "import house\n"
OF_THE_MODEL = ("weights_dtype", "tuning", "gradient_checkpointing", "strategy")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "house.prepare_it(model)",
        "house.patch(layers=model.model.layers)",
        "house.patch({'parts': [model]})",
        "model.quantize(4)",
        "model.model.shrink()",
        "house.patch(Trainer(model=model))",
        "class Box:\n def __init__(self, inner):\n  self.inner = inner\nhouse.patch(Box(model))",
    ],
)
def test_a_model_in_unread_hands_is_a_guess(project, body):
    training = project.read(HEAD, HOUSE, LOAD, body + "\n", TRAIN).training
    assert not [name for name in OF_THE_MODEL if training.certain(name)]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("house.log(model.config.hidden_size, model.num_parameters())\n", ""),
        ("model.resize_token_embeddings(9)\nprint(model)\n", ""),
        ("", "house.upload(model, training)"),
    ],
)
def test_what_cannot_change_the_training_leaves_it_certain(project, before, after):
    training = project.read(HEAD, HOUSE, LOAD, before, TRAIN, after).training
    assert all(training.certain(name) for name in OF_THE_MODEL)


def test_a_model_class_of_the_scripts_own_may_pick_its_dtype(project):
    own = "class Mine(transformers.LlamaForCausalLM):\n def __init__(self, config):\n  self.half()\n"
    assert project.read(HEAD, own, "model = Mine.from_pretrained('a/b')\n", TRAIN).seen("weights_dtype")[1] is False


@pytest.mark.parametrize(
    ("keywords", "config", "certain"),
    [
        ("trust_remote_code=True", {"auto_map": {}}, False),
        ("trust_remote_code=True", {}, True),
        ("trust_remote_code=False", {"auto_map": {}}, True),
        ("trust_remote_code=True, dtype=torch.half", {"auto_map": {}}, True),
    ],
)
def test_a_models_own_code_may_pick_its_dtype(project, keywords, config, certain):
    project.read(HEAD, LOAD.replace(")", f", {keywords})"), TRAIN)
    assert project.training.for_model(config).certain("weights_dtype") is certain


@pytest.mark.parametrize(
    "body",
    [
        "house.adjust([options, training])\n" + TRAIN,
        "house.adjust(options, training)\n" + TRAIN,
        "house.HouseTrainer(model=model, args=training, more=options).train()",
        "training.set_dataloader(train_batch_size=1)\noptions.model_max_length = house.longest()\n" + TRAIN,
    ],
)
def test_arguments_in_unread_hands_are_guesses(project, body):
    project.read(HEAD, HOUSE, LOAD, body, line="--per_device_train_batch_size 4 --model_max_length 64")
    assert (project.seen("micro_batch"), project.seen("seq_len")) == ((4, False), (64, False))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("model.model._set_gradient_checkpointing()", (True, True)),
        ("model._set_gradient_checkpointing(enable=False)", (False, True)),
        ("model.model.gradient_checkpointing = True", (True, False)),
        ("model.enable_activation_checkpointing()", (True, False)),
        ("import peft\npeft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=True)", (True, False)),
        ("import peft\npeft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)", (False, True)),
        ("if house.parse().gradient_checkpointing:\n model.gradient_checkpointing_enable()", (False, False)),
    ],
)
def test_checkpointing_by_a_call(project, body, expected):
    for line in ("", "--gradient_checkpointing False"):
        project.read(HEAD, HOUSE, LOAD, body + "\n", TRAIN, line=line)
        assert project.seen("gradient_checkpointing") == expected


@pytest.mark.parametrize(
    ("default", "line", "tuning"), [(False, "", "full"), (False, "--use_lora", "lora"), (True, "", "lora")]
)
def test_a_switch_behind_an_unread_parser(project, default, line, tuning):
    head = HEAD.replace("= HfArgumentParser", "= house.Parser").replace("bool = False", f"bool = {default}")
    adapt = "import peft\nif options.use_lora:\n model = peft.get_peft_model(model, peft.LoraConfig())\n"
    assert project.read(HOUSE, head, LOAD, adapt, TRAIN, line=line).seen("tuning") == (tuning, False)


@pytest.mark.parametrize(
    ("loaders", "expected"),
    [
        ("DataLoader([], batch_size=None)", (16, False)),
        ("DataLoader([], batch_sampler=torch.sampler())", (16, False)),
        ("DataLoader([], batch_size=a.batch_size // torch.ranks())", (16, False)),
        ("DataLoader([], 64)\nDataLoader([], a.batch_size, shuffle=True)", (16, True)),
        ("DataLoader([])", (1, True)),
    ],
)
def test_the_batch_of_a_loader(project, loaders, expected):
    start = "import argparse, torch\nfrom torch.utils.data import DataLoader\np = argparse.ArgumentParser()\n"
    start += "p.add_argument('--batch_size', type=int)\na = p.parse_args()\n"
    assert project.read(start, loaders, line="--batch_size 16").seen("micro_batch") == expected


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [("max_prompt_length=100, max_completion_length=20", (120, True)), ("", (768, False))],
)
def test_grpo_has_a_prompt_and_a_completion(tmp_path, keywords, expected):
    script = f"import trl\ntrl.GRPOTrainer('a/b', args=trl.GRPOConfig({keywords})).train()"
    assert Project(tmp_path, trl="0.18.0").read(script).seen("seq_len") == expected


@pytest.mark.parametrize(("use", "packed"), [("tokenizer('', max_length=options.block_size)\n", False), ("", True)])
def test_block_size_packs_unless_it_is_seen_to_cut(project, use, packed):
    head = HEAD.replace("model_max_length", "block_size")
    assert project.read(head, LOAD, use, TRAIN, line="--block_size 64").seen("packed") == (packed, False)
