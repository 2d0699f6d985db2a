"""The programs that a script finds in the sandbox in place of the launchers, Slurm's commands and the node's tools.

Each runs under our own Python, and appends to the log that `running.py` reads. Where one can't give the answer that
the real program would, it logs a guess, so that what rests on that answer stops no job.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from preflight.run.capture import files

ORDER, LOG = "order.json", "log"
STEP = "_PREFLIGHT_STEP"  # tells the launches of one srun from those of the next
LONGEST_SLEEP = 0.05
RECORD, GPU_COUNT = "preflight-record", "preflight-gpu-count"  # the hook calls these
NEED_THE_NETWORK = ("wget", "curl", "huggingface-cli", "hf", "wandb", "apt-get", "apt", "ping", "aws", "gsutil")
CONTAINERS = ("docker", "podman", "apptainer", "singularity", "enroot")
REACH_OTHER_NODES = ("ssh", "pdsh", "clush", "mpirun", "mpiexec")
ASK_THE_NODE = ("ip", "ifconfig", "ibstat", "ibv_devinfo", "ibdev2netdev", "squeue", "sinfo", "sacct", "scancel")


class StandInCall:
    """One use of a stand-in."""

    def __init__(self, scratch: Path, argv: list[str]) -> None:
        self.scratch = scratch
        self.name = os.path.basename(argv[0])
        self.arguments = argv[1:]
        self.order: dict[str, Any] = json.loads((scratch / ORDER).read_text())

    def log(self, kind: str, **details: Any) -> None:
        with open(self.scratch / LOG, "ab", buffering=0) as file:
            file.write(json.dumps({"kind": kind, **details}).encode() + b"\n")

    def guess(self) -> int:
        """Do nothing, and succeed."""
        self.log("guess", what=f"{self.name} was not really run")
        return 0

    def real_program(self) -> str | None:
        folders = [folder for folder in os.get_exec_path() if not folder.startswith(str(self.scratch))]
        return shutil.which(self.name, path=os.pathsep.join(folders))

    def run_the_real_one(self) -> int:
        program = self.real_program()
        if program is None:
            print(f"{self.name}: command not found", file=sys.stderr)
            return 127
        return os.execv(program, [program, *self.arguments])


def main(scratch: str) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    call = StandInCall(Path(scratch), sys.argv)
    return {**IN_A_JOB, **WHERE_WRITES_FAIL, **EVERYWHERE}.get(call.name, _launcher)(call)


def _record(call: StandInCall, argv: list[str]) -> int:
    """Log a launch, with all that it would have started with."""
    since = (call.scratch / ORDER).stat().st_mtime_ns + 1
    states = files.survey([*argv, os.environ.get("VIRTUAL_ENV", "")], since)
    copies = files.keep_configs(argv, states, f"{call.scratch}/kept/{time.monotonic_ns()}")
    call.log("launch", argv=argv, env=dict(os.environ), cwd=os.getcwd(), states=states, copies=copies)
    return 0


def _launcher(call: StandInCall) -> int:
    from preflight.run.intercept.hook.sitecustomize import starts_a_job

    if call.name == "preflight":
        return _hooked(call, [call.name, *call.arguments])
    if starts_a_job(call.order["commands"], call.name, call.arguments):
        return _record(call, [call.name, *call.arguments])
    return call.run_the_real_one()


def _hooked(call: StandInCall, argv: list[str]) -> int:
    """Log a call that the hook saw. Of our own commands, only `run` launches."""
    names = [os.path.basename(word) for word in argv[:3]]
    if "preflight" not in names:
        return _record(call, argv)
    command, *arguments = argv[names.index("preflight") + 1 :] or [""]
    if command != "run":
        return 0
    if "--" in arguments:
        arguments = arguments[arguments.index("--") + 1 :]
    elif not arguments or arguments[0].startswith("-"):
        return call.guess()
    return _run(["env", *arguments], dict(os.environ))


def _missing_python(call: StandInCall) -> int:
    """Stand last on PATH, so that a launch is seen even though its environment lacks Python."""
    from preflight.run.intercept.training import runs_training

    if runs_training(call.arguments, if_missing=True) or "torch.distributed" in " ".join(call.arguments[:3]):
        return _record(call, [call.name, *call.arguments])
    return call.run_the_real_one()


def _run(argv: list[str], env: dict[str, str], cwd: str | None = None, stdin: bytes | None = None) -> int:
    try:
        return subprocess.run(argv, env=env, cwd=cwd, input=stdin, check=False).returncode
    except OSError as error:
        print(f"{error.filename}: {error.strerror}", file=sys.stderr)
        return 2


def _srun(call: StandInCall) -> int:
    """Run the command as a few of the step's tasks, one after the other."""
    from preflight.facts.batch import Allocation, Asked
    from preflight.facts.request import Environ
    from preflight.job.schedulers import BY_COMMAND
    from preflight.job.schedulers.records import PartitionNode

    scheduler = BY_COMMAND[call.name]
    package, submission = scheduler.load(), scheduler.load_submission()
    job = None
    if call.order["allocation"]:
        job = Allocation(*call.order["allocation"])
        job = job._replace(options={name: Asked(*asked) for name, asked in job.options.items()})
    environ = Environ(variables=os.environ, cwd=Path.cwd())
    request, step = submission.read_step(call.arguments, environ, job, PartitionNode(*call.order["node"]))
    if not request.argv or not request.understood or _is_other_python(request.argv):
        call.log("remote")
        return call.guess()

    env = {**os.environ, **submission.exported(request), STEP: json.dumps([time.monotonic_ns(), call.arguments])}
    argv = request.argv
    if request.in_container and not shutil.which(argv[0]):
        return call.guess()
    folder = str(request.folder(environ))
    script = sys.stdin.buffer.read() if _reads_commands_from_input(argv) else None  # srun sends it to every task
    codes = [
        _run(argv, env | package.task_variables(step, *task), folder, script) for task in package.sample_tasks(step)
    ]
    return max(codes)


