"""--smoke on transformers' Trainer, with the config of a 70B model and no weights."""

import json
import shlex

import pytest
import tokenizers

from tests.support.manual import assert_as_shown, samples
from tests.support.running import ROOT, preflight
from tests.support.smoking import needs_a_sandbox, smoke

SCRIPT = """\
import datasets, transformers as hf
(args,) = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses()
tokenizer = hf.AutoTokenizer.from_pretrained("70b")
model = hf.AutoModelForCausalLM.from_pretrained("70b")
data = datasets.load_dataset("json", data_files="rows.jsonl")["train"]
data = data.map(lambda row: tokenizer(row["text"]), remove_columns=["text"])
collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
sets = data.train_test_split(test_size=3000, seed=0)
trainer = hf.Trainer(model, args, collator, train_dataset=sets["train"], eval_dataset=sets["test"])
trainer.train()
trainer.save_model()
"""
ALONE = ("python", "train.py", "--output_dir=out", "--report_to=none", "--save_strategy=no")

pytestmark = needs_a_sandbox


@pytest.fixture
def project(tmp_path):
    words = {"<pad>": 0, "</s>": 1, "one": 2, "two": 3, "rare": 9}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<pad>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    config = json.loads((ROOT / "tests/data/models/meta-llama--Llama-3.1-70B.json").read_text())
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "</s>"}
    model = tmp_path / "70b"
    model.mkdir()
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps(special))
    (model / "config.json").write_text(json.dumps(config | {"vocab_size": 8, "bos_token_id": 1, "eos_token_id": 1}))
    write_rows(tmp_path, ["one two one </s>"] * 20_000)
    return tmp_path


def write_rows(folder, texts):
    (folder / "rows.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def test_the_manuals_sample(project):
    (command,) = (command for command in samples() if "--smoke" in command)
    (project / "train.py").write_text(SCRIPT)
    assert_as_shown(command, preflight(*shlex.split(command)[1:], cwd=project).stdout)


@pytest.mark.parametrize("refusing", ["", "namespaces"])
def test_a_job_that_uploads_is_ready_but_never_learns_to_stop(project, refusing):
    script = SCRIPT.replace("model = ", "tokenizer.pad_token = tokenizer.eos_token\nmodel = ")
    flags = ["--eval_strategy=epoch", "--save_strategy=epoch", "--load_best_model_at_end", "--push_to_hub"]
    passed, warning = smoke(project, script, *ALONE, *flags, "--gradient_accumulation_steps=64", refusing=refusing)
    assert passed["summary"].startswith("2 steps, an evaluation and a save on a miniature"), passed
    assert "uploads to the Hub" in passed["data"]["not_tried"]
    assert any(note.endswith("one two one[[</s>]]") for note in passed["notes"])
    assert "always masked" in warning["summary"]
    assert not (project / "out").exists()


def test_one_long_row_among_many_has_an_id_beyond_the_embedding(project):
    write_rows(project, [*["one two"] * 15_000, "one two rare two", *["one two"] * 5000])
    (finding,) = smoke(project, SCRIPT.replace('sets["train"]', "data"), *ALONE)
    assert finding["status"] == "fail"
    assert "the token id 9, but the embedding has 8 rows" in finding["cause"]
    assert "resize_token_embeddings" in finding["fix"]


def test_a_data_set_that_is_not_cached_is_unknown(project):
    (finding,) = smoke(project, "import datasets; datasets.load_dataset('someone/rows', 'small')", "python", "train.py")
    assert finding["status"] == "unknown"
    assert 'datasets.load_dataset("someone/rows", "small")' in finding["fix"]
