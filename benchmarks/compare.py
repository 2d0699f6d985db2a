"""Times `preflight compare` over 100 and 1,000 snapshots, beside one `preflight check` on this machine.

    python benchmarks/compare.py

Each snapshot has 8 GPUs and 300 packages, and one node in fifty differs. Times are the least CPU time of five runs.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PREFLIGHT = Path(sys.executable).with_name("preflight")
CHECK = ("check", "--offline", "--model", "7B", "--", "torchrun", "--nproc-per-node=8", ROOT / "examples/finetune.py")


def write_snapshots(folder, count):
    data = json.loads((ROOT / "tests/data/snapshots/schema-1.json").read_text())
    facts = data["facts"]
    packages = facts["python"]["packages"]
    packages |= {f"package-{number}": {"version": f"1.{number}", "metadata": None} for number in range(293)}
    facts["requirements"]["present"] = sorted(packages)
    for number in range(count):
        facts["host"]["name"] = name = f"gpu{number:04}"
        facts["memory"]["total"] += 4096
        facts["driver"]["gpus"]["driver"] = "550.90.07" if number % 100 else "535.104.05"
        packages["peft"]["version"] = "0.13.2" if number % 100 != 50 else f"0.1.{number}"
        (folder / f"{name}.json").write_text(json.dumps(data, indent=1))


def cpu_seconds(*words):
    def once():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = subprocess.run([PREFLIGHT, *words], capture_output=True, text=True)
        assert " passed" in done.stdout and "internal error" not in done.stdout, done.stdout + done.stderr
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    return min(once() for _ in range(5))


def main():
    check = cpu_seconds(*CHECK)
    print(f"check          {check:.2f} s")
    for count in (100, 1000):
        with tempfile.TemporaryDirectory() as folder:
            write_snapshots(Path(folder), count)
            seconds = cpu_seconds("compare", folder)
        print(f"compare {count:<6} {seconds:.2f} s  {seconds / check:.1f} x check")


if __name__ == "__main__":
    main()
