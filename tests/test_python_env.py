"""The job's Python is found, and read from its files as it would read itself."""

import ast
import os
import subprocess
import sys
import venv

import pytest

from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Options
from preflight.inspection import prepare
from preflight.plugins import Unavailable
from tests.running import BIN


def read(words, cwd, python=None, **env):
    env = {"PATH": "/nowhere", "HOME": str(cwd), **env}
    return prepare(words, Options(python=python, timeout=60), env=env, cwd=cwd).engine.get(PythonEnv)


def make(prefix):
    venv.create(prefix, symlinks=True)
    return next(prefix.glob("lib/*/site-packages"))


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize("python", [sys.executable, "/usr/bin/python3"])
def test_the_search_path_is_the_interpreters_own(python, tmp_path):
    if not os.path.exists(python):
        pytest.skip(f"there is no {python}")
    real = subprocess.check_output([python, "-I", "-c", "import sys; print(sys.path)"], text=True)
    wanted = [path for path in ast.literal_eval(real) if os.path.isdir(path)]
    assert [path for path in map(str, read([python], tmp_path).paths) if path in wanted] == wanted


def test_the_real_torch_is_read(tmp_path):
    import torch

    found = prepare([str(BIN / "torchrun"), "a.py"], Options(timeout=60), env={}, cwd=tmp_path).engine.get(Torch)
    assert (found.version, found.cpu_only) == (torch.__version__, torch.version.cuda is None)


def test_packages_and_path_files(tmp_path):
    site = make(tmp_path / "env")
    for name in ("Flash_Attn-2.5.8.dist-info", "old-1.0-py3.11.egg-info", "~orch-1.0.dist-info", "peft-0.1.dist-info"):
        (site / name).mkdir()
    program(tmp_path / "src/mine.egg-info/PKG-INFO", "Name: mine\nVersion: 3.1\n")
    (site / "mine.pth").write_text(f"import os; os.abort()\n{tmp_path}/src\n")
    (tmp_path / "first/peft-0.2.dist-info").mkdir(parents=True)
    python = read([], tmp_path, "env", PYTHONPATH="first")
    versions = {name: package.version for name, package in python.packages.items()}
    assert versions == {"flash-attn": "2.5.8", "old": "1.0", "mine": "3.1", "peft": "0.2"}


@pytest.mark.parametrize(
    "launcher", ["#!{0}\n", "#!/bin/sh\n'''exec' \"{0}\" \"$0\" \"$@\"\n' '''\n", "#!/usr/bin/env {0}\n"]
)
def test_the_launchers_own_interpreter_counts(tmp_path, launcher):
    make(tmp_path / "env")
    program(tmp_path / "bin/torchrun", launcher.format(tmp_path / "env/bin/python"))
    python = read(["torchrun", "a.py"], tmp_path, PATH=f"{tmp_path}/bin:{BIN}", VIRTUAL_ENV=str(BIN.parent))
    assert (python.prefix, python.active_prefix) == (tmp_path / "env", BIN.parent)


def test_a_shim_is_asked(tmp_path):
    make(tmp_path / "env")
    program(tmp_path / "shims/python", f'#!/bin/sh\nexec {tmp_path}/env/bin/python "$@"\n')
    assert read([], tmp_path, PATH=f"{tmp_path}/shims").prefix == tmp_path / "env"


@pytest.mark.parametrize(
    ("runner", "place"),
    [
        ("uv run", ".venv"),
        ("poetry run", ".venv"),
        ("pixi run -e gpu", ".pixi/envs/gpu"),
        ("conda run -n train", ".conda/envs/train"),
        ("micromamba run -p here", "here"),
    ],
)
def test_runners_name_the_environment(tmp_path, runner, place):
    (tmp_path / "pyproject.toml").touch()
    words = [*runner.split(), "python", "a.py"]
    with pytest.raises(Unavailable, match="was not found"):
        read(words, tmp_path, PATH=str(BIN))
    make(tmp_path / place)
    assert read(words, tmp_path, PATH=str(BIN)).prefix == tmp_path / place
