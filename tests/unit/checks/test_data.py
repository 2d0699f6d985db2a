"""What the loaders take and refuse was tried with `datasets` 3.1 and 5.2."""

import gzip
import json
import os
import random

import pytest

from preflight.data.sample import read_sample
from preflight.facts.inputs import DataSource
from preflight.facts.request import Options
from tests.support.inputs import CHAT, Folder, lines, loud

ROW = b'{"text": "a"}\n'
LOAD = 'data = load_dataset("json", data_files="d.jsonl")["train"]\n'
ALPACA = {"instruction": "a", "input": "", "output": "b"}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def sample_of(path, content, loader="suffix", most_bytes=2**20):
    path.write_bytes(content)
    return read_sample(path, DataSource(path.name, loader), most_bytes, 1000, one_type=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mark.jsonl", b"\xef\xbb\xbf" + ROW),
        ("blank.jsonl", ROW + b"\r\n  \n" + ROW),
        ("pretty.jsonl", b'{\n"text": "a"\n}\n{\n"text": "b"}'),
        ("joined.jsonl", ROW.strip() * 2),
        ("array.jsonl", b'[{"text": "a"}]'),
        ("tab.json", b'[{"text": "a\tb"}]'),
        ("comma.json", b'[{"text": "a"}, {"text": "b",}]'),
        ("packed.jsonl", gzip.compress(ROW, mtime=0)),
        ("mark.csv", b"\xef\xbb\xbftext,b\r\na,1\r\n"),
        ("index.csv", b"text,b\n0,a,1\n1,a,1\n"),
        ("short.csv", b"\n  \ntext,b\n\na"),
        ("quotes.csv", b'text,b\n"a\n""b""",1\nx"y,2\n'),
    ],
)
def test_what_datasets_takes(tmp_path, name, content):
    sample = sample_of(tmp_path / name, content)
    assert (sample.fault, sample.columns[0]) == (None, "text")


@pytest.mark.parametrize(
    ("name", "content", "detail"),
    [
        ("d.jsonl", ROW + b"\n{'text': 'a'}\n", "is not valid JSON on line 3"),
        ("d.jsonl", ROW + b'{"text": "a', "is not valid JSON on line 2"),
        ("d.jsonl", ROW.replace(b"}", b"},") * 2, "is not valid JSON on line 1"),
        ("d.jsonl", ROW + b'{"text": "\xe9"}', "is not UTF-8 text on line 2"),
        ("d.jsonl", ROW + b"[1]\n", "has no JSON object on line 2"),
        ("d.jsonl", b"\n\n", "has no rows"),
        ("d.json", b"[]", "has no rows"),
        ("d.json", b'[{"text": "a"},\n]', "is not valid JSON on line 2"),
        ("d.json", b'[{"text": "a"}]\n[]', "goes on after its first JSON value, on line 2"),
        ("d.csv", b"text,b\na,1\na,1,2\n", "has 3 fields on line 3, not 2"),
        ("d.csv", b'text,b\na,1\n"a,1\nb,2\n', "has a quote on line 3 that is never closed"),
        ("d.csv", b"text,b\n", "has no rows"),
        ("d.parquet", ROW, "is not a Parquet file"),
        ("d.parquet", b"PAR1" + bytes(50), "is cut short"),
    ],
)
def test_what_datasets_refuses(tmp_path, name, content, detail):
    assert sample_of(tmp_path / name, content).fault.detail == detail


def test_a_parquet_footer(tmp_path):
    def element(name, children=0):
        return b"\x48" + bytes([len(name)]) + name + (b"\x15" + bytes([2 * children]) if children else b"") + b"\0"

    schema = element(b"schema", 2) + element(b"messages", 1) + element(b"role") + element(b"id")
    footer = b"\x15\x04\x19\x4c" + schema + b"\x16\x06"
    content = b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"
    assert sample_of(tmp_path / "d.parquet", content).columns == ("messages", "id")


def test_no_cut_of_a_healthy_file_is_a_fault(tmp_path):
    rows = [{"text": 'é\n"😀", \\', "n": -1.5e-7, "on": True, "list": [None, {}]}] * 3
    files = [
        ("json", lines(*rows)),
        ("json", json.dumps(rows, indent=1, ensure_ascii=False)),
        ("json.load", json.dumps(rows)),
        ("json.loads", lines(*rows)),
        ("csv", "text,n\n" + '"é,\n""a""",1\n' * 9),
    ]
    for loader, text in files:
        for cut in range(len(text)):
            assert sample_of(tmp_path / "d", text.encode(), loader, cut).fault is None, (loader, cut)


