import json

import pytest

from preflight.model.tokenizer import read_tokenizer
from tests.support.inputs import CHAT, Folder, lines, loud
from tests.support.storage import CONFIG, write_shard

LOAD = """\
tokenizer = AutoTokenizer.from_pretrained("m")
model = AutoModelForCausalLM.from_pretrained("m")
data = load_dataset("json", data_files="d.jsonl", split="train")
"""
TRAIN = "\nTrainer(model, train_dataset=data, data_collator=DataCollatorForLanguageModeling(tokenizer, False)).train()"
NO_PAD = "the tokenizer of m has no pad token"


def tokenizer_json(size, added=(), indent=None):
    tokens = [
        {"id": size + at, "content": token, "single_word": False, "special": token.startswith("<")}
        for at, token in enumerate(added)
    ]
    model = {"vocab": {f"t{at}": at for at in range(size)}, "merges": [["t", str(at)] for at in range(size)]}
    return json.dumps({"truncation": {"max_length": 10**8}, "added_tokens": tokens, "model": model}, indent=indent)


@pytest.fixture
def folder(tmp_path):
    folder = Folder(tmp_path)
    folder.write("m/config.json", json.dumps(CONFIG))
    folder.write("m/tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizerFast"}')
    folder.write("m/tokenizer.json", tokenizer_json(64))
    write_shard(tmp_path / "m/model.safetensors", {"model.layers.0.self_attn.q_proj.weight": ("BF16", [16, 16])})
    folder.write("d.jsonl", lines(CHAT))
    return folder


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (TRAIN, [f"fail: {NO_PAD}"]),
        ("Trainer(model, processing_class=tokenizer).train()", [f"fail: {NO_PAD}"]),
        ("data.map(lambda row: tokenizer(row['text'], padding='max_length'))", [f"warn: {NO_PAD}"]),
        ("if tokenizer.pad_token is None:\n    tokenizer.pad_token = tokenizer.eos_token" + TRAIN, []),
        ("(tokenizer.padding_side, tokenizer.pad_token) = ('left', 't0')" + TRAIN, []),
        ("tokenizer.pad_token: str = 't0'" + TRAIN, []),
        ("model.config.pad_token_id = 0\nprint(tokenizer.pad_token, 1)" + TRAIN, [f"fail: {NO_PAD}"]),
        ("trainer = Trainer(model, processing_class=tokenizer)\ntrainer.data_collator = list\ntrainer.train()", []),
        ("import mine\nmine.prepare(tokenizer)" + TRAIN, []),
        ("Trainer(model, processing_class=tokenizer, data_collator=lambda rows: rows).train()", []),
    ],
)
def test_a_pad_token(folder, code, expected):
    assert loud(folder.of_script("tokenizer", LOAD + code)) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("special_tokens_map.json", '{"pad_token": {"content": "t0"}}'),
        ("tokenizer_config.json", '{"tokenizer_class": "BertTokenizer"}'),
        ("tokenizer_config.json", '{"pad_token": null, "auto_map": {}}'),
    ],
)
def test_a_pad_token_from_elsewhere(folder, name, content):
    folder.write(f"m/{name}", content)
    assert loud(folder.of_script("tokenizer", LOAD + TRAIN)) == []


def test_a_chat_template(folder):
    train = "SFTTrainer(model, train_dataset=data).train()"
    assert loud(folder.of_script("tokenizer", LOAD + train)) == ["fail: the tokenizer of m has no chat template"]
    assert loud(folder.of_script("tokenizer", LOAD + "tokenizer.chat_template = 'x'\n" + train)) == []
    folder.write("m/chat_template.jinja", "x")
    assert loud(folder.of_script("tokenizer", LOAD + train)) == []


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("size", [3, 700, 20_000])
def test_the_size_is_found_without_parsing(folder, size, indent):
    folder.write("m/tokenizer.json", tokenizer_json(size, [f"<{at}>" for at in range(256)], indent))
    tokenizer = read_tokenizer(folder.folder / "m")
    assert (tokenizer.size, tokenizer.in_use[0]) == (size + 256, size - 1)


