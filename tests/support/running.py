"""Runs the installed program, and real launchers, as a user would."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
PREFLIGHT = str(BIN / "preflight")
ROOT = Path(__file__).resolve().parents[2]


def environment(**extra):
    return {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1", **extra}


def preflight(*words, env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 300, **options}
    return subprocess.run([PREFLIGHT, *map(str, words)], env=env or environment(), **options)


def findings(check, *words, **options):
    done = preflight("check", "--timeout=60", "--format=json", f"--only={check}", *words, **options)
    return json.loads(done.stdout)["findings"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def real_nccl():
    """The library of an installed wheel. Without one, the test is skipped."""
    libraries = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    found = next(filter(Path.is_file, libraries), None)
    return found or pytest.skip("needs a real NCCL: pip install --no-deps nvidia-nccl-cu12")


def wait_for(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.05)
    return result