def test_no_bytes_crash_a_parser(tmp_path):
    chance = random.Random(0)
    pieces = [b"PAR1", b"{", b"}", b"[", b"]", b'"', b",", b":", b"\n", b"\r", b"1", b"\xff", b"\0", b"\x19", ROW]
    for _ in range(300):
        content = b"".join(chance.choices(pieces, k=chance.randrange(12)))
        for loader in ("json", "json.load", "json.loads", "csv", "parquet"):
            assert sample_of(tmp_path / "d", content, loader).path.name == "d"


def test_a_large_file_is_read_in_part_and_at_its_end(folder):
    folder.write("d.jsonl", ROW * 200_000)
    os.truncate(folder.folder / "d.jsonl", 10 * 2**30)
    assert [each.summary for each in folder.of_script("data", LOAD)] == [
        "1 data file; only the start was read (8,000 rows)"
    ]
    folder.write("d.jsonl", ROW * 200_000 + ROW[:9])
    assert loud(folder.of_script("data", LOAD)) == ["fail: d.jsonl is cut short in its last line"]


def test_only_older_releases_refuse_mixed_types(tmp_path):
    for version, expected in (("4.0.0", ["fail: d.jsonl has a number for text on line 2"]), ("5.2.0", [])):
        folder = Folder(tmp_path, datasets=version)
        folder.write("d.jsonl", lines({"text": "a"}, {"text": 1}))
        assert loud(folder.of_script("data", LOAD)) == expected


@pytest.mark.parametrize(
    ("code", "lacks"),
    [
        ('SFTTrainer("m", train_dataset=data.shuffle().train_test_split(0.1)["test"])', "text"),
        ('SFTTrainer("m", args=SFTConfig(dataset_text_field="outptu"), train_dataset=data)', "outptu"),
        ('SFTTrainer("m", train_dataset=data, formatting_func=lambda row: row["question"])', "question"),
        ('DPOTrainer("m", train_dataset=data)', "chosen or rejected"),
        ('data.map(lambda row: {"n": row["text"]})', "text"),
        ("def f(row):\n    a = f\"{row['input']} {row['answer']}\"\n    return {'a': a}\ndata.map(f)", "answer"),
        ('data.rename_column("response", "text")', "response"),
        ('data.map(print, remove_columns=["input", "id"])', "id"),
        ('SFTTrainer("m", args=SFTConfig(dataset_text_field="output"), train_dataset=data)', None),
        ('SFTTrainer("m", train_dataset=data.rename_column("output", "text"))', None),
        ('SFTTrainer("m", train_dataset=data.map(lambda row: {"text": row["output"]}))', None),
        ('data.set_transform(print)\nSFTTrainer("m", train_dataset=data)', None),
        ('import mine\nmine.prepare(data)\nSFTTrainer("m", train_dataset=data)', None),
        ('class Mine(SFTTrainer): pass\nMine("m", train_dataset=data)', None),
        ('data.map(lambda row: row["text"] if "text" in row else row["output"])', None),
        ('def f(row):\n    row["text"] = row["output"]\n    return {"n": row["text"]}\ndata.map(f)', None),
        ('def f(row):\n    try:\n        return row["text"]\n    except KeyError:\n        pass\ndata.map(f)', None),
        ('if "text" in data.column_names:\n    data.map(lambda row: row["text"])', None),
    ],
)
def test_the_columns_that_a_script_reads(folder, code, lacks):
    folder.write("d.jsonl", lines(ALPACA))
    expected = [f"fail: d.jsonl has no column {lacks}"] if lacks else []
    assert loud(folder.of_script("data", LOAD + code)) == expected


def test_a_column_in_capitals_is_named(folder):
    folder.write("d.csv", "TEXT,n\na,1\n")
    (finding,) = folder.of_script("data", 'load_dataset("csv", data_files="d.csv").map(lambda row: row["text"])')
    assert finding.fix == "Rename 'TEXT' to 'text'."


