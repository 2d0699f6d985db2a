"""The `launch` check, on real files."""

import pytest

from preflight import inspect
from tests.support.running import environment


@pytest.mark.parametrize(("script", "ready"), [("./a.py", True), ("./absent.py", False)])
def test_uv_needs_its_script_but_no_permission_to_execute_it(tmp_path, script, ready):
    (tmp_path / "a.py").write_text("")
    assert inspect(f"uv run {script}", cwd=tmp_path, env=environment(), only=["launch"], timeout=60).ready == ready
