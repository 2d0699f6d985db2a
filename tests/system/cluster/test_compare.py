import json
import subprocess

from preflight.core.text import MiB
from tests.support.rig import PROGRAM
from tests.support.snapshots import node, save


def run(*words, cwd):
    return subprocess.run([PROGRAM, "compare", *words], cwd=cwd, capture_output=True, text=True)


def test_a_folder_with_the_empty_file_of_a_node_that_was_down(tmp_path):
    for number in range(1, 6):
        save(tmp_path, node(f"gpu0{number}", **({"shm__total": 64 * MiB} if number > 3 else {})))
    (tmp_path / "gpu06.json").touch()
    done = run(".", "--format=json", "--fail-on=warn", cwd=tmp_path)
    assert done.returncode == 1
    assert [each["summary"] for each in json.loads(done.stdout)["findings"]] == [
        "3 nodes with NVIDIA A100-SXM4-80GB agree: gpu[01-03]",
        "gpu[04-05]: /dev/shm 64 MiB, not 64 GiB",
        "gpu06.json is empty",
        "2 of 5 nodes to leave out: gpu[04-05]",
    ]
    assert run("gpu06.json", cwd=tmp_path).returncode == run("gpu01.json", "gpu07.json", cwd=tmp_path).returncode == 2


def test_two_snapshots_of_one_node_go_by_their_files(tmp_path):
    save(tmp_path, node()).rename(tmp_path / "before.json")
    save(tmp_path, node(torch__version="2.6.0")).rename(tmp_path / "after.json")
    done = run("before.json", "after.json", cwd=tmp_path)
    assert done.returncode == 0
    assert "after.json: torch 2.6.0, not 2.5.1+cu124" in done.stdout
    assert "--exclude" not in done.stdout


def test_a_node_that_is_alike_but_sick_is_on_the_one_exclude_list(tmp_path):
    changes = [{"libcuda__error": 802}, {"shm__total": 64 * MiB}, {"driver__gpus__driver": "550.54.15"}, {}, {}]
    for number, change in enumerate(changes, 1):
        save(tmp_path, node(f"n{number}", **change))
    done = run(".", cwd=tmp_path)
    assert (done.returncode, done.stdout.count("--exclude")) == (1, 1)
    for words in ("n1: the NVSwitch fabric is not ready", "agree: n[4-5]", "--exclude='n[1-3]'"):
        assert words in done.stdout
    assert run(".", "--warn-only=gpu-health", cwd=tmp_path).returncode == 0
    assert run(".", "--warn-only=gpu-health", "--strict=shm", cwd=tmp_path).returncode == 1
