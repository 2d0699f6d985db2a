"""preflight fit, as people run it."""

import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from preflight.core.text import GiB
from tests.support.running import preflight
from tests.support.workloads import CONFIGS, rows

TOO_LARGE = ["--gpus", "2x24GiB", "--ram", "256GiB", "--tuning", "full", "--precision", "bf16", "--seq-len", "2048"]


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Its JSON, for a Python that has neither torch nor transformers."""
    monkeypatch.chdir(tmp_path)
    for name, config in CONFIGS.items():
        Path(f"{name}.json").write_text(json.dumps(config))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)

    def run(model, *words):
        options = "--format=json", "--timeout=60", "--python=bare/bin/python", f"--model={model}.json"
        return json.loads(preflight("fit", *options, *words).stdout)

    return run


def test_published_runs(fit):
    errors = []
    for row in rows("published"):
        answer = fit(row["model"], *row["flags"])
        assert answer["verdict"] in row["verdicts"], row
        if row["allocated_gib"]:
            errors.append(abs(answer["gpu"]["allocated"] / GiB / row["allocated_gib"] - 1))
    assert statistics.median(errors) <= 0.03 and max(errors) <= 0.15


def test_each_suggestion_passes_when_it_is_typed(fit):
    answer = fit("llama-2-7b", *TOO_LARGE)
    assert answer["verdict"] == "fail" and sum(answer["gpu"]["parts"].values()) == answer["gpu"]["expected"]
    assert "taken to be current" in " ".join(answer["assumptions"])
    here = [each for each in answer["suggestions"] if not each["more_gpus"]]
    assert len(here) >= 3
    for each in here:
        again = fit("llama-2-7b", *TOO_LARGE, *" ".join(each["lines"]).split())
        assert (again["verdict"], again["gpu"]["expected"]) == ("pass", each["gpu"])


def test_named_gpus_are_another_machines(fit, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    answer = fit("llama-2-7b", "--gpus", "8xH100", "--strategy", "fsdp")
    assert (answer["job"]["nproc_per_node"], answer["host"]["free"], answer["verdict"]) == (8, None, "pass")


def test_the_table_fits_a_terminal():
    done = preflight("fit", "--timeout=60", "--model", "7B", *TOO_LARGE, "--verbose")
    lines = done.stdout.splitlines()
    assert done.returncode == 1 and lines[-1].startswith("Does not fit") and max(map(len, lines)) <= 80
    assert any(line.startswith("  optimizer") and line.endswith("#>") for line in lines)


@pytest.mark.parametrize(
    ("words", "named"),
    [([], "--model"), (["--model", "7B", "--gpus", "8xZ9"], "8xZ9"), (["--model", "7B", "--ram", "9"], "--ram")],
)
def test_misuse_is_named(words, named):
    done = preflight("fit", *words)
    assert done.returncode == 2 and named in done.stderr and "Traceback" not in done.stderr


def test_without_a_command_an_unknown_way_of_loading_is_the_leanest(fit):
    """PEFT's manual reports this run on eight GPUs of 80 GB."""
    job = "--tuning", "lora", "--strategy", "fsdp", "--weights-dtype", "bf16", "--gradient-checkpointing"
    answer = fit("llama-2-70b", "--gpus", "8x80GiB", "--ram", "1024GiB", *job)
    assert answer["verdict"] == "pass" and "it takes 1 TiB" in " ".join(answer["assumptions"])


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        (
            "--model 7B --gpus 2x24GiB --seq-len 2048",
            r"Does not fit: about [\d.]+ of 24 GiB, as a full finetune under DDP",
        ),
        ("--model 7B --gpus 1x80GiB --tuning lora", r"Fits: about [\d.]+ of 80 GiB, as LoRA"),
        ("--model 7B --gpus 1x19GiB --tuning lora", r"A tight fit: about [\d.]+ of 19 GiB, as LoRA"),
        (
            "--model 7B --gpus 8x80GiB --ram 32GiB --strategy zero3 --offload all --tuning full",
            r"Does not fit in host RAM: .*",
        ),
        ("--gpus 1x80GiB -- python absent.py", r"Not known whether it fits: .*"),
    ],
)
def test_the_answer_comes_first(words, answer):
    output = preflight("fit", "--timeout=60", *words.split()).stdout
    assert re.fullmatch(answer, output.splitlines()[0])
    assert "No blockers" not in output and " 0 bytes" not in output