def _reads_commands_from_input(argv: list[str]) -> bool:
    """Whether this is a shell without a script, as in `srun bash <<END`."""
    from preflight.job.launchers import SHELLS

    has_script = any(not word.startswith("-") for word in argv[1:])
    return os.path.basename(argv[0]) in SHELLS and ("-s" in argv[1:2] or not has_script)


def _is_other_python(argv: list[str]) -> bool:
    """Whether this is a script that isn't seen to train. It was meant for a compute node, so isn't run on this one."""
    from preflight.job.launchers import launch_commands
    from preflight.job.launchers.python import PYTHON, python_program
    from preflight.run.intercept.training import runs_training

    if not PYTHON.match(os.path.basename(argv[0])):
        return False
    script = python_program(argv[1:]).script
    if script is None or os.path.basename(script) in launch_commands() or script == "preflight":
        return False
    return script.endswith(".py") and not runs_training(argv[1:], if_missing=True)


def _sbatch(call: StandInCall) -> int:
    """Log a submission, which is then read but not run."""
    print("1001" if "--parsable" in call.arguments else "Submitted batch job 1001")
    return _record(call, [call.name, *call.arguments])


def _scontrol(call: StandInCall) -> int:
    from preflight.cluster.nodes import expand

    if call.arguments[:2] not in (["show", "hostnames"], ["show", "hostname"]):
        return call.guess()
    pattern = call.arguments[2:] or [os.environ.get("SLURM_JOB_NODELIST", "")]
    print("\n".join(expand(pattern[0])))
    return 0


def _elsewhere(call: StandInCall) -> int:
    """Log a launch behind a container or another node, and never reach either."""
    from preflight.job.command import is_launcher

    if call.name in REACH_OTHER_NODES:
        call.log("remote")
    if call.name == "ssh" and re.search(r"hostname +-(i|I|-ip-address)\b", " ".join(call.arguments)):
        print(_address(call.arguments[0]))
        return 0
    if any(is_launcher(word) for argument in call.arguments for word in argument.split()):
        return _record(call, [call.name, *call.arguments])
    return call.guess()


def _address(host: str) -> str:
    from preflight.job.schedulers.records import address_of

    number = re.search("[0-9]{1,9}", host)
    return address_of(int(number[0]) - 1 if number else 0)


def _hostname(call: StandInCall) -> int:
    name = os.environ.get("SLURMD_NODENAME", "")
    asks_for_address = {"-i", "-I", "--ip-address", "--all-ip-addresses"} & set(call.arguments)
    print(_address(name) if asks_for_address else name)
    return 0


