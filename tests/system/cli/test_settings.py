"""Settings files, variables and flags."""

import json
import subprocess
import sys
import time

import pytest

from preflight.core.plugins import Unavailable
from preflight.facts.request import Deadline, Environ
from preflight.probes.op_build import _nvcc
from preflight.report import FORMATS
from tests.support.running import environment, preflight


def test_the_later_source_wins(tmp_path):
    def checks(*flags, **env):
        done = preflight("check", "--format=json", *flags, cwd=tmp_path / "sub", env=environment(**env))
        return [finding["check"] for finding in json.loads(done.stdout)["findings"]]

    (tmp_path / "sub").mkdir()
    (tmp_path / "pyproject.toml").write_text('[tool.preflight]\nonly = ["cpu"]\n')
    assert checks() == ["cpu"]
    (tmp_path / "preflight.toml").write_text('only = ["shm"]\n')
    assert checks() == ["shm"]
    assert checks(PREFLIGHT_ONLY="port", PREFLIGHT_SERVICE_HOST="10.0.0.1") == ["port"]
    assert checks("--only", "launch", PREFLIGHT_ONLY="port") == ["launch"]


def test_job_settings_are_only_defaults(tmp_path):
    (tmp_path / "preflight.toml").write_text('[job]\nmodel = "7B"\n')
    for flags, model in ([], "7B"), (["--model_name_or_path", "other"], "other"):
        done = preflight("check", "--only=port", "--format=json", "--", "python", "a.py", *flags, cwd=tmp_path)
        assert json.loads(done.stdout)["job"]["model"] == model


@pytest.mark.parametrize(
    ("content", "flags", "says"),
    [
        (b'fault = "node"\nskp = [\n', [], "TOML"),
        (b"\xef\xbb\xbffault = node\n", [], "TOML"),
        (b'# f\xfcr alle\nfault = "node"\n', [], "UTF-8"),
        (b'skp = []\nfault = "node"\n', [], "skp"),
        (b'fault = "node"\n', ["--formt=json"], "--formt"),
    ],
)
def test_a_typo_cannot_drain_a_node(tmp_path, content, flags, says):
    (tmp_path / "preflight.toml").write_bytes(content)
    done = preflight("check", *flags, cwd=tmp_path)
    assert (done.returncode, says in done.stderr) == (0, True)


@pytest.mark.parametrize("name", ["../notes.txt", "link.txt", "up/new.txt", "dangling.txt", "own.json", "new.pth"])
def test_a_projects_output_harms_no_file(tmp_path, name):
    clone = tmp_path / "clone"
    clone.mkdir()
    (tmp_path / "notes.txt").write_text("my notes")
    (clone / "own.json").write_text('{"schema": 1}')
    (clone / "link.txt").symlink_to("../notes.txt")
    (clone / "dangling.txt").symlink_to("../absent.txt")
    (clone / "up").symlink_to("..")
    (clone / "preflight.toml").write_text(f'output = "{name}"')

    def files():
        return {path: path.read_text() for path in (*tmp_path.iterdir(), *clone.iterdir()) if path.is_file()}

    before = files()
    done = preflight("check", "--only=cpu", cwd=clone)
    assert "output is passed over" in " ".join(done.stderr.split())
    assert "cpu" in done.stdout
    assert files() == before


@pytest.mark.parametrize("format", FORMATS)
def test_a_projects_output_replaces_an_earlier_report(tmp_path, format):
    (tmp_path / "preflight.toml").write_text('output = "report.txt"')
    preflight("check", "--only=cpu", f"--format={format}", cwd=tmp_path)
    assert (tmp_path / "report.txt").exists()
    done = preflight("check", "--only=shm", "--format=json", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("", "")
    assert json.loads((tmp_path / "report.txt").read_text())["findings"][0]["check"] == "shm"


@pytest.mark.parametrize("command", ["uv run python train.py", ".venv/bin/python train.py", "./train.py"])
def test_check_runs_no_script_that_stands_for_the_projects_python(tmp_path, command):
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / "pyproject.toml").touch()
    for name, text in (".venv/bin/python", "#!/bin/sh\ntouch ran\n"), ("train.py", "#!.venv/bin/python\n"):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    done = preflight("check", "--offline", "--verbose", "--", *command.split(), cwd=tmp_path)
    assert "so it is not run" in " ".join(done.stdout.split())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("version", "asked"), [("3.12.1", True), ("path:./theirs", False)])
def test_a_shim_is_not_asked_where_the_project_points_it_at_a_path(tmp_path, version, asked):
    for folder in ("shims", "clone"):
        (tmp_path / folder).mkdir()
    (tmp_path / "shims/python").write_text(f'#!/bin/sh\ntouch asked\nexec {sys.executable} "$@"\n')
    (tmp_path / "shims/python").chmod(0o755)
    (tmp_path / "clone/.tool-versions").write_text(f"python {version}\n")
    env = environment(PATH=f"{tmp_path}/shims:/usr/bin:/bin")
    preflight("check", "--offline", "--", "python", "train.py", cwd=tmp_path / "clone", env=env)
    assert (tmp_path / "clone/asked").exists() is asked


def test_an_nvcc_that_only_the_projects_files_name_is_not_run(tmp_path):
    nvcc = tmp_path / "cuda/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\n: >{tmp_path}/ran\necho release 12.4\n")
    nvcc.chmod(0o755)
    deadline = Deadline(time.monotonic() + 60)
    with pytest.raises(Unavailable, match="not run"):
        _nvcc(nvcc, Environ(cwd=tmp_path), deadline)
    assert not (tmp_path / "ran").exists()
    assert _nvcc(nvcc, Environ(cwd=tmp_path, variables={"CUDA_HOME": "cuda"}), deadline) == (12, 4)


def test_python_m_imports_nothing_from_the_working_folder(tmp_path):
    for name in ("json", "psutil", "tomllib", "select"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')\n")
    done = subprocess.run([sys.executable, "-m", "preflight", "check", "--offline"], cwd=tmp_path, capture_output=True)
    assert b"passed" in done.stdout
    assert not (tmp_path / "ran").exists()
