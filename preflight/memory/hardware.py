"""Hardware that is named rather than probed: "8xH100", "2x24GiB", "512GiB"."""

import re

from preflight.core.text import GiB, MiB, listing
from preflight.facts.gpus import Gpu, Gpus

# What nvidia-smi gives as each card's total, in MiB.
CARDS = {
    "B200": 183359,
    "H200": 143771,
    "H100": 81559,
    "A100": 81920,
    "A100-40": 40960,
    "A6000": 49140,
    "L40S": 46068,
    "A40": 46068,
    "V100": 32768,
    "V100-16": 16384,
    "5090": 32607,
    "4090": 24564,
    "3090": 24576,
    "L4": 23034,
    "A10": 23028,
    "A10G": 23028,
    "T4": 15360,
}
MOST_GPUS = 1024


def parse_size(text: str) -> int:
    """GB is taken as GiB, as the makers of memory mean it. Raises `ValueError` with what is wanted."""
    found = re.fullmatch(r"([0-9]{1,7}(?:\.[0-9]{1,7})?) *([mgt])(?:i?b|i)?", text.strip().lower())
    if not found or not float(found[1]):
        raise ValueError("a size such as 512GiB")
    return int(float(found[1]) * MiB * 1024 ** "mgt".index(found[2]))


def parse_gpus(text: str) -> Gpus:
    """One node's GPUs, all of them idle. Raises `ValueError` with what is wanted."""
    found = re.fullmatch(
        r"(?:([0-9]{1,4}) *[X*\u00d7] *)?(?:NVIDIA[ -]*)?(?:RTX[ -]*)?(.*)", text.strip().upper(), re.S
    )
    number, card = (int(found[1] or 1), found[2]) if found else (0, "")
    name, _, amount = card.replace(" ", "-").partition("-")
    try:
        if card in CARDS:
            total = CARDS[card] * MiB
        elif name in CARDS:  # as in A100-40GB
            total = parse_size(amount if amount[-1:].isalpha() else f"{amount}G")
            total = CARDS[name] * MiB if abs(total - CARDS[name] * MiB) < 4 * GiB else total
        else:
            name, total = "", parse_size(card)
    except ValueError:
        number = 0
    if not 1 <= number <= MOST_GPUS:
        raise ValueError(f"a count and a size, such as 8x80GiB, or a count and one of {listing(CARDS, len(CARDS))}")
    return Gpus(devices=tuple(Gpu(index=index, name=name, total=total, free=total) for index in range(number)))
