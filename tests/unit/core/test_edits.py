"""A line holds its value as text, whatever the value and the place."""

import ast
import json
import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from preflight.core.edits import OPPOSITES, Code, Edit, Line, Spelling, Variable, texts
from preflight.core.findings import warned

WORDS = st.sampled_from(["no", "On", "null", "1e3", "0x10", "a: b", "a #b", "$(x)", "it's", "{}", "~"])
TEXT = WORDS | st.text(st.characters(min_codepoint=32, max_codepoint=126))
VALUES = TEXT | st.booleans() | st.integers()


@pytest.mark.parametrize(
    ("line", "text"),
    [
        (Line("flag", "--bf16", True), "--bf16 True"),
        (Line("flag", "--fsdp", None), "# remove --fsdp"),
        (Line("switch", "--packing", True), "--packing"),
        (Line("switch", "--packing", False), "# remove --packing"),
        (Line("override", "cutoff_len", 512), "cutoff_len=512"),
        (Line("variable", "NCCL_DEBUG", "INFO"), "export NCCL_DEBUG=INFO"),
        (Line("variable", "NCCL_DEBUG", None), "unset NCCL_DEBUG"),
        (Line("yaml key", "bf16", True, "a.yaml"), "bf16: true  # in a.yaml"),
        (Line("json key", "zero.stage", 3, "ds.json"), '"stage": 3  # in ds.json, under zero'),
        (Line("keyword", "dtype", Code("torch.float32"), "t.py:3"), "dtype=torch.float32  # t.py:3"),
        (Line("new file", "a b.json", {"x": 1}), """echo '{"x": 1}' > 'a b.json'"""),
    ],
)
def test_each_form_has_its_text(line, text):
    assert line.text == text


@given(TEXT)
def test_a_shell_gets_the_value_back(value):
    assert shlex.split(Line("flag", "--x", value).text) == ["--x", value]
    assert shlex.split(Line("override", "x", value).text) == [f"x={value}"]
    assert shlex.split(Line("variable", "X", value).text) == ["export", f"X={value}"]


@given(VALUES)
def test_a_file_or_a_script_gets_the_value_back(value):
    assert yaml.safe_load(Line("yaml key", "x", value, "f").text) == {"x": value}
    assert json.loads("{" + Line("json key", "x", value, "f").text.removesuffix("  # in f") + "}") == {"x": value}
    assert ast.literal_eval(ast.parse(Line("keyword", "x", value, "f").text).body[0].value) == value


def test_a_spelling_may_say_the_opposite():
    assert Spelling("flag", "--disable_it", words=OPPOSITES).line(True).text == "--disable_it False"


def test_flags_of_one_command_share_a_line():
    pattern = Spelling("launcher flag", where="accelerate launch")
    lines = [pattern.named("use_fsdp").line(True), pattern.named("fsdp_version").line(2)]
    assert texts(lines) == ["accelerate launch --use_fsdp --fsdp_version 2 ..."]


def test_a_finding_keeps_its_edits_and_its_fix_is_text():
    finding = warned("slow", fix=["Use fewer:", Edit("loader_workers", 2), Variable("A", 1)])
    assert finding.edits == (Edit("loader_workers", 2), Variable("A", 1))
    assert finding.fix == "Use fewer:\n  # set loader_workers to 2\n  export A=1"
