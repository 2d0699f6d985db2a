"""`preflight explain` as a command."""

import gzip
import json
import os

import pytest

from tests.support.logs import OOM, STEPS, command, died


def test_exit_codes_and_json(tmp_path):
    crashed = command("-", "--format", "json", input=(OOM + died(1)).encode())
    assert crashed.returncode == 0
    answer = json.loads(crashed.stdout)
    assert (answer["cause"], answer["rank"], answer["check"]) == ("gpu-oom", 2, "gpu-memory")
    assert answer["evidence"] == [{"file": "-", "line": 1, "text": OOM.strip()}]
    healthy = command("-", "--format", "json", input=STEPS.encode())
    assert (healthy.returncode, json.loads(healthy.stdout)["cause"]) == (1, None)
    for name, words in ((tmp_path / "absent", b"No such file"), (tmp_path, b"holds no logs")):
        refused = command(name)
        assert refused.returncode == 2 and words in b" ".join(refused.stderr.split())


@pytest.mark.parametrize(
    "encode", [gzip.compress, lambda data: gzip.compress(data)[:-9], lambda data: data.decode().encode("utf-16")]
)
def test_gzip_even_cut_short_and_utf16(encode):
    assert b"gpu-oom: " in command("-", input=encode((OOM + died(1)).encode())).stdout


def test_a_log_folder_gives_its_latest_attempt(tmp_path):
    record = {"message": {"extraInfo": {"py_callstack": "Traceback (most recent call last):\nKeyError: 'x'\n"}}}
    files = {
        "attempt_0/0/stderr.log": OOM,
        "attempt_1/1/error.json": json.dumps(record),
        "attempt_1/0/stderr.log": "ValueError: later",
    }
    for when, (name, text) in enumerate(files.items()):
        path = tmp_path / "none_a" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
        for each in (path, path.parent.parent):
            os.utime(each, (when, when))
    answer = json.loads(command(tmp_path, "--format", "json").stdout)
    assert (answer["cause"], answer["rank"], answer["evidence"][-1]["text"]) == ("script-error", 1, "KeyError: 'x'")