def test_a_split_that_is_replaced_in_place(folder):
    folder.write("d.jsonl", lines(ALPACA))
    code = 'data = load_dataset("json", data_files="d.jsonl")\ndata["train"] = data["train"].map(print)\n'
    assert loud(folder.of_script("data", code + 'SFTTrainer("m", train_dataset=data["train"])')) == []


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (LOAD, ["fail: d.jsonl does not exist"]),
        ('load_dataset("json", data_files="*.jsonl")', ["fail: *.jsonl matches no file"]),
        ('if os.path.exists("d.jsonl"):\n    ' + LOAD, []),
        ('open("out/args.json", "w").write("{}")\n' + LOAD, ["fail: d.jsonl does not exist"]),
        ('os.system("sh fetch.sh")\n' + LOAD, []),
        ('import runpy\nrunpy.run_path("prepare.py")\n' + LOAD, []),
        ('os.popen("sh fetch.sh").read()\n' + LOAD, []),
        ('from pathlib import Path\nPath("d.jsonl").symlink_to("/data/d.jsonl")\n' + LOAD, []),
        ('open("d.jsonl", "w").write("{}")\n' + LOAD, []),
        ('load_dataset("org/name")\nload_dataset("json", data_files="s3://bucket/d.jsonl")', []),
    ],
)
def test_a_missing_file(folder, code, expected):
    assert loud(folder.of_script("data", code)) == expected


@pytest.mark.parametrize(
    ("making", "expected"),
    [
        ('open(name, "w").write("{}")', []),
        ('import shutil\nshutil.copy("/data/d.jsonl", name)', []),
        ('from pathlib import Path\nif os.environ["RANK"] == "0":\n    Path(name).write_text("{}")', []),
        ('open("log.txt", "w")', ["fail: d.jsonl does not exist"]),
    ],
)
def test_model_files_does_not_miss_a_file_that_the_script_makes(folder, making, expected):
    code = 'import argparse\np = argparse.ArgumentParser()\np.add_argument("--train_file")\n'
    code += f'name = p.parse_args().train_file\n{making}\nload_dataset("json", data_files=name)'
    code += '\nAutoModelForCausalLM.from_pretrained("org/name")'
    assert loud(folder.of_script("model_files", code, line="--train_file d.jsonl")) == expected


def test_a_missing_file_that_a_flag_names_is_left_to_model_files(folder):
    code = 'import argparse\np = argparse.ArgumentParser()\np.add_argument("--train_file")\n'
    code += 'load_dataset("json", data_files=p.parse_args().train_file)'
    line = "--train_file d.jsonl"
    assert loud(folder.of_script("data", code, line=line)) == []
    assert loud(folder.of_script("data", code, Options(skip=("model-files",)), line=line)) == []
    assert loud(folder.of_script("data", code, Options(only=("data",)), line=line)) == ["fail: d.jsonl does not exist"]


@pytest.mark.parametrize(
    ("code", "detail"),
    [
        ('json.load(open("d.jsonl"))', "goes on after its first JSON value, on line 2"),
        ('rows = [json.loads(line) for line in open("d.jsonl")]', "is not valid JSON on line 2"),
        (
            'with open("d.jsonl") as f:\n    for row in f:\n        print(json.loads(row))',
            "is not valid JSON on line 2",
        ),
        ('for row in open("d.jsonl"):\n    try:\n        json.loads(row)\n    except ValueError:\n        pass', None),
        ('try:\n    json.load(open("d.jsonl"))\nexcept ValueError:\n    pass', None),
    ],
)
def test_a_file_that_the_script_parses_itself(folder, code, detail):
    folder.write("d.jsonl", ROW + b"{oops}\n")
    assert loud(folder.of_script("data", code)) == ([f"fail: d.jsonl {detail}"] if detail else [])


def test_the_folder_that_trl_loads(folder):
    folder.write("set/train.jsonl", lines({"body": "a"}))
    (finding,) = folder.of_framework("data", "trl sft --dataset_name set")
    assert (finding.summary, finding.fix.splitlines()[-1]) == (
        "set/train.jsonl has no column text",
        "  --dataset_text_field body",
    )
    folder.write("set/train.jsonl", lines(CHAT, {}))
    found = folder.of_framework("data", "trl sft --dataset_name set --eval_strategy steps")
    assert loud(found) == ["fail: set has no test split", "warn: set/train.jsonl has no messages on line 2"]
    folder.write("set/README.md", "---\nconfigs: []\n---")
    assert loud(folder.of_framework("data", "trl sft --dataset_name set --eval_strategy steps")) == []


def test_llama_factorys_register(folder):
    register = {
        "mine": {"file_name": "d.jsonl"},
        "named": {"file_name": "d.jsonl", "columns": {"prompt": "instruction", "response": "output"}},
        "remote": {"hf_hub_url": "org/name", "file_name": "absent.json"},
    }
    folder.write("data/dataset_info.json", json.dumps(register))
    folder.write("data/d.jsonl", lines({"instruction": "a", "output": "b"}))
    train = "llamafactory-cli train --dataset "
    assert loud(folder.of_framework("data", train + "named,remote")) == []
    assert loud(folder.of_framework("data", train + "mine")) == ["fail: data/d.jsonl has no column input"]
    assert "\n  --dataset named,remote\n" in folder.of_framework("data", train + "named,remot")[0].fix


