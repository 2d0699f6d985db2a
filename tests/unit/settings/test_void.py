import pytest

from preflight import Options, Status
from preflight.settings.void import void_options


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"fault": "node", "fail_on": Status.WARN}, "--fail-on warn has no effect under --fault node"),
        ({"strict": ("shm",), "warn_only": ("shm",)}, "--strict shm has no effect, since --warn-only"),
        ({"strict": ("shm",), "skip": ("shm",)}, "--strict shm has no effect, since --skip"),
        ({"only": ("shm",), "skip": ("shm",)}, "--only shm has no effect, since --skip"),
        ({"expect_ib_ports": 4, "only": ("shm",)}, "--expect-ib-ports has no effect, since --only"),
        ({"live": True, "skip": ("collective",)}, "--live has no effect, since --skip"),
    ],
)
def test_a_void_option_is_named_with_the_one_that_voids_it(options, start):
    [notice] = void_options(Options(**options), typed=options)
    assert notice.startswith(start)


def test_a_standing_setting_lapses_in_silence_with_its_check():
    assert not list(void_options(Options(expect_gpus=8, strict=("nccl",), only=("shm",)), typed={"only"}))
