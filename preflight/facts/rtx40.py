"""Peer-to-peer access on RTX 40 cards, which older drivers claim and don't have.

[accelerate utils/environment.py check_cuda_p2p_ib_support]
"""

from preflight.core.text import version_of
from preflight.facts.gpus import Gpus

SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")
HONEST_DRIVER = (550, 40, 7)
ACCELERATE_KNOWS, ACCELERATE_ASKS_DRIVER = (0, 25, 0), (0, 29, 0)


def among_several(gpus: Gpus) -> bool:
    return len(gpus.devices) > 1 and any("RTX 40" in gpu.name for gpu in gpus.devices)


def old_driver(gpus: Gpus) -> bool:
    return version_of(gpus.driver or "") < HONEST_DRIVER


def accelerate_objects(gpus: Gpus, version: tuple[int, ...]) -> bool:
    """If so, its launcher sets `SWITCHES`, and under any other launcher it refuses to start without them."""
    return (
        among_several(gpus) and version >= ACCELERATE_KNOWS and (old_driver(gpus) or version < ACCELERATE_ASKS_DRIVER)
    )
