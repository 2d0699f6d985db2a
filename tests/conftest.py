import os

import pytest
from hypothesis import HealthCheck, Phase, settings

PHASES = [phase for phase in Phase if phase is not Phase.explain]  # that one traces every line, for minutes

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), phases=PHASES
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def without_the_developers_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PREFLIGHT_", "PET_"))]:
            if not name.startswith("PREFLIGHT_TEST_"):
                patch.delenv(name)
        yield
