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
    ]
    assert run("gpu06.json", cwd=tmp_path).returncode == run("gpu01.json", "gpu07.json", cwd=tmp_path).returncode == 2


def test_two_snapshots_of_one_node_go_by_their_files(tmp_path):
    save(tmp_path, node()).rename(tmp_path / "before.json")
    save(tmp_path, node(torch__version="2.6.0")).rename(tmp_path / "after.json")
    done = run("before.json", "after.json", cwd=tmp_path)
    assert done.returncode == 0
    assert "after.json: torch 2.6.0, not 2.5.1+cu124" in done.stdout
