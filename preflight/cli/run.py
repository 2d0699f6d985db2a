"""preflight run"""

import os
from dataclasses import replace
from pathlib import Path

from preflight.cli.console import complain, emit
from preflight.cli.exits import Exit
from preflight.cli.launching import become, disabled, intercept, program_and_environment, refuse_unless_runnable, watch
from preflight.cli.options import Call, command
from preflight.cli.supervision import note
from preflight.cli.waiting import inspect_patiently
from preflight.inspection import Inspection
from preflight.job.command import read_command
from preflight.job.frameworks.descriptors import FRAMEWORK_COMMANDS
from preflight.job.launchers import MAIN_COMMANDS, is_shell_script
from preflight.report import Report
from preflight.settings import Misuse
from preflight.settings.table import CHECKS, JOB, LIVE, READING, REPORT, RUN, VERDICT, WAIT


@command(REPORT, VERDICT, CHECKS, READING, LIVE, WAIT, RUN, JOB)
def app(call: Call) -> int:
    """Check a job, then launch it.

    The report goes to standard error. The exit code is the job's, or 125 if it was stopped.
    PREFLIGHT_DISABLE=1 launches at once.

    \b
    Examples:
      preflight run -- torchrun --nproc_per_node=8 train.py --bf16
      preflight run --fix --wait 10m -- deepspeed train.py
      preflight run --watch -- accelerate launch train.py
      preflight run --intercept -- bash finetune.sh
    """
    argv, env = program_and_environment(call.argv)
    if not argv:
        raise Misuse("run needs a command, as in: preflight run -- torchrun train.py")
    refuse_unless_runnable(argv, env)
    if disabled():
        become(argv, env)
    smokes_a_script = call.options.smoke and is_shell_script(argv)
    if (call.values.get("intercept") or smokes_a_script) and not _is_launcher(call):
        intercept(argv, env, call.flags("intercept"))
    inspection, report = _inspect(call)
    note(argv=inspection.command.words)
    code = call.decide(Exit.STOPPED if report.blockers else Exit.OK)
    _show(call, report)
    if code:
        return code
    argv, env = program_and_environment(inspection.command.words)
    if call.values.get("watch"):
        from preflight.run.watch.prediction import predict

        watch(argv, env, predict(inspection))
    return become(argv, env)


def _is_launcher(call: Call) -> bool:
    inner = read_command(call.argv, {}, Path())[0].inner
    return bool(inner) and os.path.basename(inner[0]) in (*MAIN_COMMANDS, *FRAMEWORK_COMMANDS)


def _inspect(call: Call) -> tuple[Inspection, Report]:
    call = call._replace(options=replace(call.options, launching=True))
    if call.values.get("fix"):
        from preflight.run.fixes import fixed

        argv, changes = fixed(call.argv, call.options)
        for change in changes:
            complain(f"--fix: {change}")
        call = call._replace(argv=argv)
    return inspect_patiently(call.prepare, call.values.get("wait"))


def _show(call: Call, report: Report) -> None:
    """Show the table on standard error, unless another format goes there. Write --output if we can."""
    to_file = bool(call.values.get("output"))
    if call.format == "table" or to_file:
        ids = ",".join(dict.fromkeys(finding.check for finding in report.blockers))
        with_bypass = replace(report, bypass=f"preflight run --skip {ids} -- ...")
        emit(with_bypass.render("table", call.verbose), error=True, colour=True)
    if call.format != "table" or to_file:
        try:
            call.emit(report.render(call.format, call.verbose), error=True)
        except Misuse as problem:  # a full disk or a missing folder
            complain(str(problem))
