"""Makes a smoke run of a script, as a user would."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from preflight.core.plugins import Unavailable
from preflight.system.sandbox import Sandbox
from tests.support.running import PREFLIGHT, ROOT, environment


def _obstacle():
    try:
        with tempfile.TemporaryDirectory() as folder:
            Sandbox(Path(folder), loopback=True).close()
    except Unavailable as gap:
        return gap.reason
    return ""


OBSTACLE = _obstacle()
needs_a_sandbox = pytest.mark.skipif(bool(OBSTACLE), reason=OBSTACLE)


def smoke(folder, script, *argv, refusing="", timeout=200):
    """Return the findings for `script`, saved as train.py. `refusing` names ways to build a sandbox."""
    (folder / "train.py").write_text(script)
    confined = [sys.executable, ROOT / "tests/support/confined.py", refusing, PREFLIGHT]
    options = ["check", "--smoke", "--only=smoke", "--offline", "--format=json", f"--timeout={timeout}"]
    done = subprocess.run([*confined, *options, "--", *argv], cwd=folder, env=environment(), capture_output=True)
    return json.loads(done.stdout)["findings"]
