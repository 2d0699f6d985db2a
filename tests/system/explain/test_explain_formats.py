"""The formats that `explain` reads, and those that it names."""

import io
import random
import tarfile
import zipfile

import pytest
from xopen import xopen

from tests.support.logs import OOM, command

SUFFIXES = ["gz", "bz2", "xz", "zst"]


def write_log(path):
    with xopen(path, "wt", threads=0) as file:
        file.write("loading\n" * 50 + OOM)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_compressed_log_in_a_folder_and_on_standard_input(tmp_path, suffix):
    path = write_log(tmp_path / f"job.log.{suffix}")
    assert b"gpu-oom: " in command(tmp_path).stdout
    assert b"gpu-oom: " in command("-", input=path.read_bytes()).stdout


@pytest.mark.parametrize("suffix", ["gz", "xz"])
def test_a_long_log_that_is_cut_short_keeps_its_end(tmp_path, suffix):
    path = tmp_path / f"job.log.{suffix}"
    with xopen(path, "wt", threads=0, compresslevel=1) as file:
        file.write(random.Random(0).randbytes(2_000_000).hex("\n", 40) + "\n" + OOM + "exiting\n" * 12)
    path.write_bytes(path.read_bytes()[:-8])
    assert b"gpu-oom: " in command(path).stdout


def test_the_content_decides_and_not_the_name(tmp_path):
    (tmp_path / "job.log.gz").write_text(OOM)
    assert b"gpu-oom: " in command(tmp_path / "job.log.gz").stdout


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_archive_is_said_to_be(tmp_path, suffix):
    path = write_log(tmp_path / f"job.log.{suffix}")
    path.write_bytes(path.read_bytes()[:6] + b"\xff" * 200)
    done = command(path)
    assert done.returncode == 2 and b"Traceback" not in done.stderr and path.name.encode() in done.stderr


def test_other_formats_are_named(tmp_path):
    with zipfile.ZipFile(zipped := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("job.log", OOM)
    with tarfile.open(tmp_path / "logs.tar.xz", "w:xz") as archive:
        archive.add(write_log(tmp_path / "job.log"))
    for done, kind in ((command("-", input=zipped.getvalue()), b"zip"), (command(tmp_path / "logs.tar.xz"), b"tar")):
        assert done.returncode == 2 and b"a %s archive" % kind in b" ".join(done.stderr.split())
