"""preflight snapshot"""

import json

from preflight.cli.console import complain
from preflight.cli.exits import exit_code
from preflight.cli.options import Call, command
from preflight.cluster.snapshots.storage import take
from preflight.settings.table import CHECKS, READING, VERDICT


@command(VERDICT, CHECKS, READING, only=("output",))
def app(call: Call) -> int:
    """Write this node's facts as JSON, without secrets.

    `check --machine`, `fit --machine` and `compare` read it. It is written whatever the node's state, and the exit
    status is that of `preflight check`. Take it in the job's environment, or name that with --python.

    \b
    Examples:
      preflight snapshot > node.json
      srun --gpus=8 preflight snapshot > node.json
      clush -w 'gpu[01-64]' 'preflight snapshot --output /shared/$(hostname).json'
    """
    inspection = call.prepare()
    call.emit(json.dumps(take(inspection.engine, inspection.environ.variables), indent=1) + "\n")
    report = inspection.report()
    for finding in report.blockers:
        complain(f"{finding.check}: {finding.summary}")
    return exit_code(report, "json")
