import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    """Keeps these tests quick, and free of what the machine has installed."""
    started = []

    def refuse(self, argv, *args, **options):
        started.append(argv)
        raise OSError("a unit test starts no process")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
    yield
    assert not started, "this test belongs in tests/system"
