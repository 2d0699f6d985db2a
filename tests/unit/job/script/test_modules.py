"""Finding and parsing the script and its own modules."""

import os

import pytest

from preflight.job.script import modules
from tests.support.scripts import HEAD, LOAD, TRAIN, TRAINER, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize("place", ["beside", "package", "pythonpath", "editable", "sys.path", "module"])
def test_own_modules_are_followed(project, place):
    folder = {"beside": ".", "package": "pkg", "module": "pkg"}.get(place, "src")
    project.write(f"{folder}/inner.py", TRAINER)
    project.write("pkg/__init__.py", "")
    project.write("pkg/__main__.py", "from . import inner")
    if place == "editable":
        mapping = f"MAPPING: dict[str, str] = {{'inner': '{project.folder}/src/inner'}}"
        project.write(project.site / "__editable___inner_1_finder.py", mapping)
    entry = {"package": "from pkg.inner import model", "sys.path": "import sys\nsys.path.append('src')\nimport inner"}
    project.read(
        entry.get(place, "import inner"),
        env={"PYTHONPATH": "src"} if place == "pythonpath" else {},
        program={"script": "pkg", "kind": "module"} if place == "module" else None,
    )
    assert (project.script.trainer, project.script.missing) == ("transformers.Trainer", ())


def test_installed_libraries_are_not_read(project):
    project.write(project.site / "house.py", TRAINER)
    assert project.read("import house").script.files == (project.folder / "train.py",)


def test_an_import_cycle_ends(project):
    project.write("a.py", "from b import *\nimport train")
    project.write("b.py", "import a\n" + TRAINER)
    assert project.read("import a").script.trainer


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + TRAINER.encode(),
        TRAINER.replace("\n", "\r\n").encode(),
        TRAINER.replace("    ", "\t").encode(),
        b"# coding: latin-1\n# caf\xe9\n" + TRAINER.encode(),
        TRAINER.encode() + b"'\\d'",
    ],
)
def test_as_people_save_it(project, saved, recwarn):
    project.write("train.py", saved)
    assert project.read().seen("tuning") == ("full", True)
    assert not recwarn.list


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (b"x = 1\nlazy fancy import y", "train.py:2 can't be parsed as Python 3."),
        (b"\0", "can't be parsed"),
        (b"(" * 5000, "can't be parsed"),
        (b"#" * (modules.FILE_LIMIT + 1), "over the limit"),
    ],
    ids=["syntax", "binary", "deep", "large"],
)
def test_what_cannot_be_parsed_is_unavailable(project, source, reason):
    project.write("train.py", source)
    assert project.read(line="--bf16").script is None
    assert reason in project.unread
    assert project.seen("precision") == ("bf16", False)


def test_a_pipe_is_not_opened(project):
    os.mkfifo(project.folder / "piped.py")
    project.read(HEAD, "import piped\n", LOAD, TRAIN)
    assert "not a regular file" in project.script.unread[0]
    assert project.seen("tuning") == ("full", False)
