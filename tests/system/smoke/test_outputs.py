"""Where the sandbox refuses writes, the hook keeps them in the scratch folder, and the job can read them back."""

import os
import subprocess
import sys

from preflight.smoke.hook.plan import Plan
from preflight.smoke.launch import BOOT

JOB = """
import glob, os, pathlib, pickle, shutil, tempfile
pathlib.Path("out/checkpoint-2").mkdir(parents=True)
with tempfile.NamedTemporaryFile("w", dir="out", delete=False) as file:
    file.write("small")
shutil.move(file.name, "out/checkpoint-2/weights")
shutil.copy2("out/checkpoint-2/weights", "out/checkpoint-1/weights")
print("more", file=open("out/log", "a"), flush=True)
print(*sorted(glob.glob("out/*/weights")), open("out/checkpoint-1/weights").read(), open("out/log").read())
shutil.rmtree("out/checkpoint-2")
print(*sorted(os.listdir("out")), pickle.loads(pickle.dumps(os.stat)) is os.stat)
try:
    open("absent/file", "w")
except FileNotFoundError:
    print("absent")
"""


def test_writes_go_to_the_scratch_folder_and_are_read_back(tmp_path):
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    scratch.mkdir()
    (work / "out/checkpoint-1").mkdir(parents=True)
    for name in ("out/checkpoint-1/weights", "out/log"):
        (work / name).write_text("real ")
    before = {path: path.stat().st_ctime_ns for path in work.rglob("*")}
    plan = Plan(scratch=str(scratch), read_only=[str(work)])
    env = os.environ | plan.to_environment() | {"PYTHONPATH": str(BOOT)}
    done = subprocess.run([sys.executable, "-c", JOB], cwd=work, env=env, capture_output=True, text=True)
    expected = "out/checkpoint-1/weights out/checkpoint-2/weights small real more checkpoint-1 log True absent"
    assert done.stdout.split() == expected.split(), done.stderr
    assert {path: path.stat().st_ctime_ns for path in work.rglob("*")} == before