def _look_up(call: StandInCall) -> int:
    """Answer for a node's name, in the form of the tool that was asked."""
    hosts = [word for word in call.arguments if word.startswith("node")]
    if not hosts:
        return call.run_the_real_one() if call.name == "getent" else call.guess()
    host, address = hosts[0], _address(hosts[0])
    answers = {
        "getent": f"{address} {host}",
        "host": f"{host} has address {address}",
        "dig": address,
        "nslookup": f"Server:\t{address}\nAddress:\t{address}#53\n\nName:\t{host}\nAddress: {address}\n",
    }
    print(answers[call.name])
    return 0


def _nproc(call: StandInCall) -> int:
    print(os.environ.get("SLURM_CPUS_ON_NODE", 1))
    return 0


def _gpus(call: StandInCall) -> list[dict[str, str]]:
    """List the GPUs of this task's node by the fields of nvidia-smi's queries."""
    gpus: list[dict[str, str]] = call.order["gpus"]
    given = os.environ.get("SLURM_GPUS_ON_NODE", "")
    if not gpus and given.isdecimal():
        return [{"index": str(index), "name": "GPU", "count": given} for index in range(int(given))]
    if not gpus:
        call.log("guess", what="the number of GPUs is not known")
    return gpus


def _nvidia_smi(call: StandInCall) -> int:
    line = " ".join(call.arguments)
    query = re.search(r"--query-gpu[= ](\S+)", line)
    if "-L" in call.arguments or "--list-gpus" in call.arguments:
        for gpu in _gpus(call):
            print(f"GPU {gpu['index']}: {gpu['name']} (UUID: {gpu.get('uuid', 'GPU-0')})")
        return 0
    if not query:
        return call.guess() if _is_read_by_the_script() else 0

    fields = query[1].replace("gpu_", "").split(",")
    chosen = re.search(r"(?:-i|--id)[= ]([0-9,]+)", line)
    gpus = [gpu for gpu in _gpus(call) if not chosen or gpu["index"] in chosen[1].split(",")]
    if any(field not in gpu for gpu in gpus for field in fields):
        call.guess()
    if "noheader" not in line:
        print(", ".join(fields))
    for gpu in gpus:
        row = ", ".join(gpu.get(field, "0") for field in fields)
        print(row.replace(" MiB", "") if "nounits" in line else row)
    return 0


def _is_read_by_the_script() -> bool:
    """Whether our output goes into a pipe, and not just into the log."""
    return Path("/proc/self/fd/1").is_fifo()


def _gpu_count(call: StandInCall) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(_gpus(call))
    if visible is not None:
        count = min(count, len([entry for entry in visible.split(",") if entry]))
    print(count)
    return 0


def _pip(call: StandInCall) -> int:
    return call.guess() if "install" in call.arguments else call.run_the_real_one()


def _write(call: StandInCall) -> int:
    """Let the script go on where the sandbox refuses a write."""
    if _run([call.real_program() or "false", *call.arguments], dict(os.environ)):
        call.guess()
    return 0


def _sleep(call: StandInCall) -> int:
    time.sleep(LONGEST_SLEEP)
    return 0


def _not_run(call: StandInCall) -> int:
    is_a_download = call.name in NEED_THE_NETWORK and "login" not in call.arguments and call.name != "wandb"
    return call.guess() if is_a_download or _is_read_by_the_script() else 0


EVERYWHERE: dict[str, Callable[[StandInCall], int]] = {
    "srun": _srun,
    "sbatch": _sbatch,
    "scontrol": _scontrol,
    "nvidia-smi": _nvidia_smi,
    "sleep": _sleep,
    "pip": _pip,
    "pip3": _pip,
    "python": _missing_python,
    "python3": _missing_python,
    RECORD: lambda call: _hooked(call, call.arguments),
    GPU_COUNT: _gpu_count,
    **dict.fromkeys((*CONTAINERS, *REACH_OTHER_NODES), _elsewhere),
    **dict.fromkeys((*NEED_THE_NETWORK, *ASK_THE_NODE), _not_run),
}
IN_A_JOB: dict[str, Callable[[StandInCall], int]] = {
    "hostname": _hostname,
    "nproc": _nproc,
    **dict.fromkeys(("getent", "host", "dig", "nslookup"), _look_up),
}
WHERE_WRITES_FAIL = dict.fromkeys(("mkdir", "rm", "cp", "mv", "ln", "touch", "chmod", "tee", "rsync", "tar"), _write)
LAST_ON_PATH = ("python", "python3")
