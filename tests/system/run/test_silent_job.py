"""What `--watch` says of a silent job, with its intervals shortened."""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import sysconfig
import time

import pytest

from preflight.run.watch.silence import QUIET_INTERVALS, SilenceWatch

INTERVAL = 0.1
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
SCRIPT = """
import os, threading, time
def save():
    time.sleep(100)
def train():
    threading.Event().wait(100)
threading.Thread(target=time.sleep, args=[100], daemon=True).start()
os.write(1, b"started\\n")
while os.environ.get("BUSY"):
    pass
save() if os.environ["LOCAL_RANK"] == "0" else train()
"""


@contextlib.contextmanager
def watched(folder, path="", **variables):
    (folder / "train.py").write_text(SCRIPT)
    launch = 'for rank in 0 1 2; do LOCAL_RANK=$rank "$0" train.py & done; wait'
    said = queue.Queue()
    watch = SilenceWatch({"PATH": path}, said.put, INTERVAL)
    argv = ["sh", "-c", launch, sys.executable]
    with subprocess.Popen(argv, cwd=folder, env=os.environ | variables, stdout=-1, start_new_session=True) as job:
        try:
            for _ in range(3):
                job.stdout.readline()
            watch.start(job.pid)
            yield watch, said
            assert job.poll() is None
        finally:
            watch.stop()
            os.killpg(job.pid, signal.SIGKILL)


def test_it_speaks_once_and_leaves_the_job_alone(tmp_path):
    with watched(tmp_path) as (_, said):
        text = said.get(timeout=30)
        time.sleep(2 * QUIET_INTERVALS * INTERVAL)
    assert "silent and idle" in text and "rank 2: asleep" in text and "pip install py-spy" in text
    assert said.empty()


@pytest.mark.skipif(not shutil.which("py-spy", path=PATH) or os.getuid(), reason="needs py-spy and root")
def test_py_spy_tells_the_ranks_apart(tmp_path):
    with watched(tmp_path, PATH) as (_, said):
        text = said.get(timeout=30)
    assert "rank 0: save (train.py:4)" in text
    assert "rank 1 and rank 2: train (train.py:6), in " in text and "wait (threading.py" in text


@pytest.mark.parametrize("sign_of_life", ["output", "work"])
def test_a_job_that_writes_or_works_gets_no_word(tmp_path, sign_of_life):
    with watched(tmp_path, BUSY="1" if sign_of_life == "work" else "") as (watch, said):
        for _ in range(2 * QUIET_INTERVALS):
            if sign_of_life == "output":
                watch.hear()
            time.sleep(INTERVAL)
    assert said.empty()
