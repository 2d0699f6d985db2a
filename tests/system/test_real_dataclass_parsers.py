"""What we take a script's parser to give it, against what the real parser gives."""

import random
import runpy
import sys

import pytest

from preflight.facts.job import Launch
from preflight_checks.launch.flags import takes_its_flags
from tests.support.scripts import Project

CLASSES = """
from dataclasses import dataclass, field
from typing import Optional
@dataclass
class Data:
    max_size: int = 4
    shuffle: bool = True
@dataclass
class Config:
    data: Data = field(default_factory=lambda: Data(max_size=6))
    base_name: str = "org/a"
    lr: Optional[float] = None
    half: bool = False
"""
USE = "use(c.data.max_size, c.data.shuffle, c.base_name, c.lr, c.half)"
FLAT_USE = "use(max_size, shuffle, base_name, lr, half)"
CLICK = f"""
import click
@click.command()
@click.option("--max-size", "-s", default=6)
@click.option("--shuffle/--no-shuffle", default=True)
@click.option("--name", "base_name", default="org/a")
@click.option("--lr", type=float)
@click.option("--half", is_flag=True)
def main(max_size, shuffle, base_name, lr, half):
    {FLAT_USE}
main()
"""
TYPER = f"""
import typer
from typing import Annotated, Optional
app = typer.Typer()
@app.command()
def main(max_size: Annotated[int, typer.Option("--max-size", "-s")] = 6, shuffle: bool = True,
         base_name: str = typer.Option("org/a", "--name"), lr: Optional[float] = None, half: bool = False):
    {FLAT_USE}
app()
"""
FLAT_FLAGS = ["--max-size 2", "--no-shuffle", "--name=007", "--lr 1e-4", "--half", "--max_size 2"]
PARSERS = {
    "draccus": (
        f"{CLASSES}import draccus\n@draccus.wrap()\ndef main(c: Config):\n {USE}\nmain()",
        ["--data.max_size 2", "--data.shuffle false", "--base_name=org/b", "--lr 1e-4", "--half True", "--size 2"],
    ),
    "tyro": (
        f"{CLASSES}import tyro\nc = tyro.cli(Config)\n{USE}",
        ["--data.max-size 2", "--data.no-shuffle", "--base_name=007", "--lr 1e-4", "--half", "--size 2"],
    ),
    "simple_parsing": (
        f"{CLASSES}import simple_parsing\nc = simple_parsing.parse(Config)\n{USE}",
        ["--max_size 2", "--noshuffle", "--base_name=007", "--lr 1e-4", "--half"],
    ),
    "click": (CLICK, FLAT_FLAGS),
    "typer": (TYPER, FLAT_FLAGS),
}
NAMES = ("size", "shuffle", "name", "lr", "half")
AS_TRAINER = """
from transformers import Trainer, TrainingArguments
def use(size, shuffle, name, lr, half):
    Trainer(args=TrainingArguments(size=size, shuffle=shuffle, name=name, lr=lr, half=half))
"""


def really_given(path, line, monkeypatch):
    """What the script's use() gets; None where the parser exits."""
    given = []
    monkeypatch.setattr(sys, "argv", [str(path), *line.split()])
    try:
        runpy.run_path(str(path), {"use": lambda *values: given.extend(values)}, "__main__")
    except SystemExit as stop:
        if stop.code:
            return None
    return dict(zip(NAMES, given, strict=True))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("library", PARSERS)
def test_random_flags(tmp_path, monkeypatch, library, seed):
    pytest.importorskip(library)
    script, flags = PARSERS[library]
    line = " ".join(random.Random(seed).sample(flags, seed % 5))
    (tmp_path / "real.py").write_text(script)
    real = really_given(tmp_path / "real.py", line, monkeypatch)
    project = Project(tmp_path).read(AS_TRAINER, script, line=line)
    refused = project.judge(takes_its_flags, launch=Launch(job=project.job))
    if real is None:
        assert refused or library == "typer"  # whose flags are not judged
        return
    assert not refused
    assert {name: each.value for name, each in project.script.arguments.items() if each.certain} == real
