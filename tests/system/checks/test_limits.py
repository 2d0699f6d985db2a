import subprocess
import sys

from preflight.facts.node import Limits
from preflight_checks.limits import roomy_limits
from tests.support.judging import judge


def test_the_open_files_fix_works_in_a_real_shell():
    read = f"{sys.executable} -c 'from preflight.probes.node import limits; print(limits(None).open_files)'"
    (finding,) = judge(roomy_limits, Limits(open_files=100, open_files_hard=900))
    output = subprocess.check_output(["bash", "-c", f"ulimit -n 900; ulimit -Sn 100; {read}\n{finding.fix}\n{read}"])
    assert output.split() == [b"100", b"900"]
