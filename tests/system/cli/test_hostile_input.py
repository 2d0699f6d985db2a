"""Input that is damaged, endless or made to explode is read or refused, in bounded memory and time."""

import json
import os
import shlex
import struct
import subprocess

import pytest

from tests.support.fuzzing import LINES, crashes, inspect_here, write_project
from tests.support.running import PREFLIGHT, environment

CPU_SECONDS, MEMORY = 20, 2**30  # of each of our processes; memory counts the stacks of threads too
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [{f'*a{n - 1},' * 9}]}}\n" for n in range(1, 30))
SHARD = "model/model-00001-of-00002.safetensors"
BOMBS = {
    "aliases": ("accelerate.yaml", ALIASES),
    "merges": ("axolotl.yaml", MERGES),
    "long aliases": ("factory.yaml", f"a: &a {'x' * 500_000}\nlora_target: [{'*a,' * 50_000}]\n"),
    "references": ("tune.yaml", "".join(f"k{n}: '{f'${{k{(n + 1) % 500}}}' * 200}'\n" for n in range(500))),
    "deep YAML": ("trl.yaml", "[" * 500_000),
    "sexagesimal": ("accelerate.yaml", "a: 1" + ":1" * 400_000),
    "deep JSON": ("ds.json", '{"a":' * 500_000),
    "deep config": ("model/config.json", "[" * 2_000_000),
    "wide JSON": ("ds.json", json.dumps({"zero_optimization": dict.fromkeys(map(str, range(200_000)), "auto")})),
    "header of 100 GB": (SHARD, struct.pack("<Q", 10**11) + b"{}"),
    "deep header": (SHARD, struct.pack("<Q", 10**6) + b'{"a":' * 200_000),
    "huge script": ("train.py", "x = 1\n" * 5_000_000),
    "long script": ("train.py", "x = [1]\n" + "x = x + x\n" * 25_000),
    "deep script": ("train.py", "x = " + "1 + " * 60_000 + "1"),
    "many hosts": ("hostfile", "".join(f"h{n} slots=4096\n" for n in range(200_000))),
    "many variables": (".nccl.conf", "".join(f"NCCL_X{n}=1\n" for n in range(200_000))),
}


@pytest.fixture
def project(tmp_path):
    write_project(tmp_path)
    return tmp_path


def capped(project, *words):
    """The exit code and all that was said."""
    line = ["prlimit", f"--cpu={CPU_SECONDS}", f"--data={MEMORY}", "--core=0", PREFLIGHT, *words]
    env = environment(HOME=str(project), PREFLIGHT_TIMEOUT="250", PREFLIGHT_OFFLINE="1")
    done = subprocess.run(line, cwd=project, env=env, capture_output=True, text=True, timeout=300)
    said = " ".join((done.stdout + done.stderr).split())
    assert not [sign for sign in ("crashed", "internal error", "Traceback", "in time", "hung") if sign in said], said
    assert len(said) < 100_000
    return done.returncode, said


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb(project, bomb):
    name, content = BOMBS[bomb]
    (project / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert capped(project, "check", "--", *shlex.split(LINES[name]))[0] in (0, 1)


@pytest.mark.parametrize("replace", [os.mkfifo, lambda path: path.symlink_to("/dev/zero")], ids=["pipe", "zeros"])
def test_no_endless_file_is_read(project, replace):
    """All the files at once; then the script is put back, since it leads to others."""

    def spoil(*names):
        for path in (project / name for name in names):
            path.unlink(missing_ok=True)
            replace(path)

    spoil(*(name for name in LINES if name not in ("train.py", "hostfile")), "pyproject.toml")
    for line in dict.fromkeys(LINES.values()):
        assert capped(project, "check", "--", *shlex.split(line))[0] in (0, 1)
    spoil("train.py", "hostfile", "node.json")
    assert capped(project, "check", "--", *shlex.split(LINES["hostfile"]))[0] in (0, 1)
    assert capped(project, "check", "--machine=node.json")[0] == 2
    spoil("preflight.toml")
    said = capped(project, "check")[1]
    assert "preflight.toml is not" in said or "preflight.toml is passed over" in said  # root distrusts a device


def test_a_device_is_no_log(project):
    assert capped(project, "explain", "/dev/zero")[0] == 2


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("zero.yaml", "num_processes: 8", "num_processes: .inf"),
        ("trl.yaml", "output_dir: out", 'output_dir: "a\\0b"'),
        ("trl.yaml", "torch_dtype: bfloat16", "torch_dtype: {}"),
        ("factory.yaml", "deepspeed: ds.json", 'deepspeed: "a\\0b"'),
        ("swift.yaml", "lora_rank: 8", "lora_rank: !!bool maybe"),
        ("ds.json", '"train_batch_size": 64', f'"train_batch_size": {10**400}'),
    ],
    ids=range(6),
)
def test_odd_values_that_once_crashed(project, name, old, new):
    text = (project / name).read_text()
    assert old in text
    (project / name).write_text(text.replace(old, new))
    assert "crashed" not in inspect_here(project, shlex.split(LINES[name])).render("json")


def test_damage_crashes_nothing(project):
    assert {seed: found for seed in range(100) if (found := crashes(project, seed))} == {}
