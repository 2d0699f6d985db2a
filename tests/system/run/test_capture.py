"""`check --intercept` finds a script's launches, changes nothing, and stops no job for what only the sandbox lost."""

import json
import re
import sys

import pytest

from tests.support.running import environment, preflight

TRAIN = "import torch\nloss = torch.ones(1)\nloss.backward()\ntorch.optim.SGD([loss]).step()\n"
TWO_NODES = "#!/bin/bash\n#SBATCH -N2 --gpus-per-node=2\n"
STATIC = "torchrun --nnodes 2 --nproc_per_node 2 --master_addr node1"


@pytest.fixture
def check(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "bin").mkdir()
    for name in ("torchrun", "deepspeed"):
        (tmp_path / "bin" / name).write_text(f"#!{sys.executable}\nprint('LAUNCHED')\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def check(script, *command):
        (tmp_path / "go.sh").write_text(script + "\n")
        before = sorted(tmp_path.rglob("*"))
        env = environment()
        env["PATH"] = f"{tmp_path}/bin:{sys.prefix}/bin:{env['PATH']}"
        options = ("--intercept", "--offline", "--format=json", "--timeout=60", "--only=launch,gpu-count")
        done = preflight("check", *options, "--", *(command or ("bash", "go.sh")), cwd=tmp_path, env=env)
        report = json.loads(done.stdout)
        if "there is no sandbox" in done.stdout:
            pytest.skip("needs a sandbox")
        assert sorted(tmp_path.rglob("*")) == before
        check.problems = [each for each in report["findings"] if each["status"] in ("warn", "fail")]
        return report["job"], [each["summary"] for each in check.problems]

    return check


@pytest.mark.parametrize(
    "script",
    [
        "echo 'print(1)' > made.py; torchrun --standalone made.py",
        "mkdir run; cd run; torchrun --standalone ../train.py",
        "set -e; wget http://example.invalid/made.py; torchrun --standalone made.py",
        "torchrun --standalone train.py; torchrun --standalone made_by_the_first.py",
        "CMD='python -u train.py'; $CMD &",
    ],
)
def test_what_the_sandbox_loses_stops_no_job(check, script):
    job, problems = check(script)
    assert job["launcher"] != "unknown" and not problems


def test_a_generated_config_is_read_under_its_own_name(check):
    launch = "deepspeed --num_gpus 1 train.py --deepspeed ds.json"
    job, _ = check(f"""echo '{{"zero_optimization": {{"stage": 2}}}}' > ds.json; {launch}; rm ds.json""")
    assert job["strategy"] == "zero2"


def test_a_mistyped_script_is_still_caught_after_a_mkdir(check):
    _, problems = check("mkdir out; echo 1 > out/log; torchrun --standalone trian.py --output_dir out")
    assert problems == ["the script trian.py does not exist"]


@pytest.mark.parametrize(
    "body",
    [
        f"srun bash -c '{STATIC} --node_rank $SLURM_NODEID train.py'",
        f"for i in 0 1; do srun -N1 -n1 {STATIC} --node_rank $i train.py & done; wait",
        f"ssh node2 '{STATIC} --node_rank 1 train.py' & {STATIC} --node_rank 0 train.py",
        "srun torchrun --nnodes 2 --nproc_per_node $(nvidia-smi -L | wc -l) --node_rank $SLURM_PROCID "
        "--rdzv_backend c10d --rdzv_endpoint $(srun -N1 -n1 hostname --ip-address):29500 train.py",
        "srun --ntasks-per-node=2 python train.py",
    ],
)
def test_healthy_ways_to_use_two_nodes(check, body):
    job, problems = check(TWO_NODES + body, "sbatch", "go.sh")
    assert job["launcher"] != "unknown" and not problems


def test_every_task_reads_a_script_from_the_input_of_srun(check):
    launch = f"{STATIC} --node_rank $SLURM_NODEID train.py"
    _, problems = check(f"{TWO_NODES}srun bash <<'END'\n{launch}\nEND", "sbatch", "go.sh")
    assert problems == []
    _, problems = check(f"{TWO_NODES}srun bash <<END\n{launch}\nEND", "sbatch", "go.sh")
    assert problems == ["node 1 of the job gets node rank 0, as the first does"]


def test_a_wrapped_command_is_judged_by_the_flags_of_sbatch(check):
    _, problems = check("", "sbatch", "-G2", "--wrap", "torchrun --standalone --nproc_per_node 4 train.py")
    assert problems == ["4 ranks on each node, but the request is for 2 GPUs"]


@pytest.mark.parametrize("request_", ["--gres=gpu:2", "-N1 -n4 --gpus-per-task=1"])
def test_the_directives_of_a_fix_work_when_pasted(check, request_):
    top, launch = f"#!/bin/bash\n#SBATCH {request_}", "srun torchrun --nproc_per_node 4 train.py"
    check(f"{top}\n{launch}", "sbatch", "go.sh")
    pasted = re.findall("#SBATCH .*", check.problems[0]["fix"])
    assert pasted
    assert check("\n".join([top, *pasted, launch]), "sbatch", "go.sh")[1] == []


def test_a_script_that_submits_another(check):
    _, problems = check("printf '#!/bin/bash\\ntrue\\n#SBATCH -N2\\n' > job.sh; sbatch job.sh")
    assert problems == ["sbatch ignores 1 #SBATCH line of job.sh, from line 3"]
