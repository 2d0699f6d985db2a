import pytest

from preflight.facts.request import Environ
from preflight.probes import host


@pytest.fixture
def host_with(monkeypatch):
    """Read the host under these variables, whatever container the tests themselves run in."""

    def read(variables):
        with monkeypatch.context() as patch:
            patch.setattr(host.os.path, "exists", lambda _: False)
            return host.host(Environ(variables=variables))

    return read
