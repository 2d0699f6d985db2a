"""The `disk` check against real file systems and the real Trainer."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.support.running import ROOT


@pytest.mark.parametrize(
    ("options", "first", "says"),
    [
        ("size=1m", "", "fail saving needs 33.5 GiB; {} has 1 MiB free"),
        ("ro", "", "{} is mounted read-only"),
        ("nr_inodes=1", "", "fail {} has 0 inodes left"),
        ("mode=555", "os.setresuid(65534, 65534, 65534)", "fail link/out can't be written"),
    ],
)
def test_the_folders_own_file_system(tmp_path, options, first, says):
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    program = f"""
import os, pathlib
from tests.support import storage
job = dict(cwd=pathlib.Path("."), model="1B", output_dir="link/out")
os.chdir({str(tmp_path)!r})
storage.verdict("disk", **job)
{first}
finding = storage.verdict("disk", **job)
print(finding.status, finding.summary, finding.cause)
"""
    tmp_path.chmod(0o755)
    (point := tmp_path / "small disk").mkdir()
    (tmp_path / "link").symlink_to(point.name)
    line = 'mount -t tmpfs -o "$1" tmpfs "$2" && exec "$3" -c "$4"'
    words = ["unshare", "--mount", "sh", "-c", line, "sh", options, point, sys.executable, program]
    assert says.format("link" if options == "ro" else point) in subprocess.check_output(words, cwd=ROOT, text=True)


@pytest.mark.parametrize("case", ["fp32", "bf16", "lora"])
def test_sizes_are_those_of_the_real_trainer(tmp_path, case):
    spec = importlib.util.spec_from_file_location("checkpoints", ROOT / "benchmarks/checkpoints.py")
    spec.loader.exec_module(checkpoints := importlib.util.module_from_spec(spec))
    checkpoints.train(case, tmp_path)
    assert checkpoints.expected(case) == pytest.approx(checkpoints.written(tmp_path), rel=0.03)
