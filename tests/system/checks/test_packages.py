import subprocess
import sys

import pytest

from preflight.core.findings import Status
from preflight_checks import packages
from tests.support.scripts import Project


@pytest.mark.parametrize(
    "source",
    [
        "import absent",
        "from absent.part import name",
        "def main():\n import absent\nif __name__ == '__main__':\n main()",
        "import helper",
        "try:\n import absent\nexcept ImportError:\n raise ImportError('install it')",
        "try:\n import absent\nfinally:\n pass",
        "import sys\nif len(sys.argv) == 1:\n import absent",
        "try:\n import absent\nexcept ImportError:\n absent = None",
        "try:\n import absent\nexcept:\n import json as absent",
        "import contextlib\nwith contextlib.suppress(ImportError):\n import absent",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n import absent",
        "def unused():\n import absent",
        "import sys\nif sys.platform == 'win32':\n import absent",
        "import sys\nif len(sys.argv) > 1:\n import absent",
        "import importlib.util\nif importlib.util.find_spec('absent'):\n import absent",
        "import sys, types\nsys.modules['absent'] = types.ModuleType('absent')\nimport absent",
        "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parent / 'lib'))\nimport deep",
        "import sys\nsys.path += ['lib']\nimport deep",
        "import sys\nsys.path[:0] = ['lib']\nimport deep",
        "import lib.deep",
        "import sys\nsys.exit()\nimport absent",
    ],
)
def test_an_import_fails_exactly_when_python_fails_it(tmp_path, source):
    project = Project(tmp_path)
    project.write("helper.py", "import absent")
    project.write("lib/deep.py", "")
    project.read(source)
    real = subprocess.run([sys.executable, "-S", "train.py"], cwd=tmp_path, capture_output=True)
    expected = [(Status.FAIL, "the job's Python lacks absent")] if real.returncode else []
    assert [(each.status, each.summary) for each in project.judge(packages.imports_resolve)] == expected
