"""The job's Python is found, and read from its files as it would read itself."""

import ast
import base64
import hashlib
import os
import subprocess
import sys
import venv

import pytest
from packaging.version import Version

from preflight.core.plugins import Unavailable
from preflight.facts.python import PythonEnv, Torch
from preflight.facts.request import Options
from preflight.inspection import prepare
from tests.support.running import BIN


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


@pytest.mark.parametrize("flags", ["-u", "-s", "-E", "-I", "-u -Es"])
def test_the_user_site_and_the_interpreters_flags(tmp_path, flags):
    venv.create(tmp_path / "env", symlinks=True, system_site_packages=True)
    folder = next((tmp_path / "env/lib").iterdir()).name
    (tmp_path / f".local/lib/{folder}/site-packages").mkdir(parents=True)
    (tmp_path / "extra").mkdir()
    program(tmp_path / "job/a.py", "import sys; print(sys.path)")
    words, env = ["env/bin/python", *flags.split(), "job/a.py"], {"PYTHONPATH": str(tmp_path / "extra")}
    real = subprocess.check_output(words, cwd=tmp_path, env={"HOME": str(tmp_path), **env}, text=True)
    wanted = [path for path in ast.literal_eval(real) if os.path.isdir(path) and path != str(tmp_path / "job")]
    assert list(map(str, read(words, tmp_path, **env).paths)) == wanted


def test_ranks_do_not_inherit_the_launchers_flags(tmp_path):
    make(tmp_path / "env")
    words = ["env/bin/python", "-I", "-m", "torch.distributed.run", "a.py"]
    assert read(words, tmp_path, PYTHONPATH="extra").paths[0] == tmp_path / "extra"


def test_pythonhome_moves_the_installation(tmp_path):
    site = make(tmp_path / "home")
    python = read([], tmp_path, os.path.realpath(sys.executable), PYTHONHOME="home")
    assert python.site_packages == (site,)


def test_eggs(tmp_path):
    site = make(tmp_path / "env")
    eggs = (site / "flash_attn-2.5.8-py3.8-linux-x86_64.egg", site / "zipped-1.2-py3.8.egg")
    eggs[0].mkdir()
    eggs[1].touch()
    (site / "easy-install.pth").write_text("".join(f"./{egg.name}\n" for egg in eggs))
    python = read([], tmp_path, "env")
    assert python.paths[-2:] == eggs
    assert (python.installed("flash-attn"), python.installed("zipped")) == (Version("2.5.8"), Version("1.2.0"))


def test_an_environment_without_pip_is_installed_into_by_uv(tmp_path):
    site, python = make(tmp_path / "env"), tmp_path / "env/bin/python"
    with open(tmp_path / "env/pyvenv.cfg", "a") as settings:
        settings.write("uv = 0.9.0\n")
    assert read([], tmp_path, "env").pip() == f"uv pip install --python {python}"
    (site / "pip").mkdir()
    assert read([], tmp_path, "env").pip("uninstall") == f"{python} -m pip uninstall -y"


@pytest.mark.parametrize("place", ["etc/conda/activate.d/paths.sh", "conda-meta/state"])
def test_activation_may_extend_the_path(tmp_path, place):
    make(tmp_path / "env")
    words = ["conda", "run", "-p", "env", "python", "a.py"]
    assert not read(words, tmp_path).may_change
    program(tmp_path / "env" / place, "export PYTHONPATH=/src\n")
    assert read(words, tmp_path).may_change


def test_poetry_chooses_as_it_does(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    mark = base64.urlsafe_b64encode(hashlib.sha256(bytes(tmp_path)).digest()).decode()[:8]
    folder, conda = tmp_path / ".cache/pypoetry/virtualenvs", tmp_path / "conda"
    older, newer = folder / f"job-{mark}-py3.9", folder / f"job-{mark}-py3.12"
    for time, prefix in enumerate((conda, older, newer)):
        make(prefix)
        os.utime(prefix, (time, time))

    def chosen(active):
        return read(["poetry", "run", "python"], tmp_path, CONDA_PREFIX=str(conda), CONDA_DEFAULT_ENV=active).prefix

    assert (chosen("base"), chosen("train")) == (newer, conda)
    (folder / "envs.toml").write_text(f'[job-{mark}]\nminor = "3.9"\npatch = "3.9.18"\n')
    assert chosen("train") == older
