"""Why a node of a fleet gave no answer."""

import re

from preflight.cluster.fleet.fanout import NodeOutput
from preflight.cluster.fleet.folding import CHECK
from preflight.core.findings import Finding, failed, unknown, warned
from preflight.core.text import shorten
from preflight.version import VERSION

SSH_FAILED = 255  # ssh's own exit code
CANNOT_RUN = (126, 127)  # the shell's
DOWN = re.compile(
    r"No route to host|Network is unreachable|Connection refused|Connection timed out|Communication connection failure"
    r"|Socket timed out|Node failure|Required node not available"
)
TOO_OLD = re.compile("No such (command|option)|unrecognized arg|invalid choice")
INSTALL = f"Install preflight {VERSION} or later there, or name it:\n  --remote-command /path/to/preflight"


def why_no_answer(output: NodeOutput, node: str, program: str, slurm: bool) -> Finding:
    """Explain a node's silence. The summary leaves out its name, so that equal causes fold."""
    errors = re.sub(rf"(?<![\w.-]){re.escape(node)}(?![\w-])", "NODE", "\n".join(output.errors))
    look = "  sinfo --list-reasons" if slurm else f"  ssh -v {node} true"
    ssh_failed = output.code == SSH_FAILED
    slow_login = "during banner exchange" in errors
    never_got_there = (slurm or ssh_failed) and not slow_login
    down = DOWN.search(errors)
    if never_got_there and down:
        return failed(
            f"unreachable: {down[0].lower()}",
            check=CHECK,
            cause="A job on it would wait for it until the rendezvous times out.",
            fix=f"Have an admin look at it:\n{look}",
            fault="node",
        )
    if ssh_failed and "Could not resolve hostname" in errors:
        return failed("unreachable: its name does not resolve", check=CHECK, fix="Check how the node's name is spelt.")
    if output.code is None or slow_login:
        return warned(
            "no answer in time",
            check=CHECK,
            cause="It may be overloaded, or a file system may hang there, and so would a job.",
            fix=f"Raise --timeout, or look at it:\n{look}",
            fault="environment",
            transient=True,
        )
    last_error = _last_error(errors) or f"exit code {output.code}"
    if ssh_failed and not slurm:
        fix = f"fleet needs a login that asks nothing:\n{look}"
        return unknown(f"ssh did not get in: {last_error}", check=CHECK, fix=fix)
    if output.code in CANNOT_RUN:
        return unknown(f"preflight is missing: {program} can't be run", check=CHECK, fix=INSTALL)
    if output.code == 0 or TOO_OLD.search(errors):
        return unknown("its preflight is too old for fleet", check=CHECK, fix=INSTALL)
    return unknown(f"no report: {last_error}", check=CHECK, fix="run `preflight check` there")


def _last_error(errors: str) -> str:
    """Return the last line that is not srun's own note of the exit code."""
    for line in reversed(errors.splitlines()):
        if line.strip() and not line.startswith("srun: error: NODE"):
            return shorten(line.strip(), 200)
    return ""