def test_ids_beyond_the_embedding(folder):
    add = "tokenizer.add_tokens(['t3', 'new'])\n"
    expected = ["warn: the script adds 'new', but no row to the embedding"]
    assert loud(folder.of_script("tokenizer", LOAD + add)) == expected
    assert loud(folder.of_script("tokenizer", LOAD + add + "model.resize_token_embeddings(len(tokenizer))")) == []
    folder.write("m/tokenizer.json", tokenizer_json(64, ["<reserved>"]))
    assert loud(folder.of_script("tokenizer", LOAD)) == []
    folder.write("m/tokenizer.json", tokenizer_json(90))
    assert loud(folder.of_script("tokenizer", LOAD)) == ["warn: the tokenizer has 90 ids, the embedding 64 rows"]


def test_a_row_beyond_the_positions(folder):
    folder.write("m/config.json", json.dumps(CONFIG | {"model_type": "gpt2", "n_positions": 8}))
    command = "trl sft --model_name_or_path m --dataset_name set --max_length 16"
    folder.write("set/train.jsonl", lines({"text": "short enough"}))
    assert loud(folder.of_framework("tokenizer", command)) == []
    folder.write("set/train.jsonl", lines({"text": "a"}, {"text": "word " * 9}))
    (finding,) = folder.of_framework("tokenizer", command)
    assert "9 words on line 2" in finding.cause
    assert finding.fix.endswith("--max_length 8")


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["c_attn"], ["fail: m has no module c_attn for LoRA"]),
        (["c_attn", "self_attn.v_proj"], []),
        (["lm_head"], []),
        ("all-linear", []),
        ("q_proj", ["warn: LoRA's target_modules is one string, not a list"]),
        (".*_proj", []),
    ],
)
def test_lora_targets(folder, targets, expected):
    code = f"get_peft_model(model, LoraConfig(target_modules={targets!r}))"
    assert loud(folder.of_script("tokenizer", LOAD + code)) == expected


def test_a_call_of_what_was_loaded_is_no_load(folder):
    folder.of_script("tokenizer", LOAD + 'tokenizer("some text")\nmodel("other")')
    assert [each.name for each in folder.script.pretrained] == ["m", "m"]


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": "c", "conversations": [{"from": "a", "value": "b"}]}),
        ("grpo", {"prompt": "a", "conversations": [{"from": "a", "value": "b"}]}),
        ("sft --dataset_text_field body", {"body": "a", **CHAT}),
    ],
)
def test_a_conversation_that_the_trainer_need_not_read(folder, task, row):
    folder.write("rows/train.jsonl", lines(row))
    assert loud(folder.of_framework("tokenizer", f"trl {task} --model_name_or_path m --dataset_name rows")) == []


def test_an_old_trl_brings_its_own_template(folder):
    folder.write("rows/train.jsonl", lines({"chosen": CHAT["messages"], "rejected": CHAT["messages"]}))
    command = "trl dpo --model_name_or_path m --dataset_name rows"
    assert loud(folder.of_framework("tokenizer", command)) == ["fail: the tokenizer of m has no chat template"]
    folder.install("trl/commands/scripts/dpo.py", "tokenizer.chat_template = SIMPLE_CHAT_TEMPLATE")
    assert loud(folder.of_framework("tokenizer", command)) == []


def test_a_pad_token_that_is_added_only_where_there_is_none(folder):
    code = LOAD + "if tokenizer.pad_token is None:\n    tokenizer.add_special_tokens({'pad_token': '[PAD]'})" + TRAIN
    expected = ["warn: the script adds '[PAD]', but no row to the embedding"]
    assert loud(folder.of_script("tokenizer", code)) == expected
    assert loud(folder.of_script("tokenizer", LOAD.replace('("m")', '("m", pad_token="[PAD]")', 1))) == expected
    folder.write("m/special_tokens_map.json", '{"pad_token": "t0"}')
    assert loud(folder.of_script("tokenizer", code)) == []


