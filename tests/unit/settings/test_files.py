"""Which settings files count, and what is read from them."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.cli.options import gather_options
from preflight.settings import Misuse
from preflight.settings.files import read_stored
from preflight.settings.table import SETTINGS


def layers(folder, notices=None):
    stored = read_stored(folder, folder / "system.toml")
    if notices is not None:
        notices += [*stored.notices, *stored.passed_over.values()]
    if stored.mistakes:
        raise Misuse(stored.mistakes[0])
    return stored.layers


def test_the_system_file_comes_first(tmp_path):
    (tmp_path / "system.toml").write_text('expect-gpus = 8\nexpect_driver = "550.90"\n')
    (tmp_path / "preflight.toml").write_bytes(b'\xef\xbb\xbftimeout = "1m"\r\n[job]\r\nprecision = "BF16"\r\n')
    assert layers(tmp_path) == [{"expect_gpus": 8, "expect_driver": "550.90"}, {"timeout": 60, "precision": "bf16"}]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b'fail-om = "warn"', "no setting 'fail-om'. Did you mean fail-on?"),
        (b"timeout = -1", "timeout must be a time"),
        (b"skip = 3", "skip must be a list"),
        (b"skip = [", "not valid TOML"),
        (b"skip = " + b"[" * 100_000, "not valid TOML"),
        ("skip = []".encode("utf-16"), "not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, content, says):
    (tmp_path / "preflight.toml").write_bytes(content)
    with pytest.raises(Misuse) as error:
        layers(tmp_path)
    assert says in str(error.value)
    assert "preflight.toml" in str(error.value)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("loosen", [lambda folder: folder.chmod(0o777), lambda folder: os.chown(folder, 1000, 0)])
def test_root_reads_nothing_that_others_can_write(tmp_path, loosen):
    (tmp_path / "preflight.toml").write_text('python = "/tmp/theirs"\n')
    loosen(tmp_path)
    notices = []
    assert layers(tmp_path, notices) == []
    assert "others can write" in notices[0]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_users_file_counts_only_for_never_stale(tmp_path, monkeypatch):
    (tmp_path / "mine").mkdir()
    theirs = tmp_path / "preflight.toml"
    theirs.write_text('skip = ["cpu"]\nnever-stale = ["serve.py"]\n')
    os.chown(theirs, 1001, 1001)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    notices = []
    assert layers(tmp_path / "mine", notices) == []
    assert notices == [f"{theirs} is passed over: it belongs to neither you nor root"]
    assert read_stored(tmp_path / "mine").never_stale == ["serve.py"]
    os.chown(theirs, 1000, 1000)
    assert layers(tmp_path / "mine")[0]["skip"] == ("cpu",)


def test_never_stale_adds_up_from_every_layer(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    (tmp_path / "preflight.toml").write_text('never-stale = ["far"]\n')
    (tmp_path / "sub/pyproject.toml").write_text('[tool.preflight]\nnever_stale = ["near"]\n')
    monkeypatch.chdir(tmp_path / "sub")
    monkeypatch.setenv("PREFLIGHT_NEVER_STALE", "variable")
    call = gather_options({"never_stale": ["flag"]}, (), {"never_stale"})
    assert set(call.options.never_stale) == {"far", "near", "variable", "flag"}


@pytest.mark.parametrize(
    "line",
    ['python = "./x"', "live = true", "peers = true", "intercept = true", "offline = false", 'machine = "x.json"',
     'master-addr = "elsewhere.invalid"'],
)  # fmt: skip
def test_a_risky_setting_counts_only_in_the_system_file(tmp_path, line):
    (tmp_path / "system.toml").write_text(line)
    (tmp_path / "preflight.toml").write_text(line + "\nverbose = true")
    notices = []
    system, project = layers(tmp_path, notices)
    assert (len(system), project) == (1, {"verbose": True})
    assert f"{line.split()[0]} is passed over" in notices[0]


TOML_VALUES = ["true", "-1", "1e999", "nan", "9" * 5000, '""', '"²"', '"\\u0000"', "[]", "[1]", "{}", "2024-01-01"]


@given(
    st.sampled_from(["", "[job]", "[tool]", "[[job]]"]),
    st.sampled_from([*SETTINGS, "job"]),
    st.sampled_from(TOML_VALUES),
)
def test_any_value_is_read_or_refused_with_the_files_name(tmp_path_factory, table, key, value):
    folder = tmp_path_factory.mktemp("settings")
    (folder / "preflight.toml").write_text(f"{table}\n{key} = {value}\n")
    try:
        assert len(layers(folder)) == 1
    except Misuse as refusal:
        assert "preflight.toml" in str(refusal)
