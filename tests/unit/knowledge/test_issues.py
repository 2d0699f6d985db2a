import re

import pytest
from packaging.specifiers import SpecifierSet

from preflight.core.edits import plain_text
from preflight.knowledge.issues import ISSUES, find_by_error

BUCKET = (
    "1 validation error for DeepSpeedZeroConfig\nstage3_prefetch_bucket_size\n"
    "  Input should be a valid integer, got a number with a fractional part"
)
ILLEGAL_ACCESS = "RuntimeError: CUDA error: an illegal memory access was encountered"


def ids(text, **versions):
    return [issue.id for issue in find_by_error(text, versions)]


def test_ids_are_unique():
    assert len({issue.id for issue in ISSUES}) == len(ISSUES)


@pytest.mark.parametrize("issue", ISSUES, ids=lambda issue: issue.id)
def test_a_row_is_well_formed_and_gives_advice_with_no_job(issue):
    assert issue.source
    assert all(len(SpecifierSet(wanted)) for wanted in issue.versions.values())
    assert not issue.error or not re.search(issue.error, "")
    assert "\n  " in "\n" + plain_text(issue.steps())
    assert not re.search(r"\{[\w-]+\}|Found\(", issue.cause + plain_text(issue.steps()))


def test_an_error_finds_its_row():
    [issue] = find_by_error("ImportError: cannot import name 'BUFSIZE' from 'numpy' (/env/numpy/__init__.py)")
    assert issue.steps() == ["Upgrade it:", "  pip install 'deepspeed>=0.14.4'"]
    assert ids("ImportError: cannot import name 'Trainer'") == []


def test_known_versions_rule_rows_out():
    assert "fractional-bucket-from-transformers" in ids(BUCKET)
    assert ids(BUCKET, transformers="4.45.0", accelerate="1.0") == ["fractional-bucket"]


def test_a_common_error_needs_the_versions():
    assert ids(ILLEGAL_ACCESS) == []
    assert ids(ILLEGAL_ACCESS, nccl="2.27.5") == []
    assert ids(ILLEGAL_ACCESS, nccl="2.26.2") == ["nccl-2.26.2-on-sm-120"]