def test_the_files_of_swift_and_axolotl(folder):
    folder.write("d.jsonl", lines(CHAT))
    found = folder.of_framework("data", "swift sft --dataset d.jsonl#10 org/name e.jsonl")
    assert loud(found) == ["fail: e.jsonl does not exist"]
    folder.write("a.yaml", "base_model: m\ndatasets: [{path: d.jsonl, type: alpaca}, {path: org/name}]")
    found = folder.of_framework("data", "axolotl train a.yaml")
    assert loud(found) == ["warn: d.jsonl has no column instruction or output"]


@pytest.mark.parametrize(
    ("code", "lacks"),
    [
        ('load_dataset("json", data_files="d.jsonl", split="test[:9]")', True),
        ('load_dataset("json", data_files={"dev": "d.jsonl"})["test"].map(print)', True),
        ('load_dataset("json", data_files={"test": "d.jsonl"}, split="test")', False),
        ('load_dataset("json", data_files="d.jsonl", split="train").train_test_split()["test"].map(print)', False),
        ('d = load_dataset("json", data_files="d.jsonl")\nif "test" in d:\n    print(d["test"].map(print))', False),
        ('d = load_dataset("json", data_files="d.jsonl")\nd["test"] = d["train"]\nd["test"].map(print)', False),
    ],
)
def test_a_split_that_no_file_gives(folder, code, lacks):
    folder.write("d.jsonl", ROW)
    found = loud(folder.of_script("data", code))
    assert found == (["fail: the data loaded at train.py:7 has no split test"] if lacks else [])


LONG_ROW = json.dumps({"text": "a" * 1000}).encode()
HINT = b'{"text": "a", "hint": "b"}'
READS_HINT = "data.map(lambda row: dict(x=row['hint']))"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("before", "last", "expected"),
    [
        (3000, HINT, []),
        (10200, HINT, []),
        (3000, b'{"text": "a", "meta": {"hint": 1}}', ["fail: d.jsonl has no column hint"]),
        (12000, HINT, ["fail: d.jsonl has no column hint"]),  # past the loader's first chunk
    ],
)
def test_a_column_may_first_appear_late_in_the_first_chunk(folder, pack, before, last, expected):
    folder.write("d.jsonl", pack(b"\n".join([LONG_ROW] * before + [last])))
    assert loud(folder.of_script("data", LOAD + READS_HINT)) == expected


@pytest.mark.parametrize(
    ("before", "last", "expected"),
    [
        (3000, HINT, "pass: 1 data file; only the start"),
        (3000, LONG_ROW, "fail: d.jsonl has no column hint"),
        (12000, LONG_ROW, "fail: d.jsonl has no column hint"),
        (12000, HINT, "unknown: the start of d.jsonl has no column hint"),
    ],
)
def test_a_column_may_first_appear_anywhere_in_an_array(folder, before, last, expected):
    folder.write("d.jsonl", b"[" + b",".join([LONG_ROW] * before + [last]) + b"]")
    folder.may_be_unknown = True
    (finding,) = folder.of_script("data", LOAD + READS_HINT)
    assert f"{finding.status}: {finding.summary}".startswith(expected)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ('["b.jsonl", "a.jsonl"]', []),
        ('{"train": "b.jsonl", "test": "a.jsonl"}', []),
        ('["late.jsonl", "b.jsonl"]', []),
        ('["s3://bucket/b.jsonl", "a.jsonl", "b.jsonl"]', []),
        ('[os.listdir()[0], "a.jsonl", "b.jsonl"]', []),
        ('"[ab].jsonl"', ["fail: b.jsonl has the column 'hint', which a.jsonl lacks"]),
        (
            '{"train": "a.jsonl", "test": "b.jsonl"}',
            ["fail: a.jsonl has no column hint", "fail: b.jsonl has the column 'hint', which a.jsonl lacks"],
        ),
        ('"[ab].jsonl", streaming=True', []),
    ],
)
def test_the_first_file_gives_the_columns_of_a_load(folder, files, expected):
    folder.write("a.jsonl", ROW)
    folder.write("b.jsonl", HINT)
    folder.write("late.jsonl", ROW * 9000 + HINT)
    code = f'data = load_dataset("json", data_files={files})\n'
    assert loud(folder.of_script("data", code + READS_HINT)) == expected


