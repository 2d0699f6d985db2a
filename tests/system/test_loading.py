"""A plain check loads only what it needs."""

import re

from tests.support.running import environment, preflight


def test_a_plain_check_loads_neither_typer_nor_the_late_checks(tmp_path):
    (tmp_path / "train.py").write_text("import torch")
    env = environment(PYTHONPROFILEIMPORTTIME="1")
    done = preflight("check", "--offline", "--timeout=60", "--", "torchrun", "train.py", cwd=tmp_path, env=env)
    loaded = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", done.stderr))
    assert "preflight.facts.network" in loaded
    assert not loaded & {
        "typer",
        "rich",
        "tabulate",
        "yaml",
        "gzip",
        "preflight.job.edits",
        "preflight.late",
        "preflight.memory.suggest",
        "preflight.facts.peers",
        "preflight.facts.rehearsal",
    }
