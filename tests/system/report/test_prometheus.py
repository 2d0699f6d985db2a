"""The metrics, as Prometheus's own tool reads them."""

import shutil
import subprocess

import pytest

from preflight import Report
from tests.support.reports import AWKWARD, REPORT, holding


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs the program promtool")
@pytest.mark.parametrize("report", [REPORT, holding(AWKWARD), Report(findings=())])
def test_promtool_accepts_the_metrics(report):
    metrics = report.render("prometheus").encode()
    done = subprocess.run(["promtool", "check", "metrics"], input=metrics, capture_output=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, b"")
