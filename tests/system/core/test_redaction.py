"""Redaction in a real command, and on input that could take it long."""

import json
import subprocess
import sys

from tests.support.running import environment, preflight
from tests.support.secrets import KEYS, PLACES


def test_explain_quotes_no_key(tmp_path):
    lines = [place.replace("KEY", KEYS[0]).replace(f"_{KEYS[0]}", "_KEY") for place in PLACES[:1] + PLACES[17:21]]
    lines.append("Invalid port: 'notARealProxy'")
    (tmp_path / "job.log").write_text(f"Traceback (most recent call last):\nValueError: {'; '.join(lines)}\n")
    env = environment(https_proxy="http://me:notARealProxy#1@127.0.0.1:9")
    said = preflight("explain", tmp_path / "job.log", "--format", "json", env=env).stdout
    assert "Invalid port" in json.loads(said)["evidence"][-1]["text"]
    assert "notAReal" not in said


def test_long_input_ends():
    program = """
from preflight.core.redaction import redact
for piece in ("token", "token=", "token='", "key=", "--key ", "://a:", "wandb login ", "proxy=", " ", "\\\\"):
    redact("token" + piece * (20_000 // len(piece)))
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0