def test_other_special_tokens_are_no_pad_token(folder):
    code = LOAD + "tokenizer.add_special_tokens({'sep_token': 't1'})" + TRAIN
    assert loud(folder.of_script("tokenizer", code)) == [f"fail: {NO_PAD}"]
    assert loud(folder.of_script("tokenizer", LOAD + "tokenizer.add_special_tokens(json.loads(''))" + TRAIN)) == []


def test_a_collator_masks_by_default(folder):
    code = LOAD + "DataCollatorForLanguageModeling(tokenizer)"
    assert loud(folder.of_script("tokenizer", code)) == ["fail: the tokenizer of m has no mask token"]
    folder.write("m/special_tokens_map.json", '{"mask_token": "t0"}')
    assert loud(folder.of_script("tokenizer", code)) == []


@pytest.mark.parametrize(
    ("more", "batch", "warns"), [("", 2, True), ("", 1, False), ("model.config.pad_token_id = 0", 2, False)]
)
def test_a_decoder_that_classifies_needs_the_pad_id(folder, more, batch, warns):
    code = "from transformers import AutoModelForSequenceClassification\n"
    code += LOAD.replace("CausalLM", "SequenceClassification") + more
    code += f"\nTrainer(model, TrainingArguments(per_device_train_batch_size={batch})).train()"
    assert loud(folder.of_script("tokenizer", code)) == (["warn: the config of m has no pad_token_id"] if warns else [])


def test_a_vocabulary_that_ends_in_a_special_token(folder):
    content = json.loads(tokenizer_json(90))
    content["added_tokens"] = [{"id": 89, "content": "t89", "single_word": False, "special": True}]
    folder.write("m/tokenizer.json", json.dumps(content))
    assert loud(folder.of_script("tokenizer", LOAD)) == ["warn: the tokenizer has 90 ids, the embedding 64 rows"]


def test_a_unigram_vocabulary(folder):
    added = [{"id": at, "special": True, "content": "{<a>", "single_word": False} for at in (0, 1, 90)]
    folder.write("m/tokenizer.json", json.dumps({"added_tokens": added, "model": {"vocab": [["a", -1.5]] * 91}}))
    assert loud(folder.of_script("tokenizer", LOAD)) == ["warn: the tokenizer has 91 ids, the embedding 64 rows"]


@pytest.mark.parametrize(
    ("model_type", "length", "version", "warns"),
    [
        ("bert", 11, "5.0.0", True),
        ("roberta", 11, "5.0.0", False),
        ("roberta", 11, "4.46.3", True),
        ("roberta", 10, "4.46.3", False),
    ],
)
def test_padding_takes_no_positions_of_roberta(folder, model_type, length, version, warns):
    folder = Folder(folder.folder, transformers=version)
    folder.write("m/config.json", json.dumps(CONFIG | {"model_type": model_type, "max_position_embeddings": 10}))
    code = LOAD + f"tokenizer.pad_token = 't0'\ntokenizer('a', padding='max_length', max_length={length})"
    assert bool(loud(folder.of_script("tokenizer", code))) == warns


def test_lora_targets_that_are_blocks_or_new_heads(folder):
    def judge(target):
        code = f"get_peft_model(model, LoraConfig(target_modules=[{target!r}]))"
        return loud(folder.of_script("tokenizer", LOAD + code))

    tensors = {f"encoder.layer.0.attention.{name}.weight": ("BF16", [4, 4]) for name in ("query", "key", "value")}
    write_shard(folder.folder / "m/model.safetensors", tensors)
    folder.write("m/config.json", json.dumps(CONFIG | {"model_type": "roberta"}))
    assert judge("attention") == ["warn: LoRA's target attention is a block of layers"]
    assert judge("out_proj") == []
