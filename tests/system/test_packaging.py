"""Installed outside the checkout, from a wheel and from a git URL, without torch."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.manual import blocks
from tests.support.running import ROOT

SOURCES = ("preflight", "checks")


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-q", "-o", folder / "dist", folder], check=True)
    return next((folder / "dist").glob("*.whl"))


def git_url(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", *SOURCES, "pyproject.toml", "README.md"], ["commit", "-qm", "All"]):
        subprocess.run([*git, *step], check=True)
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_main_job(copy, tmp_path, source):
    prefix = tmp_path / "env"
    venv.create(prefix, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "-q", "--no-compile"]
    subprocess.run([*pip, source(copy)], check=True)

    site = next(prefix.glob("lib/*/site-packages"))
    for name, installed in zip(SOURCES, ("preflight", "preflight_checks"), strict=True):
        files = (path.relative_to(copy / name) for path in (copy / name).rglob("*") if path.is_file())
        assert [path for path in files if not (site / installed / path).exists()] == []
    assert not (site / "torch").exists()

    def run(*words):
        env = {"PATH": f"{prefix}/bin:/usr/bin:/bin"}
        return subprocess.run(["preflight", *words], cwd=tmp_path, env=env, capture_output=True, text=True)

    report = run("check", "--timeout=60", "--verbose").stdout
    assert "stale-processes" in report
    assert "did not load" not in report
    assert "crashed" not in report
    assert run("run", "--only=launch", "--", "python", "-c", "print('launched')").stdout == "launched\n"


def test_the_readmes_install_leaves_the_jobs_python_alone(copy, tmp_path):
    job = tmp_path / "job"
    venv.create(job, symlinks=True)
    before = sorted(job.rglob("*"))
    install = blocks(ROOT / "README.md", "sh")[0].splitlines()
    # pip's own settings still come from the real home.
    script = [f"HOME={tmp_path}", *install, "command -v python", "preflight run --only=launch -- python -c 'print(1)'"]
    path = f"{tmp_path}/.local/bin:{job}/bin:/usr/bin:/bin"
    env = {**os.environ, "PATH": path, "XDG_CONFIG_HOME": os.environ.get("XDG_CONFIG_HOME", f"{Path.home()}/.config")}
    done = subprocess.run(["bash", "-ec", "\n".join(script)], cwd=copy, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == [f"{job}/bin/python", "1"], done.stderr
    assert "No job was given" in done.stdout
    assert sorted(job.rglob("*")) == before
