from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from preflight.facts.python import Package, PythonEnv
from preflight.knowledge import versions
from preflight.knowledge.versions import Change, latest_value, release, satisfies

CHANGE = Change("torch", "2.12", "distributed/run.py")
VERSIONS = st.lists(st.integers(0, 2), min_size=1, max_size=4).map(versions.spell)


def python_with(**installed):
    packages = {name: Package(version) for name, version in installed.items()}
    return PythonEnv(executable=Path("python"), prefix=Path("/env"), python=(3, 11), packages=packages)


@pytest.mark.parametrize(
    ("subject", "holds", "surely"),
    [
        (python_with(torch="2.12.0a0+git1234"), True, True),
        (python_with(torch="2.11.9.post1"), False, False),
        (python_with(torch="nightly"), True, False),
        (python_with(trl="3.0"), True, False),
        (None, True, False),
        ((2, 12, 0), True, True),
        ((), True, False),
        ("2.9.1+cu128", False, False),
        (Version("2.12.0.dev20260101"), True, True),
    ],
)
def test_an_unseen_version_is_the_newest_and_never_sure(subject, holds, surely):
    assert (CHANGE.holds_for(subject), CHANGE.surely_holds_for(subject)) == (holds, surely)


@given(st.text() | st.from_regex(r"[0-9.a+]{0,12}", fullmatch=True))
def test_any_text_is_a_plain_release_or_none(text):
    version = release(text)
    assert version is None or str(version) == version.base_version


def test_a_driver_may_have_a_leading_zero():
    assert versions.DRIVER_DENIES_RTX_40_P2P.holds_for("550.40.07")
    assert not versions.DRIVER_DENIES_RTX_40_P2P.holds_for("550.40.06")


@pytest.mark.parametrize(("nccl", "size"), [((2, 11, 4), 0), ((2, 22, 3), 7_340_384), (None, 34_210_176)])
def test_a_table_gives_its_last_row_that_holds(nccl, size):
    assert latest_value(versions.NCCL_POOL_BYTES, nccl, 0) == size


def test_every_row_has_a_version_and_a_source_and_tables_run_from_old_to_new():
    for name, value in vars(versions).items():
        if not name.isupper() or not isinstance(value, Change | dict):
            continue
        rows = [value] if isinstance(value, Change) else [key for key in value if isinstance(key, Change)]
        assert all(row.source for row in rows), name
        assert [row.version for row in rows] == sorted(row.version for row in rows), name


@given(VERSIONS, st.sampled_from([">=", ">", "<", "<=", "!=", "=="]), VERSIONS)
def test_a_plain_release_is_compared_as_pip_does(version, relation, bound):
    assert satisfies(version, relation + bound) == (version in SpecifierSet(relation + bound))


def test_a_vendors_build_counts_as_its_release():
    assert satisfies("2.6.0a0+df5bbc09d1.nv24.12", ">=2.6.0")
