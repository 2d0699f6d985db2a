"""The report for people."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight import Report, failed, passed, skipped, unknown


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
