"""preflight check"""

from preflight.cli.options import Call, command
from preflight.cli.waiting import inspect_patiently
from preflight.inspection import Inspection
from preflight.job.launchers import is_shell_script
from preflight.settings.table import CHECKS, JOB, LIVE, MACHINE, READING, REPORT, VERDICT, WAIT


@command(REPORT, VERDICT, CHECKS, READING, LIVE, WAIT, MACHINE, JOB, only=("intercept",))
def app(call: Call) -> int:
    """Judge a job on this machine, or the machine alone.

    Exits with 0 if nothing blocks the job, 1 if it is not ready, and 2 for misuse.

    \b
    Examples:
      preflight check
      preflight check -- torchrun --nproc_per_node=8 train.py --bf16
      preflight check --smoke -- torchrun --nproc_per_node=8 train.py --bf16
      preflight check --model 7B --tuning lora -- deepspeed train.py
      preflight check --intercept -- sbatch job.sbatch
      preflight check --fault node --expect-gpus 8 --format json
    """
    _, report = inspect_patiently(lambda: _prepare(call), call.values.get("wait"))
    return call.conclude(report)


def _prepare(call: Call) -> Inspection:
    inspection = call.prepare()
    if not call.values.get("intercept") and not (call.options.smoke and _is_a_script(inspection)):
        return inspection
    from preflight.run.capture.judging import with_script_run

    return with_script_run(inspection)


def _is_a_script(inspection: Inspection) -> bool:
    """Whether the command is a shell script or submits one, so that only running it shows its launch."""
    return inspection.request is not None or is_shell_script(inspection.command.inner)
