"""A report says how deep the inspection went."""

import pytest

from preflight import inspect
from tests.support.running import environment


@pytest.mark.parametrize(
    ("command", "untried", "verdict"),
    [
        ("", "No job was given", "No blockers"),
        ("python train.py", "The script was read, not run.", "No blockers"),
        ("python -c pass", "The job's code was neither read nor run.", "No blockers"),
        ("bash go.sh", "The job's code was neither read nor run.", "Next to nothing was checked"),
        ("true", "The job's code was neither read nor run.", "Next to nothing was checked"),
        ("sbatch go.sh", "The job runs behind sbatch", "Next to nothing was checked"),
        ("docker run image python train.py", "The job runs behind docker", "Next to nothing was checked"),
    ],
)
def test_the_last_lines_say_how_deep_it_went(tmp_path, command, untried, verdict):
    (tmp_path / "train.py").write_text("print(1)")
    (tmp_path / "go.sh").write_text("#!/bin/sh\npython train.py")
    report = inspect(
        command, cwd=tmp_path, env=environment(), only=["launch", "cpu", "limits"], timeout=60, offline=True
    )
    above, last = report.render().rpartition("\n\n")[2].rstrip().rsplit("\n", 1)
    assert report.ready
    assert above.startswith(untried)
    assert "--only left out the other checks" in " ".join(above.split())
    assert last.startswith(f"{verdict}: ")
