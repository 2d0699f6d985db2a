"""Settings files, variables and flags."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from preflight.settings import Misuse
from preflight.settings.files import from_files
from preflight.settings.table import SETTINGS
from tests.running import environment, preflight


def layers(folder, notices=None):
    return list(from_files(folder, (notices if notices is not None else []).append, folder / "system.toml"))


def test_the_later_source_wins(tmp_path):
    def checks(*flags, **env):
        done = preflight("check", "--format=json", *flags, cwd=tmp_path / "sub", env=environment(**env))
        return [finding["check"] for finding in json.loads(done.stdout)["findings"]]

    (tmp_path / "sub").mkdir()
    (tmp_path / "pyproject.toml").write_text('[tool.preflight]\nonly = ["cpu"]\n')
    assert checks() == ["cpu"]
    (tmp_path / "preflight.toml").write_text('only = ["shm"]\n')
    assert checks() == ["shm"]
    assert checks(PREFLIGHT_ONLY="port", PREFLIGHT_SERVICE_HOST="10.0.0.1") == ["port"]
    assert checks("--only", "launch", PREFLIGHT_ONLY="port") == ["launch"]


def test_the_system_file_comes_first(tmp_path):
    (tmp_path / "system.toml").write_text('expect-gpus = 8\nexpect_driver = "550.90"\n')
    (tmp_path / "preflight.toml").write_bytes(b'\xef\xbb\xbftimeout = "1m"\r\n[job]\r\nprecision = "BF16"\r\n')
    assert layers(tmp_path) == [{"expect_gpus": 8, "expect_driver": "550.90"}, {"timeout": 60, "precision": "bf16"}]


def test_job_settings_are_only_defaults(tmp_path):
    (tmp_path / "preflight.toml").write_text('[job]\nmodel = "7B"\n')
    for flags, model in ([], "7B"), (["--model_name_or_path", "other"], "other"):
        done = preflight("check", "--only=port", "--format=json", "--", "python", "a.py", *flags, cwd=tmp_path)
        assert json.loads(done.stdout)["job"]["model"] == model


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


def test_a_typo_cannot_drain_a_node(tmp_path):
    (tmp_path / "preflight.toml").write_text('fault = "node"\nskp = [\n')
    done = preflight("check", cwd=tmp_path)
    assert (done.returncode, "TOML" in done.stderr) == (0, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.parametrize("loosen", [lambda folder: folder.chmod(0o777), lambda folder: os.chown(folder, 1000, 0)])
def test_root_reads_nothing_that_others_can_write(tmp_path, loosen):
    (tmp_path / "preflight.toml").write_text('python = "/tmp/theirs"\n')
    loosen(tmp_path)
    notices = []
    assert layers(tmp_path, notices) == []
    assert "others can write" in notices[0]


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
