"""Peer-to-peer access on RTX 40 cards, which older drivers claim and don't have.

[accelerate utils/environment.py check_cuda_p2p_ib_support]
"""

from preflight.facts.gpus import Gpus
from preflight.knowledge import versions

SWITCHES = ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")


def among_several(gpus: Gpus) -> bool:
    return len(gpus.devices) > 1 and any("RTX 40" in gpu.name for gpu in gpus.devices)


def accelerate_objects(gpus: Gpus, accelerate: versions.Subject) -> bool:
    """Say whether accelerate's launcher sets `SWITCHES` on this machine. Under any other, it refuses to start."""
    if not among_several(gpus) or not versions.ACCELERATE_KNOWS_RTX_40.holds_for(accelerate):
        return False
    if not versions.ACCELERATE_ASKS_THE_DRIVER.holds_for(accelerate):
        return True
    return not versions.DRIVER_DENIES_RTX_40_P2P.holds_for(gpus.driver)
