"""The table, and what never reaches a report."""

import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from preflight import Report, failed, inspect, passed, skipped, unknown
from preflight.core.redaction import redact, secrets_in
from preflight.core.text import quote
from tests.support.running import environment


def table(**findings):
    named = tuple(replace(finding, check=check) for check, finding in findings.items())
    return Report(findings=named, title="a job", seconds=0.3).render()


def test_the_default_view():
    assert table(
        memory=passed("about 19 of 32 GiB", notable=True),
        nccl=passed("fine"),
        cpu=passed("fine"),
        peers=skipped("pass --peers"),
        disk=unknown("no model", fix="pass --model"),
        hub=unknown("no model", fix="pass --model"),
        port=failed("29500 is held", cause="It would die.", fix="Move:\n  --master_port=29501"),
    ).splitlines() == [
        "a job",
        "",
        "pass     memory  about 19 of 32 GiB",
        "pass     nccl and cpu",
        "unknown  disk and hub: no model",
        "FAIL     port    29500 is held",
        "",
        "port: It would die.",
        "  Move:",
        "    --master_port=29501",
        "",
        "Not ready: 1 failed, 3 passed; 2 not checked: pass --model (0.3 s)",
    ]


@given(st.text())
def test_other_peoples_text_stays_text(text):
    lines = table(port=failed(text, cause=text, fix=f"  {text}")).split("\n")
    assert all(line.isprintable() for line in lines)


@settings(max_examples=40)
@given(st.text(st.characters(exclude_characters="\0", codec="utf-8")))
def test_a_quoted_word_reaches_the_shell_unchanged(word):
    assert subprocess.check_output(["bash", "-c", f"printf %s {quote(word)}"]).decode() == word


@pytest.mark.parametrize(
    "line",
    [
        "train.py --hub_token SECRET123",
        "train.py --wandb-api-key=SECRET123",
        "HF_TOKEN=SECRET123 python",
        "curl http://me:SECRET123@proxy:3128/",
        "jupyter --NotebookApp.token=SECRET123",
        "x hf_SECRET123SECRET123SECRET123",
    ],
)
def test_secrets_are_hidden(line):
    assert "SECRET" not in redact(line, secrets_in({}, line.split()))


def test_ordinary_words_are_not():
    line = "train.py --tokenizer_name llama-2 --max_new_tokens 2048 --dataset_text_key content"
    assert redact(line, secrets_in({"TOKENIZERS_PARALLELISM": "false"}, line.split())) == line


def test_the_verdict_keeps_to_the_last_line():
    unseen = {name: unknown("unseen", fix=f"pass --{name}") for name in ("model", "output-dir", "nproc-per-node")}
    assert table(a=passed("fine"), b=passed("fine"), c=passed("fine"), **unseen).splitlines()[-2:] == [
        "To check more: pass --model, --output-dir and --nproc-per-node",
        "No blockers: 3 passed; 3 not checked (0.3 s)",
    ]


@pytest.mark.parametrize(
    "findings", [{"a": passed("fine"), "b": unknown("unseen"), "c": unknown("unseen")}, {"a": skipped("no use")}]
)
def test_no_go_ahead_where_most_is_unknown(findings):
    assert table(**findings).splitlines()[-1].startswith("Next to nothing was checked: ")


@pytest.mark.parametrize(
    ("command", "untried", "verdict"),
    [
        ("", "No job was given", "No blockers"),
        ("python train.py", "The script was read, not run.", "No blockers"),
        ("python -c pass", "The job's code was neither read nor run.", "No blockers"),
        ("bash go.sh", "The job's code was neither read nor run.", "Next to nothing was checked"),
        ("true", "The job's code was neither read nor run.", "Next to nothing was checked"),
        ("sbatch go.sh", "The job runs behind sbatch", "Next to nothing was checked"),
        ("docker run image python train.py", "The job runs behind docker", "Next to nothing was checked"),
    ],
)
def test_the_last_lines_say_how_deep_it_went(tmp_path, command, untried, verdict):
    (tmp_path / "train.py").write_text("print(1)")
    (tmp_path / "go.sh").write_text("python train.py")
    report = inspect(command, cwd=tmp_path, env=environment(), only=["launch", "cpu", "limits"], timeout=60)
    above, last = report.render().rpartition("\n\n")[2].rstrip().rsplit("\n", 1)
    assert report.ready
    assert above.startswith(untried)
    assert "--only left out the other checks" in " ".join(above.split())
    assert last.startswith(f"{verdict}: ")
