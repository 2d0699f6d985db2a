"""Known issues of NCCL on certain GPUs and drivers."""

from preflight.core.edits import Variable
from preflight.knowledge import versions
from preflight.knowledge.issues.row import Found, Install, KnownIssue

DRIVER_CLAIMS_P2P = f"<{versions.DRIVER_DENIES_RTX_40_P2P.since}"
TURN_P2P_OFF = (Variable("NCCL_P2P_DISABLE", 1), Variable("NCCL_IB_DISABLE", 1))

# Issues that come about in several ways. Each way is a row below, which adds its own conditions.
NO_CODE = KnownIssue(
    id="nccl-without-ampere",
    check="nccl",
    source="NCCL, makefiles/common.mk",
    confirmed=True,
    versions={"nccl": "<2.7.8"},
    gpus=range(80, 90),
    features=("nccl_on_a_working_driver",),
    error=r"invalid device function|no kernel image",
    error_is_common=True,
    rehearsal_disproves=True,
    summary="NCCL {nccl} has no code for sm_{sm}",
    detail="That is the {gpu}.",
    cause='The first collective may stop with "invalid device function" or "no kernel image".',
    fix=(Install("nccl", ">=2.7.8"),),
)
RTX_40_REFUSED = KnownIssue(
    id="rtx-40-refused-on-an-old-driver",
    check="nccl",
    source="accelerate, utils/environment.py, check_cuda_p2p_ib_support",
    confirmed=True,
    versions={"accelerate": f">={versions.ACCELERATE_ASKS_THE_DRIVER.since}", "driver": DRIVER_CLAIMS_P2P},
    features=("rtx_40_among_several", "accelerate"),
    unless=("launcher_turns_p2p_off", "script_sets_p2p_variables", "both_p2p_variables"),
    error=r"Using RTX (3090 or )?4000 series doesn't support faster communication",
    fatal=True,
    summary="RTX 40 cards on driver {driver} need P2P turned off",
    cause="The Trainer and accelerate would stop with NotImplementedError unless both variables are set.",
    fix=TURN_P2P_OFF,
)

ISSUES = (
    NO_CODE,
    NO_CODE._replace(
        id="nccl-without-hopper",
        versions={"nccl": "<2.15.1"},
        gpus=range(90, 100),
        fix=(Install("nccl", ">=2.15.1"),),
    ),
    NO_CODE._replace(
        id="nccl-without-sm-100",
        versions={"nccl": "<2.25.1"},
        gpus=range(100, 110),
        fix=(Install("nccl", ">=2.25.1"),),
    ),
    NO_CODE._replace(
        id="nccl-without-sm-120",
        versions={"nccl": "<2.25.1"},
        gpus=range(120, 130),
        fix=(Install("nccl", ">=2.25.1"),),
    ),
    NO_CODE._replace(
        id="nccl-of-cuda-13-before-turing",
        versions={"nccl-cuda": ">=13"},
        gpus=range(75),
        summary="NCCL for CUDA 13 has no code for sm_{sm}",
        fix=(Install("nccl", Found("same_nccl", default="")),),
    ),
    KnownIssue(
        id="nccl-2.26.2-on-sm-120",
        check="nccl",
        source="pytorch/pytorch#152780",
        confirmed=False,
        versions={"nccl": "==2.26.2"},
        gpus=range(120, 130),
        features=("nccl_on_a_working_driver",),
        error=r"an illegal memory access was encountered",
        error_is_common=True,
        rehearsal_disproves=True,
        summary="NCCL {nccl} is known to crash on sm_{sm}",
        detail="That is the {gpu}.",
        cause='Collectives stop with "an illegal memory access was encountered".',
        fix=(Install("nccl", ">2.26.2"),),
    ),
    RTX_40_REFUSED,
    RTX_40_REFUSED._replace(
        id="rtx-40-refused-by-old-accelerate",
        versions={
            "accelerate": f">={versions.ACCELERATE_KNOWS_RTX_40.since},<{versions.ACCELERATE_ASKS_THE_DRIVER.since}"
        },
    ),
    KnownIssue(
        id="rtx-40-hangs",
        check="nccl",
        source="accelerate, utils/environment.py, check_cuda_p2p_ib_support",
        confirmed=True,
        versions={"driver": DRIVER_CLAIMS_P2P},
        features=("rtx_40_among_several", "nccl"),
        unless=("launcher_turns_p2p_off", "script_sets_p2p_variables", "p2p_off"),
        error="",
        rehearsal_disproves=True,
        summary="RTX 40 cards on driver {driver} need P2P turned off",
        cause=f"Before driver {versions.DRIVER_DENIES_RTX_40_P2P.since} the first collective can hang with every GPU "
        "at 100%.",
        fix=TURN_P2P_OFF,
    ),
)