KEEPS_ROWS = """
class Rows(torch.utils.data.Dataset):
    def __init__(self, path):
        self.rows = []
        with open(path) as file:
            for line in file:
                line = line.strip()
                if not line:
                    continue
                self.rows.append(json.loads(line))
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        row = self.rows[index]
        return row["input"] + row["text"]
rows = Rows("d.jsonl")
"""
LIST = 'with open("d.jsonl") as f:\n    rows = [json.loads(line) for line in f if line.strip()]\n'


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ('texts = [json.loads(line)["text"] for line in open("d.jsonl")]', "fail"),
        ('for line in open("d.jsonl"):\n    row = json.loads(line)\n    print(row["input"], row["text"])', "fail"),
        (LIST + 'print(len(rows))\ntexts = [row["text"] for row in rows]', "fail"),
        ('rows = json.load(open("d.json"))\nfor row in rows:\n    print(row["text"])', "fail"),
        (KEEPS_ROWS, "warn"),
        (KEEPS_ROWS.replace('"text"', '"output"'), None),
        (KEEPS_ROWS.replace('row["text"]', 'row.get("text")'), None),
        (KEEPS_ROWS + 'for row in rows.rows:\n    row["text"] = ""', None),
        (KEEPS_ROWS.replace("json.loads(line))", "dict(json.loads(line), text=1))"), None),
        (KEEPS_ROWS + "class Other(Rows):\n    def __getitem__(self, index): pass", None),
        (LIST + 'texts = [row["text"] for row in rows if "text" in row]', None),
        (LIST + 'for row in rows:\n    row["text"] = ""\ntexts = [row["text"] for row in rows]', None),
        (LIST + 'rows = [dict(text=row) for row in rows]\ntexts = [row["text"] for row in rows]', None),
        (LIST + 'if os.listdir():\n    texts = [row["text"] for row in rows]', None),
        ('def add():\n    rows[0]["text"] = 1\n' + LIST + 'add()\ntexts = [row["text"] for row in rows]', None),
        ('for line in open("d.jsonl"):\n    row = json.loads(line)\n    if "text" in row:\n        row["text"]', None),
        ('for line in open("d.jsonl"):\n    row = json.loads(line)\n    row.update(text=1)\n    row["text"]', None),
    ],
)
def test_the_keys_that_a_script_reads_of_rows_it_parses_itself(folder, code, status):
    folder.write("d.jsonl", lines(ALPACA))
    folder.write("d.json", json.dumps([ALPACA]))
    name = "d.json" if '"d.json"' in code else "d.jsonl"
    assert loud(folder.of_script("data", code)) == ([f"{status}: {name} has no column text"] if status else [])


def test_one_parsed_row_without_the_key(folder):
    folder.write("d.jsonl", lines({"text": "a"}, {"text": None}, {"body": "a"}))
    found = folder.of_script("data", 'texts = [json.loads(line)["text"] for line in open("d.jsonl")]')
    assert loud(found) == ["fail: d.jsonl has no text on line 3"]


@pytest.mark.parametrize(
    ("version", "other", "refused"), [("27.0.0", "a", True), ("26.0.0", "a", False), ("27.0.0", {"a": 1}, False)]
)
def test_only_newer_pyarrow_refuses_nan(tmp_path, version, other, refused):
    folder = Folder(tmp_path, pyarrow=version)
    folder.write("d.jsonl", lines({"text": other}, {"text": float("nan")}))
    assert loud(folder.of_script("data", LOAD)) == (["fail: d.jsonl has NaN for text on line 2"] if refused else [])


def test_a_file_that_is_listed_after_the_load_is_not_loaded(folder):
    folder.write("d.jsonl", ROW)
    start = "files = {'train': 'd.jsonl'}\n"
    add = "files['test'] = 'absent.jsonl'\n"
    load = "load_dataset('json', data_files=files)\n"
    assert loud(folder.of_script("data", start + add + load)) == ["fail: absent.jsonl does not exist"]
    assert loud(folder.of_script("data", start + load + add)) == []


def test_a_column_whose_name_is_changed_after_it_was_read(folder):
    folder.write("d.jsonl", ROW)
    code = "import argparse\nargs = argparse.Namespace(column={!r})\n" + LOAD
    code += "data = data.map(lambda row: dict(clean=row[args.column]))\n"
    assert loud(folder.of_script("data", code.format("body"))) == ["fail: d.jsonl has no column body"]
    assert loud(folder.of_script("data", code.format("text") + "args.column = 'clean'\n")) == []
