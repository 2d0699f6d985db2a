"""Times a full check of an 8-GPU job beside `import torch` and other tools, in one run.

    python -m benchmarks.speed [--peers FOLDER]

It needs root: everything runs on a simulated machine, in a network namespace with no route out.
FOLDER is an environment that has the other tools: pip install env-doctor torch-preflight
"""

import argparse
import compileall
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
JOB = "torchrun --nproc_per_node=8 train.py $JOB --bf16 True --fsdp 'full_shard auto_wrap'"
DATA_JOB = JOB.replace("train.py", "with_data.py")
DATA_SCRIPT = "from datasets import load_dataset\nload_dataset('json', data_files='rows.jsonl')\n"
BASELINE = "import torch"


def commands(peers: Path | None) -> dict[str, str]:
    lines = {
        BASELINE: f"{sys.executable} -c 'import torch'",
        "preflight check": f"preflight check -- {JOB}",
        "  with 10 GiB of data": f"preflight check -- {DATA_JOB}",
        "preflight fit": f"preflight fit -- {JOB}",
        "collect_env": f"{sys.executable} -m torch.utils.collect_env",
        "accelerate env": f"{BIN}/accelerate env",
    }
    if peers:
        lines["env-doctor check"] = f"{peers}/bin/env-doctor check"
        lines["torch-preflight estimate"] = (
            f"{peers}/bin/torch-preflight estimate train.py --model llama-2-7b --gpu a100-80gb"
        )
    return lines


def write_data() -> None:
    """Give the job a data file of 10 GiB, which is sparse after its first rows."""
    Path("with_data.py").write_text(DATA_SCRIPT + Path("train.py").read_text())
    Path("rows.jsonl").write_text((json.dumps({"text": "word " * 200}) + "\n") * 4000)
    os.truncate("rows.jsonl", 10 * 2**30)


def once(line: str) -> tuple[float, float, int]:
    """Wall seconds, the peak MiB of its largest process, and the exit code."""
    words = shlex.split(os.path.expandvars(line))
    start = time.perf_counter()
    child = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    return time.perf_counter() - start, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status)


def measure(lines: dict[str, str], rounds: int) -> None:
    """The commands take turns, so that a change in load meets them all. The first round only warms the caches."""
    runs = [{name: once(line) for name, line in lines.items()} for _ in range(rounds + 1)][1:]
    medians = {name: statistics.median(run[name][0] for run in runs) for name in lines}
    print(f"{'':26}{'seconds':>8}{'x torch':>9}{'MiB':>6}{'exit':>6}")
    for name, seconds in medians.items():
        peak = max(run[name][1] for run in runs)
        print(f"{name:26}{seconds:8.3f}{seconds / medians[BASELINE]:9.3f}{peak:6.0f}{runs[-1][name][2]:6}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path)
    parser.add_argument("--program", default=str(BIN / "preflight"), help="the preflight to time")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        write_data()
        measure(json.loads(options.inside), options.rounds)
        return 0
    from tests.support import rig

    if obstacle := rig.obstacle():
        sys.exit(obstacle)
    for folder in ("preflight", "checks"):  # as pip does when it installs
        compileall.compile_dir(ROOT / folder, quiet=1)
    line = [sys.executable, __file__, f"--rounds={options.rounds}", "--inside", json.dumps(commands(options.peers))]
    machine = rig.resolve({"like": "a100-node", "stack": {"datasets": "3.2.0"}})
    return rig.enter(machine, shlex.join(line), options.program).returncode


if __name__ == "__main__":
    sys.exit(main())
